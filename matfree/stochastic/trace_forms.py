"""Leave-one-out samples of a trace, and their error, from the small matrices of a sketch.

Probe i tests what an approximation built from the other probes misses, so every probe both deflates and samples.
The estimators are XNysTrace and XTrace (Epperly, Tropp and Webber), here with sign vectors, so that the same products
also give Hutchinson's. Their samples are dependent. With dᵢⱼ the change in sample i when probe j is left out too,
the covariance of samples i and j is the expectation of dᵢⱼ dⱼᵢ, which every pair of probes estimates.
"""

from dataclasses import dataclass, replace

import numpy as np

from matfree.operators.base import EPSILON
from matfree.stochastic.sampling import Mean

_PARALLEL = 1e-12  # squared sine below which two left-out directions count as one


@dataclass(frozen=True)
class Forms:
    """What leaving out one probe, or two, gives for one operator."""

    captured: np.ndarray  # the trace of the approximation without probe i
    missed: np.ndarray  # probes i and j on what the approximation without both of them misses
    changes: np.ndarray  # sample i, less its value when probe j is left out too


@dataclass(frozen=True)
class Deflated:
    """A leave-one-out estimate."""

    mean: Mean
    captured: float  # the part of the value that is not sampled
    level: float  # the mean eigenvalue of what is missed
    worth: float  # as many independent samples would have the same error
    decay: float  # the trace of what is missed falls like this power of the number of probes


def centred_mean(forms: Forms, identity: Forms, size: int) -> Deflated:
    """Average the samples. The same forms of the identity, whose trace is known, take out a flat remainder."""
    count = len(forms.captured)
    remainder = float(np.trace(forms.missed)) / count
    level = remainder * count / float(np.trace(identity.missed))
    gram = forms.missed - level * identity.missed + np.diag(forms.captured + level * (size - identity.captured))
    changes = forms.changes - level * identity.changes
    independent = Mean.of_gram(gram)
    covariance = max(0.0, _pair_mean(changes * changes.T))
    variance = independent.deviation**2 + covariance
    worth = count * independent.deviation**2 / variance if variance else count
    # Dependent samples also tell less about their own spread.
    freedom = min(independent.freedom, max(3.0, worth * (worth - 1) / 4))
    mean = replace(independent, deviation=variance**0.5, freedom=freedom)
    decay = count * _pair_mean(forms.missed**2) / remainder**2 if remainder**2 else 0.0
    return Deflated(mean, float(forms.captured.mean()), level, worth, decay)


def nystrom_forms(core: np.ndarray, factor: np.ndarray, ridge: float) -> Forms:
    """For the approximation Y (XᵀY + ridge)⁻¹ Yᵀ, where Y = A X, `core` is XᵀY, and YᵀY = factorᵀ factor."""
    values, vectors = np.linalg.eigh(core)
    root = vectors / np.sqrt(values + ridge)
    half = factor @ root
    inverse, lifted = root @ root.T, half @ root.T
    weights = lifted.T @ lifted
    pivots = np.diag(inverse)
    cosines = inverse / np.sqrt(np.outer(pivots, pivots))
    weights /= np.sqrt(np.outer(pivots, pivots))
    sines = np.maximum(1 - cosines**2, _PARALLEL)
    missed = -cosines / sines / np.sqrt(np.outer(pivots, pivots))
    np.fill_diagonal(missed, 1 / pivots - ridge)
    changes = _second_direction(weights, cosines, sines) - cosines**2 / sines / pivots[:, None]
    return Forms(float((half**2).sum()) - np.diag(weights), missed, changes)


class Projections:
    """The projectors on the images of all probes but one, or two, in a basis Q of all the images.

    `images` is QᵀAX, `probes` is QᵀX and `probe_gram` is XᵀX. Images smaller than `floor` were dropped from Q.
    """

    def __init__(self, images: np.ndarray, probes: np.ndarray, probe_gram: np.ndarray, floor: float) -> None:
        rank, count = images.shape
        left, values, right = np.linalg.svd(images)
        # Each probe alone reaches one direction. Where the images are dependent, it lies outside Q and costs nothing.
        normals = right * (floor / np.maximum(np.pad(values, (0, count - rank)), floor))[:, None]
        normals /= np.linalg.norm(normals, axis=0)
        self._cosines = normals.T @ normals
        self._normals = left @ normals[:rank]
        self._along = self._normals.T @ probes
        self._kept = probes - self._normals * np.diag(self._along)
        self._images, self._probes = images, probes
        self.identity = self.forms(probe_gram, probes, np.eye(rank))
        self._leftover_gram = self._leftovers(probe_gram, probes, np.eye(rank))

    def _leftovers(self, core: np.ndarray, mixed: np.ndarray, inner: np.ndarray) -> np.ndarray:
        """The operator between what each projector leaves of its own probe."""
        overlap = self._kept.T @ (mixed - inner @ self._kept / 2)
        return core - overlap - overlap.T

    def forms(self, core: np.ndarray, mixed: np.ndarray, inner: np.ndarray) -> Forms:
        """For the symmetric S with ``core = XᵀSX``, ``mixed = QᵀSX`` and ``inner = QᵀSQ``."""
        cosines = self._cosines
        sines = np.maximum(1 - cosines**2, _PARALLEL)
        leftovers = self._leftovers(core, mixed, inner)
        coupling = self._normals.T @ (mixed - inner @ self._kept)
        between = self._normals.T @ inner @ self._normals
        own = np.diag(between)
        # Leaving out j after i gives up one more direction, and returns this multiple of it to probe i.
        returned = (self._along.T - cosines * np.diag(self._along)[:, None]) / sines
        second = _second_direction(between, cosines, sines)
        changes = second * (1 - returned**2 * sines)
        changes -= 2 * returned * (coupling.T - cosines * np.diag(coupling)[:, None])
        one_way = returned * (np.diag(coupling) - cosines * coupling)
        both_ways = returned * returned.T * (between * (1 + cosines**2) - cosines * np.add.outer(own, own))
        missed = leftovers + one_way + one_way.T + both_ways
        np.fill_diagonal(missed, np.diag(leftovers))
        return Forms(np.trace(inner) - own, missed, changes)

    def escaped(self) -> np.ndarray:
        """The Gram matrix of what escapes each projector from its own probe's image, less a flat remainder."""
        heights = np.einsum("ij,ij->j", self._normals, self._images)
        mixed = heights[:, None] * (self._normals.T @ (self._probes - self._kept))
        level = np.trace(mixed) / np.trace(self._leftover_gram)
        own = np.outer(heights, heights) * (self._normals.T @ self._normals)
        return own - level * (mixed + mixed.T) + level**2 * self._leftover_gram


def spread_of(gram: np.ndarray) -> tuple[float, float]:
    """From (BX)ᵀ(BX): ‖B‖² in the Frobenius norm, and the effective number of singular values that share it."""
    energy = float(np.trace(gram)) / len(gram)
    if energy <= 0:
        return 0.0, 1.0
    return energy, 1 / max(_pair_mean((gram / energy) ** 2), EPSILON)


def _second_direction(between: np.ndarray, cosines: np.ndarray, sines: np.ndarray) -> np.ndarray:
    """A quadratic form on the part of unit vector j that is orthogonal to unit vector i, normalized."""
    own = np.diag(between)
    return (own - 2 * cosines * between + cosines**2 * own[:, None]) / sines


def _pair_mean(matrix: np.ndarray) -> float:
    return float(matrix[~np.eye(len(matrix), dtype=bool)].mean())
