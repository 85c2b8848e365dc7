"""The templates that need no PETSc give the dense answer, as models and as scripts."""

import runpy

import pytest

import matfree as mf
from tests import template_answers
from tests.template_answers import TEMPLATES, printed_risk

SIZES = {"linear_operator": 63, "pylops_operator": 9, "skfem_mesh": 11}


@pytest.mark.parametrize("name", SIZES)
def test_the_model_has_the_dense_risk(name):
    built = runpy.run_path(str(TEMPLATES / f"{name}.py"))["build"](None, size=SIZES[name])
    risk = mf.bayes_risk(getattr(built, "problem", built), method="exact")
    assert risk.value == pytest.approx(getattr(template_answers, name)(SIZES[name]), rel=1e-6)


@pytest.mark.parametrize("name", SIZES)
def test_the_script_prints_the_dense_risk(name, capsys):
    runpy.run_path(str(TEMPLATES / f"{name}.py"), run_name="__main__")
    assert printed_risk(capsys.readouterr().out) == pytest.approx(getattr(template_answers, name)(), rel=0.02)


def test_every_template_has_a_dense_answer():
    assert {path.stem for path in TEMPLATES.glob("*.py")} == {*SIZES, "petsc_shell", "dolfinx_heat"}
