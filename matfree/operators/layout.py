"""Between the caller's layout and the one that the algorithms use."""

from typing import Any

import numpy as np

from matfree.errors import InputError
from matfree.operators.adapt import as_operator, is_petsc
from matfree.operators.arrays import real_array
from matfree.operators.base import Operator
from matfree.operators.dealing import deal
from matfree.parallel.collectives import Team
from matfree.parallel.grid import Grid
from matfree.parallel.space import Block, Space


class Layout:
    """One kind of vector: `native` as the caller's operator splits it, `space` as the whole team does.

    Every method is collective.
    """

    def __init__(self, team: Team, native: Space) -> None:
        self.grid = Grid(team, native)
        self.team, self.native, self.space = team, native, self.grid.shared

    def take(self, values: Any, name: str) -> Block:
        """One column in `space`, from a number, a PETSc `Vec`, or a vector given whole or by its local rows."""
        with self.team.together():
            array = real_array(values.getArray(readonly=True) if is_petsc(values, "Vec") else values, name)
            if array.ndim > 2 or (array.ndim == 2 and 1 not in array.shape):
                raise InputError(f"{name} must be a vector, but has shape {array.shape}.")
        column = array + self.native.zeros(1) if array.ndim == 0 else array.reshape(array.size, 1)
        return self.take_columns(column, name)

    def take_columns(self, array: np.ndarray, name: str) -> Block:
        """A block in `space`, from a float array whose rows are the local ones or all of them."""
        lengths = (len(array) != self.native.local_size, len(array) != self.native.size)
        not_local, not_whole = self.team.max(lengths)
        if not_local and not_whole:
            split = f" (or its {self.native.local_size} local rows)" if self.native.team.size > 1 else ""
            raise InputError(f"{name} has {len(array)} entries, but must have {self.native.size}{split}.")
        self.team.require_same(array.shape[1], f"The number of columns of {name}")
        if not_local:
            array = self.native.local_part(array)
        block = self.grid.to_shared(array)
        self.space.require_finite(block, name)
        if self.grid.groups > 1:
            # Groups that compute the same values with a parallel solver can differ by rounding.
            slack = 1e-10 * self.team.max(np.abs(block).max(axis=0, initial=0))
            same = np.all(np.abs(self.grid.to_native(block) - array) <= slack)
            if self.team.max(not same):
                raise InputError(f"{name} differs between ranks. Every group must pass the same values.")
        return block

    def give(self, block: Block) -> np.ndarray:
        """A block of `space` in the caller's layout: whole for SciPy operators, the local rows for PETSc."""
        return self.grid.to_native(block)

    def square(self, candidate: Any, name: str) -> Operator:
        """A user's operator on these vectors, as an operator on `space`."""
        with self.team.together():
            operator = as_operator(candidate, name)
            if operator.shape != (self.space.size,) * 2:
                raise InputError(f"{name} has shape {operator.shape}, but must have {(self.space.size,) * 2}.")
        return deal(operator, self.space, self.space)
