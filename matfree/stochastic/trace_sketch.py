"""Probes and their images, kept so that they can deflate the operator as well as sample it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from matfree.errors import InputError
from matfree.linalg.orthogonal import new_directions
from matfree.operators.checks import MISMATCH_LIMIT
from matfree.parallel.columns import Columns
from matfree.parallel.space import Block, Space
from matfree.stochastic.trace_forms import Deflated, Projections, centred_mean, nystrom_forms, spread_of

CHUNK = 32  # columns that are orthogonalized together


@dataclass(frozen=True)
class Findings:
    """What a sketch tells. An estimate is None where it does not apply, or has not been paid for."""

    nystrom: Deflated | None
    projected: Deflated | None
    escaped: float  # the squared Frobenius norm of what the basis misses
    escaped_rank: float  # how many directions share it


class Sketch:
    """Probes X, an orthonormal basis Q of A X, and as much of A Q as was asked for. Every method is collective."""

    def __init__(self, space: Space, accuracy: float) -> None:
        self.space, self._accuracy, self._floor = space, accuracy, 0.0
        self.probes, self.basis, self._second = Columns(space), Columns(space), Columns(space)
        empty = np.zeros((0, 0))
        self.probe_gram = empty  # XᵀX
        self._images, self._probes = empty, empty  # QᵀAX and QᵀX
        self.inner, self._back = empty, empty  # QᵀAQ and (AQ)ᵀX, as of the last `complete`
        self._samples = np.zeros(0)

    @property
    def unpaid(self) -> int:
        """The products that `complete` would take."""
        return self.basis.count - self._second.count

    @property
    def core(self) -> np.ndarray:
        """XᵀAX."""
        core = self._probes.T @ self._images
        np.fill_diagonal(core, self._samples)
        return core

    def add(self, probes: Block, images: Block) -> None:
        self._samples = np.append(self._samples, self.space.dots(probes, images))
        self._floor = max(self._floor, 2 * self._accuracy * float(self.space.norms(images).max()))
        directions, _ = new_directions(self.basis, images, self._floor)
        old_directions = self.basis.gram(probes)
        self.probes.append(probes)
        self.basis.append(directions)
        overlaps = self.probes.gram(probes)
        self.probe_gram = _bordered(self.probe_gram, overlaps[: len(self.probe_gram)], overlaps.T)
        self._probes = _bordered(self._probes, old_directions, self.probes.gram(directions).T)
        self._images = np.hstack([np.pad(self._images, ((0, directions.shape[1]), (0, 0))), self.basis.gram(images)])

    def complete(self, apply: Callable[[Block], Block]) -> None:
        """Apply the operator to the basis."""
        for start in range(self._second.count, self.basis.count, CHUNK):
            self._second.append(apply(self.basis.block(start, min(start + CHUNK, self.basis.count))))
        parts = [part for _, part in self._second.parts()]
        self.inner = np.hstack([np.zeros((self.basis.count, 0)), *map(self.basis.gram, parts)])
        self._back = np.hstack([np.zeros((self.probes.count, 0)), *map(self.probes.gram, parts)]).T

    def findings(self) -> Findings:
        return self.space.team.once(self._findings)

    def _findings(self) -> Findings:
        projections = Projections(self._images, self._probes, self.probe_gram, self._floor)
        projected = None
        if self._back.shape == self._images.shape:
            forms = projections.forms(_symmetric(self.core), (self._images + self._back) / 2, _symmetric(self.inner))
            projected = centred_mean(forms, projections.identity, self.space.size)
        return Findings(self._nystrom(), projected, *spread_of(projections.escaped()))

    def _nystrom(self) -> Deflated | None:
        """It is unbiased for any symmetric operator, and stable while the probes see a definite one."""
        sign = 1.0 if self._samples.sum() >= 0 else -1.0
        core = sign * self.core
        largest, asymmetry, negativity = _defects(core)
        if not max(asymmetry, negativity) < MISMATCH_LIMIT * largest:
            return None
        ridge = 2 * max(self._accuracy * largest, asymmetry, negativity)
        forms = nystrom_forms(_symmetric(core), self._images, ridge)
        values, vectors = np.linalg.eigh(self.probe_gram)
        identity = nystrom_forms(self.probe_gram, (vectors * np.sqrt(np.abs(values))).T, 1e-12 * values[-1])
        found = centred_mean(forms, identity, self.space.size)
        # The samples are formed as if the operator were exactly symmetric.
        mean = replace(found.mean, deviation=float(np.hypot(found.mean.deviation, asymmetry / len(core))))
        return replace(found, mean=mean.shifted(0.0, sign), captured=sign * found.captured, level=sign * found.level)


def require_semidefinite(core: np.ndarray, scale: float) -> None:
    """Refuse an XᵀAX that no positive semidefinite A gives. `scale` is the norm of a probe's image."""
    largest, asymmetry, negativity = _defects(core)
    if max(asymmetry, negativity) > MISMATCH_LIMIT * max(largest, scale):
        cause = "is not symmetric" if asymmetry > negativity else "has a negative eigenvalue"
        raise InputError(f"The operator was declared positive semidefinite, but {cause}. Leave out psd=True.")


def _defects(core: np.ndarray) -> tuple[float, float, float]:
    """The norms of a matrix's symmetric part, its skew part and its negative part."""
    values = np.linalg.eigvalsh(_symmetric(core))
    skew = float(np.linalg.norm(core - core.T, 2)) / 2
    return float(np.abs(values).max()), skew, max(0.0, -float(values[0]))


def _symmetric(matrix: np.ndarray) -> np.ndarray:
    return (matrix + matrix.T) / 2


def _bordered(matrix: np.ndarray, right: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.vstack([np.hstack([matrix, right]), below])
