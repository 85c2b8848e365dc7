"""The templates give the dense answer under MPI, as scripts and through the command."""

import json

import pytest

from mpi_tests.launch import mpiexec
from tests import template_answers
from tests.template_answers import TEMPLATES, printed_risk


@pytest.mark.petsc
@pytest.mark.parametrize("name", ["petsc_shell", "dolfinx_heat"])
def test_the_script_splits_the_rows_and_prints_the_dense_risk(name):
    run = mpiexec(2, TEMPLATES / f"{name}.py")
    assert run.returncode == 0, run.stderr
    assert printed_risk(run.stdout) == pytest.approx(getattr(template_answers, name)(), rel=0.02)


@pytest.mark.parametrize(
    ("name", "size", "ranks"),
    [
        ("skfem_mesh", 11, 2),
        pytest.param("petsc_shell", 43, 4, marks=pytest.mark.petsc),
        pytest.param("dolfinx_heat", 9, 4, marks=pytest.mark.petsc),
    ],
)
def test_the_command_shares_the_columns_between_two_groups(name, size, ranks):
    model = ["--model", f"{TEMPLATES / name}.py:build", "--size", size]
    run = mpiexec(ranks, "-m", "matfree", "risk", *model, "--groups", 2, "--method", "exact", "--json")
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout)["value"] == pytest.approx(getattr(template_answers, name)(size), rel=1e-6)
