import meshio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import matfree as mf

# The corners of VTK's line, quad and hexahedron.
SQUARE = [(0, 0), (1, 0), (1, 1), (0, 1)]
CORNERS = {1: [(0, 0, 0), (1, 0, 0)], 2: [(*xy, 0) for xy in SQUARE], 3: [(*xy, z) for z in (0, 1) for xy in SQUARE]}


def case_of(size, **more):
    return mf.Case(mf.InverseProblem(np.ones((1, size)), mf.GaussianPrior(std=1), noise_std=1), **more)


@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4)])
def test_a_grid_becomes_cells_in_the_order_of_vtk(shape, tmp_path):
    points, name = np.indices(shape).reshape(len(shape), -1).T, 'σ <"&> 1'
    values = np.random.default_rng(0).normal(size=len(points))

    mf.io.export_fields(tmp_path / "m.vtu", case_of(len(points), coordinates=points, shape=shape), {name: values})

    mesh = meshio.read(tmp_path / "m.vtu")
    corners = mesh.points[mesh.cells[0].data]
    assert_array_equal(mesh.point_data[name], values)
    assert_array_equal(mesh.points[:, : len(shape)], points)
    assert_array_equal(corners - corners[:, :1], [CORNERS[len(shape)]] * np.prod(np.subtract(shape, 1)))


def test_nodes_become_a_cloud_or_the_given_mesh(tmp_path):
    case, triangles = case_of(4, coordinates=np.array(SQUARE)), [[0, 1, 2], [0, 2, 3]]

    mf.io.export_fields(tmp_path / "cloud.vtu", case, {"m": np.arange(4)})
    mf.io.export_fields(tmp_path / "mesh.vtu", case, {"m": np.arange(4)}, cells={"triangle": triangles})

    assert_array_equal(meshio.read(tmp_path / "cloud.vtu").cells_dict["vertex"], [[0], [1], [2], [3]])
    assert_array_equal(meshio.read(tmp_path / "mesh.vtu").cells_dict["triangle"], triangles)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(path, *arguments, **options):
        path.write_text("half")
        raise OSError(28, "full")

    file = tmp_path / "m.vtu"
    file.write_text("old")
    monkeypatch.setattr(meshio.vtu, "write", fail)
    for overwrite, message in ((False, "exists already"), (True, "No space left")):
        with pytest.raises(mf.InputError, match=message):
            mf.io.export_fields(file, case_of(2), {"m": [1, 2]}, overwrite=overwrite)
    assert [(found, found.read_text()) for found in tmp_path.iterdir()] == [(file, "old")]


@pytest.mark.parametrize(
    ("name", "fields", "cells", "message"),
    [
        ("m.xdmf", {"m": [1, 2, 3]}, None, r"end in \.vtu"),
        ("m.vtu", {}, None, "at least one field"),
        ("m.vtu", {"m": [1, 2]}, None, "2 entries"),
        ("m.vtu", {"a\nb": [1, 2, 3]}, None, "control characters"),
        ("m.vtu", {"m": [1, 2, 3]}, {"triangle": [[1, 2, 3]]}, "from 0 to 2"),
        ("m.vtu", {"m": [1, 2, 3]}, {"quad": [[0, 1, 2]]}, r"\(cells, 4\)"),
    ],
)
def test_bad_input_is_named(name, fields, cells, message, tmp_path):
    with pytest.raises(mf.InputError, match=message):
        mf.io.export_fields(tmp_path / name, case_of(3), fields, cells=cells)
    assert not list(tmp_path.iterdir())
