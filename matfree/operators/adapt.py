"""Turn whatever a user passes as an operator into an `Operator`."""

import sys
from typing import Any

import numpy as np
import scipy.sparse

from matfree.errors import InputError
from matfree.operators.base import Operator
from matfree.operators.blackbox import black_box
from matfree.operators.matrix import Matrix


def is_petsc(candidate: Any, kind: str = "Mat") -> bool:
    """Whether this is a PETSc object of the given class, without importing PETSc."""
    petsc = sys.modules.get("petsc4py.PETSc")
    return petsc is not None and isinstance(candidate, getattr(petsc, kind))


def as_operator(candidate: Any, name: str) -> Operator:
    """Adapt an array, a sparse matrix, a SciPy or PyLops operator or a PETSc `Mat`. Errors speak of `name`."""
    if isinstance(candidate, Operator):
        return candidate
    if is_petsc(candidate):
        from matfree.operators.petsc import PetscMatrix

        return PetscMatrix(candidate, name)
    if scipy.sparse.issparse(candidate):
        return Matrix(candidate, name)
    if hasattr(candidate, "matvec") and hasattr(candidate, "shape"):
        return black_box(candidate, name)
    if isinstance(candidate, np.ndarray | list | tuple) or hasattr(candidate, "__array__"):
        return Matrix(candidate, name)
    raise InputError(
        f"{name} must be an array, a sparse matrix, a LinearOperator or a PETSc Mat, but is a "
        f"{type(candidate).__name__}. Wrap a function in scipy.sparse.linalg.LinearOperator."
    )
