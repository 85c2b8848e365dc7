"""Samples of a state, reduced to coordinates in the space that they span."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import scipy.linalg

from matfree.errors import InputError, TooLargeError
from matfree.operators.arrays import real_array, require_real
from matfree.operators.layout import Layout
from matfree.parallel.collectives import Team
from matfree.parallel.machine import require_memory
from matfree.parallel.space import Block, Space
from matfree.riskaware.state import State

LARGEST_SPAN = 12_000
_CHUNK_ENTRIES = 2**22
_GRAM_ROUNDING = 1e-14


@dataclass(frozen=True)
class _Patch:
    """The part of the array of samples that one rank holds."""

    samples: range
    entries: range


class Cloud:
    """S weighted points of dimension n, with their one working copy split along its longer side.

    Attributes
    ----------
    samples
        The space with one row for each point.
    coordinates
        A block in `samples`: each point less the centre, in an orthonormal basis of at most min(S, n) vectors.
    weights
        All S weights, which sum to 1.
    """

    def __init__(self, points: Any, weights: Any, mass: Any, team: Team, split: str | None, name: str) -> None:
        with team.together():
            array = _as_array(points, split, name)
        scalar = array.ndim == 1
        array = array[:, None] if scalar else array
        held = _held(team, array, split, name)
        count, size = held[-1].samples.stop, held[-1].entries.stop
        _require_size(count, size, name)
        native = Space.from_local(team, held[team.rank].entries) if split == "entries" else Space.serial(size)
        self.state = State(Layout(team, native), mass, scalar=scalar)
        self.samples, self.weights = Space.split(team, count), _weights(team, weights, count, split)
        self._wide = count <= size
        if self._wide:
            wanted = [_Patch(range(count), rows) for rows in self.state.space.ownership]
        else:
            wanted = [_Patch(rows, range(size)) for rows in self.samples.ownership]
        copy = _working_copy(team, array, held, wanted, split is None, name)
        self.coordinates = self._by_gram(copy) if self._wide else self._by_factor(copy)
        reach = float(team.max(max(self.coordinates.max(initial=0.0), -self.coordinates.min(initial=0.0))))
        if reach and not 1e-45 < reach < 1e45:
            raise InputError(f"{name} spread over {reach:.1e}, whose sixth power is out of range. Change the units.")

    def _by_gram(self, copy: np.ndarray) -> Block:
        state, count = self.state, len(copy)
        # A sample is subtracted before the mean is: that is exact, however far from zero the samples lie.
        self._pivot = copy[np.argmax(self.weights)].copy()[:, None]
        copy -= self._pivot.T
        self._centre = (self.weights @ copy)[:, None]
        copy -= self._centre.T
        gram = np.zeros((count, count))
        if state.weights is None:
            step = max(16, _CHUNK_ENTRIES // state.space.size)
            for start in range(0, count, step):
                gram[start:, start : start + step] = copy[start:] @ state.mass.apply(copy[start : start + step].T)
        else:
            step = max(count, _CHUNK_ENTRIES // count)
            for start in range(0, copy.shape[1], step):
                scaled = copy[:, start : start + step] * np.sqrt(state.weights[start : start + step, 0])
                gram += scaled @ scaled.T
        coordinates, self._basis = state.team.once(_gram_coordinates, state.team.sum(gram))
        self._copy = copy
        return self.samples.local_part(coordinates)

    def _by_factor(self, copy: np.ndarray) -> Block:
        state, team = self.state, self.state.team
        pivot = self.samples.gram(copy, self.samples.units(np.argmax(self.weights, keepdims=True)))
        copy -= pivot.T
        centre = team.sum(self.samples.local_part(self.weights) @ copy)[:, None]
        copy -= centre.T
        self._pivot, self._centre = state.space.local_part(pivot), state.space.local_part(centre)
        if state.weights is not None:
            self._factor = np.sqrt(state.space.gather(state.weights))
            copy *= self._factor.T
            return copy
        mass = state.space.gather(state.mass.apply(state.space.units(range(state.space.size))))
        self._factor = team.once(_upper_factor, mass)
        step = max(1, _CHUNK_ENTRIES // len(mass))
        for start in range(0, len(copy), step):
            copy[start : start + step] = copy[start : start + step] @ self._factor.T
        return copy

    def lift(self, coordinates: np.ndarray) -> np.ndarray:
        """The states with these columns of coordinates, as rows in the caller's layout. Collective."""
        count = coordinates.shape[1]
        require_memory(16 * self.state.layout.native.local_size * count, f"{count} estimates", "Ask for fewer at once.")
        if self._wide:
            offsets = ((self._basis @ coordinates).T @ self._copy).T
        elif self.state.weights is None:
            offsets = self.state.space.local_part(scipy.linalg.solve_triangular(self._factor, coordinates))
        else:
            offsets = self.state.space.local_part(coordinates / self._factor)
        return self.state.give(self._pivot + (self._centre + offsets))

    def errors_of(self, estimator: Any) -> np.ndarray:
        """The squared distance from one state to each of this rank's samples. Collective."""
        state = self.state
        offset = state.take_estimate(estimator) - self._pivot - self._centre
        if self._wide:
            products = self.samples.local_part(state.team.sum(self._copy @ state.mass.apply(offset)))[:, 0]
        else:
            whole = state.space.gather(offset)
            products = (
                self.coordinates @ (self._factor @ whole if state.weights is None else self._factor * whole)[:, 0]
            )
        squares = np.einsum("ij,ij->i", self.coordinates, self.coordinates)
        return np.maximum(0.0, squares - 2 * products + state.square_norms(offset)[0])


def _gram_coordinates(lower: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """C with C Cᵀ equal to the Gram matrix, and the combinations of the points that give its basis."""
    if not np.isfinite(lower).all():
        raise InputError("The squared distances between the points overflow. Change the units.")
    # Scaling to unit length keeps near points accurate beside far ones.
    lengths = np.sqrt(np.abs(np.diag(lower)))[:, None]
    divisors = np.where(lengths > 0, lengths, 1.0)
    values, vectors = scipy.linalg.eigh(lower / divisors / divisors.T, driver="evd", check_finite=False)
    if values[0] < -1e-6 * values[-1] or np.diag(lower).min() < 0:
        raise InputError("mass is not positive definite: it gives some direction a negative norm.")
    kept = values > _GRAM_ROUNDING * values[-1]
    roots = np.sqrt(values[kept])
    return lengths * vectors[:, kept] * roots, vectors[:, kept] / roots / divisors


def _upper_factor(mass: np.ndarray) -> np.ndarray:
    try:
        return scipy.linalg.cholesky(mass)
    except np.linalg.LinAlgError as error:
        raise InputError("mass is not positive definite: it gives some direction a norm of zero or less.") from error


def _as_array(points: Any, split: str | None, name: str) -> np.ndarray:
    """The points as an array, not yet copied: they may be huge, or mapped from a file."""
    if split not in (None, "samples", "entries"):
        raise InputError(f'split must be None, "samples" or "entries", but is {split!r}.')
    plain = isinstance(points, np.ndarray) and not np.ma.is_masked(points)
    array = np.asarray(points) if plain else real_array(points, name)
    require_real(array.dtype, name)
    if array.ndim not in (1, 2):
        raise InputError(
            f"{name} must have one row for each point, but has shape {array.shape}. "
            "Flatten each field to a row, and put several chains one after another."
        )
    return array


def _held(team: Team, array: np.ndarray, split: str | None, name: str) -> list[_Patch]:
    count, size = array.shape
    if split is None:
        glimpse = np.ascontiguousarray(array[:: 1 + count // 64, :: 1 + size // 64])
        team.require_same((array.shape, zlib.crc32(glimpse.tobytes())), f"Without split=, {name}")
        return [_Patch(range(count), range(size))] * team.size
    by_samples = split == "samples"
    team.require_same(size if by_samples else count, f"The number of {'columns' if by_samples else 'rows'} of {name}")
    parts = [range(*ends) for ends in pairwise(accumulate(team.gather(count if by_samples else size), initial=0))]
    return [_Patch(part, range(size)) if by_samples else _Patch(range(count), part) for part in parts]


def _require_size(count: int, size: int, name: str) -> None:
    if not count or not size:
        raise InputError(f"{name} is empty: it has shape {(count, size)}.")
    if min(count, size) > LARGEST_SPAN:
        raise TooLargeError(
            f"{name} has shape {(count, size)}, and one of the two must be at most {LARGEST_SPAN}. Thin the samples."
        )
    require_memory(8 * 16 * min(count, size) ** 2, f"Diagonalizing {count} points of dimension {size}")


def _weights(team: Team, weights: Any, count: int, split: str | None) -> np.ndarray:
    team.require_same(weights is None, "Whether weights are given")
    if weights is None:
        return np.full(count, 1 / count)
    with team.together():
        array = real_array(weights, "weights")
        if array.ndim > 2 or (array.ndim == 2 and 1 not in array.shape):
            raise InputError(f"weights must be a vector, but has shape {array.shape}.")
    if split == "samples":
        return normalized(np.concatenate(team.gather(array.ravel())), count, "weights")
    team.require_same(zlib.crc32(array.tobytes()), "weights")
    return normalized(array.ravel(), count, "weights")


def normalized(weights: np.ndarray, count: int, name: str) -> np.ndarray:
    """Check `count` weights, and scale them to sum to 1."""
    if weights.shape != (count,):
        raise InputError(f"{name} has {weights.size} entries, but must have {count}.")
    wrong = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if wrong.size:
        raise InputError(f"{name} must be finite and not negative, but has {weights[wrong[0]]} at index {wrong[0]}.")
    if not weights.any():
        raise InputError(f"{name} are all zero.")
    scaled = weights / weights.max()
    return scaled / scaled.sum()


def _working_copy(
    team: Team, array: np.ndarray, held: Sequence[_Patch], wanted: Sequence[_Patch], whole: bool, name: str
) -> np.ndarray:
    """This rank's wanted patch. It is filled a few samples at a time, so that no second copy exists."""
    have, want = held[team.rank], wanted[team.rank]
    count, size = held[-1].samples.stop, held[-1].entries.stop
    with team.together():
        require_memory(8 * len(want.samples) * len(want.entries), f"A copy of {name}", "Use more ranks.")
        copy = np.empty((len(want.samples), len(want.entries)))
    peers, step = [team.rank] if whole else range(team.size), max(1, _CHUNK_ENTRIES // size)
    first = count * size
    for start in range(0, count, step):
        chunk = _Patch(range(start, start + step), range(size))
        outgoing = {rank: np.asarray(_view(array, have, wanted[rank], chunk), dtype=float) for rank in peers}
        team.exchange(outgoing, {rank: _view(copy, want, held[rank], chunk) for rank in peers})
        finite = np.isfinite(_view(copy, want, chunk))
        if not finite.all():
            row, column = np.argwhere(~finite)[0]
            first = min(first, (max(start, want.samples.start) + row) * size + want.entries.start + column)
    first = -int(team.max(-first))
    if first < count * size:
        raise InputError(f"{name} has a NaN or infinite value at index {divmod(first, size)}.")
    return copy


def _view(array: np.ndarray, own: _Patch, *others: _Patch) -> np.ndarray:
    """The part of an array that lies in the other patches too."""

    def common(mine: range, *spans: range) -> slice:
        start = max(span.start for span in (mine, *spans))
        return slice(start - mine.start, max(start, min(span.stop for span in (mine, *spans))) - mine.start)

    patches = (own, *others)
    return array[common(*(patch.samples for patch in patches)), common(*(patch.entries for patch in patches))]
