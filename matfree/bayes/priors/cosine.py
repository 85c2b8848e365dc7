"""Covariances on regular grids that the cosine or the Fourier transform makes diagonal."""

import math
from functools import cached_property, reduce
from itertools import product
from typing import Any

import numpy as np
import scipy.fft
import scipy.sparse

from matfree.bayes.priors.base import Covariance, Trace, diagonal_trace, summed
from matfree.errors import InputError
from matfree.linalg.explicit import is_dense
from matfree.operators.assembled import is_assembled, local_rows
from matfree.operators.base import Diagonal, Function, Operator
from matfree.parallel.collectives import Team
from matfree.parallel.space import Block, Space

_ENTRIES_AT_ONCE = 2**20


def laplacian_symbol(shape: tuple[int, ...], spacing: np.ndarray, periodic: bool) -> np.ndarray:
    """The eigenvalues of −Δ by second differences, with mirrors or periodic ends, arranged as the transforms do."""
    angles = [np.pi * np.arange(count) / (count if periodic else 2 * count) for count in shape]
    if periodic:
        angles[-1] = angles[-1][: shape[-1] // 2 + 1]
    return reduce(np.add.outer, [(2 * np.sin(angle) / step) ** 2 for angle, step in zip(angles, spacing, strict=True)])


class GridCovariance(Covariance):
    """D B D, where B has these `eigenvalues` and the diagonal D gives every point exactly its `std`."""

    def __init__(self, shape: tuple[int, ...], eigenvalues: np.ndarray, std: Block, periodic: bool) -> None:
        self._shape, self._eigenvalues, self._std, self._periodic = shape, eigenvalues, std, periodic
        self._space = Space.serial(math.prod(shape))
        if periodic:
            self._scales = std / self._kernel.flat[0] ** 0.5
        else:
            variances = self._kernel
            for axis, count in enumerate(shape):  # each point meets itself and its mirror image
                lags = 2 * np.arange(count) + 1
                variances = variances.take(np.minimum(lags, 2 * count - lags), axis) + variances.take([0], axis)
            self._scales = std / variances.reshape(self._space.size, 1) ** 0.5
        self.operator = self._filter(self._scales, eigenvalues, self._scales)

    @cached_property
    def _kernel(self) -> np.ndarray:
        """The covariance by lag on the torus: the grid itself, or the grid with its mirror images."""
        if self._periodic:
            return scipy.fft.irfftn(self._eigenvalues, self._shape)
        return scipy.fft.idctn(np.pad(self._eigenvalues, (0, 1)), type=1)

    def _filter(self, left: Any, gains: np.ndarray, right: Any) -> Operator:
        axes = tuple(range(1, len(self._shape) + 1))

        def apply(block: Block, after: Any, before: Any) -> Block:
            result = np.empty(block.shape[::-1])
            width = max(1, _ENTRIES_AT_ONCE // self._space.size)
            for start in range(0, len(result), width):
                part = result[start : start + width]
                fields = np.multiply(block.T[start : start + width], np.transpose(before), out=part)
                fields = fields.reshape(len(part), *self._shape)
                if self._periodic:
                    modes = scipy.fft.rfftn(fields, axes=axes)
                    fields = scipy.fft.irfftn(np.multiply(modes, gains, out=modes), self._shape, axes, overwrite_x=True)
                else:
                    modes = scipy.fft.dctn(fields, axes=axes, overwrite_x=True)
                    fields = scipy.fft.idctn(np.multiply(modes, gains, out=modes), axes=axes, overwrite_x=True)
                np.multiply(fields.reshape(part.shape), np.transpose(after), out=part)
            return result.T

        return Function(self._space, self._space, lambda x: apply(x, left, right), lambda x: apply(x, right, left))

    def root(self) -> Operator:
        return self._filter(self._scales, self._eigenvalues**0.5, 1.0)

    def precision(self) -> Operator:
        if not self._std.all() or self._eigenvalues.min() < 1e-15 * self._eigenvalues.max():
            raise InputError(
                "The Matérn covariance is singular, at least up to rounding, so it has no precision: its std is zero "
                "somewhere, or it is too smooth for so fine a grid. Lower the smoothness."
            )
        return self._filter(1 / self._scales, 1 / self._eigenvalues, 1 / self._scales)

    def diagonal(self, team: Team) -> Block:
        return self._std**2 + self._space.zeros(1)

    def trace(self, mass: Operator, team: Team) -> Trace | None:
        if isinstance(mass, Diagonal):
            return diagonal_trace(Diagonal(self._space, self.diagonal(team)), mass)
        if not is_assembled(mass):
            return None
        rows, space, sums = local_rows(mass), mass.codomain, []
        height = max(1, _ENTRIES_AT_ONCE * space.local_size // max(1, rows.size if is_dense(mass) else rows.nnz))
        for start in range(0, space.local_size, height):
            part = scipy.sparse.coo_array(rows[start : start + height])
            terms = part.data * self._entries(part.row + np.intp(start + space.rows.start), part.col)
            sums += [terms[terms > 0].sum(), terms[terms < 0].sum()]
        return summed(space, np.array(sums))

    def _entries(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        lags = []
        places = (np.unravel_index(indices, self._shape) for indices in (rows, columns))
        for count, here, there in zip(self._shape, *places, strict=True):
            direct, mirrored = abs(here - there), here + there + 1
            lags.append([direct] if self._periodic else [direct, np.minimum(mirrored, 2 * count - mirrored)])
        return self._scales_at(rows) * self._scales_at(columns) * sum(self._kernel[image] for image in product(*lags))

    def _scales_at(self, indices: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self._scales, (self._space.size, 1))[indices, 0]
