"""Maps that act along each axis of the cells, and the elliptic prior that cosine transforms make diagonal."""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import scipy.fft

from matfree.bayes.prior import PlacedPrior, Prior
from matfree.errors import InputError
from matfree.models.cells import Cells
from matfree.operators.arrays import positive_number
from matfree.operators.assembled import is_assembled, local_rows
from matfree.operators.base import EPSILON, Function, Operator
from matfree.operators.dealing import deal
from matfree.operators.layout import Layout
from matfree.parallel.grid import Grid
from matfree.parallel.space import Block, Space

Along = Callable[[np.ndarray, tuple[int, ...]], np.ndarray]
"""Transforms an array along the given axes into a new one."""

_CACHED_ENTRIES = 2**17


class Slabs:
    """Two splits of the cells over the ranks, which between them hold every axis whole. Collective.

    *Planes* have the shape (columns, a share of the first axis, the other axes). *Lines* have the shape (columns, the
    first axis, a share of the other axes flattened).
    """

    def __init__(self, cells: Cells) -> None:
        self.space, self.shape, team = cells.space, cells.shape, cells.team
        self._first, self._rest = Space.split(team, cells.size), Space.split(team, cells.space.size // cells.size)
        self._other_axes = tuple(range(2, cells.dim + 1))
        area = self._rest.size
        whole_planes = tuple(range(rows.start * area, rows.stop * area) for rows in self._first.ownership)
        planes = Space(team, self.space.size, whole_planes)
        self._grid = None if planes == self.space else Grid(team, self.space, planes)

    def symmetric(self, before: Along, between: Callable[[np.ndarray], np.ndarray], after: Along) -> Operator:
        """The symmetric map that takes planes through `before`, lines through `between`, and planes through `after`."""
        at_once = max(1, _CACHED_ENTRIES * self.space.team.size // self.space.size)

        def apply(block: Block) -> Block:
            result = np.empty(block.shape, order="F")
            for start in range(0, block.shape[1], at_once):
                part = block[:, start : start + at_once]
                part = self._grid.to_shared(part) if self._grid else part
                planes = np.ascontiguousarray(part.T).reshape(part.shape[1], self._first.local_size, *self.shape[1:])
                lines = between(self._to_lines(before(planes, self._other_axes)))
                result[:, start : start + at_once] = self.from_lines(lines, after)
            return result

        return Function(self.space, self.space, apply)

    def filter(self, factors: np.ndarray) -> Operator:
        """Multiply each cosine mode by its factor. They are laid out as by `spectrum`."""

        def between(lines: np.ndarray) -> np.ndarray:
            modes = scipy.fft.dct(lines, axis=1, norm="ortho", overwrite_x=True)
            modes *= factors
            return scipy.fft.idct(modes, axis=1, norm="ortho", overwrite_x=True)

        return self.symmetric(
            lambda planes, axes: scipy.fft.dctn(planes, axes=axes, norm="ortho"),
            between,
            lambda planes, axes: scipy.fft.idctn(planes, axes=axes, norm="ortho", overwrite_x=True),
        )

    def spectrum(self, values: np.ndarray, join: np.ufunc) -> np.ndarray:
        """For each cosine mode of the local lines, the sum or product of `values` at its wave numbers."""
        rest = np.unravel_index(np.arange(self._rest.rows.start, self._rest.rows.stop), self.shape[1:])
        return join.outer(values, join.reduce([values[index] for index in rest]))

    def _to_lines(self, planes: np.ndarray) -> np.ndarray:
        planes = planes.reshape(len(planes), self._first.local_size, self._rest.size)
        if self.space.team.size == 1:
            return planes
        lines = np.empty((len(planes), self._first.size, self._rest.local_size))
        self.space.team.exchange(*self._pieces(planes, lines))
        return lines

    def from_lines(self, lines: np.ndarray, after: Along) -> Block:
        """A block of the cells, from lines whose planes are yet to go through `after`."""
        planes, columns = lines, len(lines)
        if self.space.team.size > 1:
            planes = np.empty((columns, self._first.local_size, self._rest.size))
            self.space.team.exchange(*self._pieces(planes, lines)[::-1])
        planes = after(planes.reshape(columns, self._first.local_size, *self.shape[1:]), self._other_axes)
        block = planes.reshape(columns, planes.size // columns).T
        return self._grid.to_native(block) if self._grid else block

    def _pieces(self, planes: np.ndarray, lines: np.ndarray) -> tuple[dict[int, np.ndarray], dict[int, np.ndarray]]:
        """For each rank, what our planes share with its lines, and our lines with its planes."""
        return (
            {rank: planes[:, :, rows.start : rows.stop] for rank, rows in enumerate(self._rest.ownership)},
            {rank: lines[:, rows.start : rows.stop] for rank, rows in enumerate(self._first.ownership)},
        )


class CosinePrior(Prior):
    """``EllipticPrior(A, M)`` for ``A = γ M (k² − Δ)`` on cells with insulated walls, without any solver.

    Away from the walls it tends to a Matérn field with a standard deviation of 1 and the correlation length `length`.
    """

    def __init__(self, cells: Cells, length: float) -> None:
        if not 1e-6 <= positive_number(length, "length") <= 1e6:
            raise InputError(f"length must lie between 1e-6 and 1e6 times the side of the domain, but is {length:g}.")
        smoothness = 2 - cells.dim / 2
        self.k = math.sqrt(8 * smoothness) / length
        self.gamma = math.sqrt(math.gamma(smoothness) / (4 * math.pi) ** (cells.dim / 2)) / self.k**smoothness
        self._slabs = Slabs(cells)
        laplacian = (2 * cells.size * np.sin(np.pi / 2 * np.arange(cells.size) / cells.size)) ** 2
        self._variances = (self.gamma * (self.k**2 + self._slabs.spectrum(laplacian, np.add))) ** -2 / cells.volume

    def place(self, layout: Layout) -> PlacedPrior:
        slabs, space = self._slabs, layout.space
        if space.size != slabs.space.size:
            raise InputError(f"The prior is for {slabs.space.size} unknowns, but the problem has {space.size}.")

        @cache
        def power(exponent: float) -> Operator:
            return deal(slabs.filter(self._variances if exponent == 1 else self._variances**exponent), space, space)

        @cache
        def diagonal() -> Block:
            native = slabs.from_lines(_squared_modes(self._variances[None], (1,)), _squared_modes)
            return Grid(space.team, slabs.space, space).to_shared(native)

        def trace(mass: Operator | None) -> tuple[float, float] | None:
            if mass is not None and (not is_assembled(mass) or space.team.max(_off_diagonal(mass))):
                return None
            weights = 1.0 if mass is None else deal(mass, space, space).diagonal()
            value = float(space.team.sum((diagonal() * weights).sum()))
            return value, 100 * EPSILON * value

        return PlacedPrior(space.zeros(1), power(1), partial(power, -1), partial(power, 0.5), trace, diagonal)


def _off_diagonal(matrix: Operator) -> bool:
    rows, columns = local_rows(matrix).nonzero()
    return bool((rows + matrix.codomain.rows.start != columns).any())


def _squared_modes(weights: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Sum the squares of the orthonormal cosine modes with these weights, by 2 cos² x = 1 + cos 2x."""
    for axis in axes:
        last = np.moveaxis(weights, axis, -1)
        size = last.shape[-1]
        waves = scipy.fft.ifft(last * np.exp(1j * np.pi * np.arange(size) / size)).real
        weights = np.moveaxis(waves + last[..., 1:].sum(axis=-1, keepdims=True) / size, -1, axis)
    return weights
