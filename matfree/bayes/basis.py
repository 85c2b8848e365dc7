"""The posterior given a subspace of the data: the one Krylov basis that serves every question.

Let F̃ be the whitened forward map, G = F̃ C F̃ᵀ, and Q an orthonormal basis of k directions in data space. Given only the
data along Q, the posterior covariance is Γ_k = C − U Uᵀ ⪰ Γ_post, where U = C F̃ᵀ P and the columns of P span Q and are
orthonormal under I + G. They are found by Gram-Schmidt on the pairs (F̃ᵀq, q), whose squared length
(F̃ᵀq)ᵀ C (F̃ᵀq) + qᵀq is a sum of positive terms. G is never formed, so its condition number is never squared.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from matfree.errors import InputError
from matfree.operators.base import Function, Operator
from matfree.parallel.columns import Columns
from matfree.parallel.space import Block

# What each column adds: to tr(M UUᵀ), to the estimator's variance, to ½ log det(I + QᵀGQ), to tr(QᵀGQ), to tr(PᵀP).
INCREMENTS = np.dtype([(name, float) for name in ("gain", "variance", "information", "signal", "damping")])


@dataclass(frozen=True, eq=False)
class Conjugates:
    """Matching columns of P (`data`), F̃ᵀP (`pulled`) and U = C F̃ᵀP (`updates`)."""

    data: Columns
    pulled: Columns
    updates: Columns

    def append(self, data: Block, pulled: Block, updates: Block) -> None:
        self.data.append(data)
        self.pulled.append(pulled)
        self.updates.append(updates)

    def remove_from(self, field: Block, data: Block) -> tuple[Block, Block, np.ndarray]:
        """Project these columns out of the pairs (field, data). Returns what is left, and the coefficients."""
        if not self.data.count:
            return field, data, np.zeros((0, field.shape[1]))
        coefficients = self.updates.gram(field) + self.data.gram(data)
        return field - self.pulled.combine(coefficients), data - self.data.combine(coefficients), coefficients


class Basis:
    """A growing Q, and what follows from it. Every method is collective."""

    def __init__(self, forward: Operator, prior: Operator, mass: Operator, capacity: int) -> None:
        self.forward, self.prior, self.mass, self.capacity = forward, prior, mass, capacity
        self.fields, self.data = forward.domain, forward.codomain
        self.directions = Columns(self.data, capacity)
        self.conjugates = self.empty_conjugates(capacity)
        self.increments = np.zeros(0, dtype=INCREMENTS)
        self.spans_range = not self.fields.size  # whether Q is known to hold the whole range of F̃
        self.largest_row = 0.0  # the largest ‖F̃ᵀq‖ seen: the scale of rounding in F̃
        self.spare = self.data.zeros(0)  # residuals that were paid for, but not yet added

    @property
    def rank(self) -> int:
        return self.directions.count

    @property
    def complete(self) -> bool:
        """Whether Γ_k is the posterior covariance itself."""
        return self.spans_range or self.rank == self.data.size

    def has_room(self, columns: int) -> bool:
        return min(self.rank + columns, self.data.size) <= self.capacity

    def total(self, increment: str, start: int = 0) -> float:
        """The sum of one of `INCREMENTS` over the columns from `start` on."""
        return float(self.increments[increment][start:].sum())

    def empty_conjugates(self, most: int) -> Conjugates:
        most = min(most, self.data.size)
        return Conjugates(Columns(self.data, most), Columns(self.fields, most), Columns(self.fields, most))

    def conjugate(self, directions: Block, *others: Conjugates) -> tuple[tuple[Block, Block, Block], np.ndarray]:
        """New columns of P, F̃ᵀP and U, conjugate to the basis and to `others`, at one adjoint solve each.

        Also returns their coefficients: those along the basis, stacked on the triangle that normalized them.
        """
        pulled = self.forward.apply_transpose(directions)
        self.largest_row = max(self.largest_row, float(self.fields.norms(pulled).max()))
        along = np.zeros((self.rank, directions.shape[1]))
        for _ in range(2):
            for other in others:
                pulled, directions, _ = other.remove_from(pulled, directions)
            pulled, directions, coefficients = self.conjugates.remove_from(pulled, directions)
            along += coefficients
        # C acts on orthonormal columns, so that a strong direction cannot swamp a weak one in the same block.
        pulled, sizes = self.fields.qr(pulled)
        updates = self.prior.apply(pulled)
        parts = self.fields.gram(pulled, updates), sizes, self.data.qr(directions)[1], self.prior.accuracy
        triangle, inverse = self.data.team.once(_normalizer, *parts)
        scaled = sizes @ inverse
        return (directions @ inverse, pulled @ scaled, updates @ scaled), np.vstack([along, triangle])

    def extend(self, directions: Block) -> None:
        """Add orthonormal directions that are orthogonal to Q, at one adjoint solve and one prior product each."""
        count = directions.shape[1]
        if not count:
            return
        (data, pulled, updates), coefficients = self.conjugate(directions)
        weighted = self.mass.apply(updates)
        self.directions.append(directions)
        self.conjugates.append(data, pulled, updates)
        gains, dampings = self.conjugates.updates.gram(weighted), self.conjugates.data.gram(data)
        products = gains * dampings  # the variance is tr(UᵀMU · PᵀP)
        new = np.zeros(count, dtype=INCREMENTS)
        new["gain"], new["damping"] = np.diag(gains[-count:]), np.diag(dampings[-count:])
        new["variance"] = 2 * np.triu(products, count - self.rank).sum(axis=0) - np.diag(products[-count:])
        new["information"] = np.log(np.abs(np.diag(coefficients[-count:])))
        new["signal"] = np.maximum((coefficients**2).sum(axis=0) - 1, 0)
        self.increments = np.concatenate([self.increments, new])

    def condition(self, field: Block, data: Block) -> tuple[Block, Block]:
        """Project the basis out of the pairs (field, data), twice, so that what is left is accurate however small."""
        for _ in range(2):
            field, data, _ = self.conjugates.remove_from(field, data)
        return field, data

    @property
    def covariance(self) -> Operator:
        """Γ_k in Joseph's form, which does not subtract two nearly equal covariances. One prior product a column."""

        def apply(block: Block) -> Block:
            field, data, _ = self.conjugates.remove_from(block, self.data.zeros(block.shape[1]))
            image = self.prior.apply(field)
            correction = self.conjugates.pulled.gram(image) + self.conjugates.data.gram(data)
            return image - self.conjugates.updates.combine(correction)

        return Function(self.fields, self.fields, apply, parts=(self.prior,))


def _normalizer(
    prior_gram: np.ndarray, field_sizes: np.ndarray, data_sizes: np.ndarray, accuracy: float
) -> tuple[np.ndarray, np.ndarray]:
    """The triangle T, and its inverse, with TᵀT = field_sizesᵀ prior_gram field_sizes + data_sizesᵀ data_sizes."""
    symmetric = (prior_gram + prior_gram.T) / 2
    try:
        root = np.linalg.cholesky(symmetric).T
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(symmetric)
        # A block within the null space of a singular prior holds only rounding, which counts for nothing beside I.
        negative = np.sqrt(np.maximum(-values, 0))[:, None] * (vectors.T @ field_sizes)
        if values[0] < -max(1e-6, 1e3 * accuracy) * values[-1] and np.linalg.norm(negative) > 1e-3:
            raise InputError(
                "The prior covariance is not positive definite: a direction has negative variance."
            ) from None
        root = np.sqrt(np.maximum(values, 0))[:, None] * vectors.T
    triangle = np.linalg.qr(np.vstack([root @ field_sizes, data_sizes]), mode="r")
    return triangle, scipy.linalg.lapack.dtrtri(triangle)[0]
