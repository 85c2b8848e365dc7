"""The Matérn covariance on a finite-element mesh, scaled to the variance that was asked for."""

import logging
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from matfree.bayes.priors.base import Covariance, Trace, diagonal_trace, on_one_space
from matfree.bayes.priors.inverse import InverseCovariance
from matfree.errors import InputError, TooLargeError
from matfree.linalg.explicit import FEW_COLUMNS, rescaled, unit_blocks
from matfree.linalg.roots import Positive
from matfree.operators.base import Diagonal, Operator
from matfree.operators.factorization import combine
from matfree.parallel.collectives import Team
from matfree.parallel.space import Block, Space

_log = logging.getLogger(__name__)

_ROBIN = 0.6  # ∂u/∂n + 0.6 κ u = 0 keeps the variance near a flat wall closest to that far from it
_FITTED_NODES = 48


def mesh_factors(
    kappa: float, stiffness: Operator, mass: Operator, boundary_mass: Operator | None = None
) -> tuple[Positive, Positive]:
    """A = K + κ²M, with a Robin term if there is a `boundary_mass`, and M. Collective."""
    middle = Positive(mass, "The prior's mass matrix")
    terms = [(1.0, stiffness), (kappa**2, mass)] + ([] if boundary_mass is None else [(_ROBIN * kappa, boundary_mass)])
    outer = combine(terms, "The prior's stiffness matrix")
    if outer is None:
        raise InputError("stiffness, mass and boundary_mass must be assembled matrices whose rows are split alike.")
    return Positive(outer, "The prior's stiffness matrix plus κ² times its mass matrix", definite=True), middle


def exact_variance(covariance: InverseCovariance, team: Team) -> Block:
    """The diagonal, in the covariance's own space. Collective."""
    space = covariance.operator.domain
    whole = covariance.whole_diagonal(team)
    if whole is not None:
        return space.local_part(whole)
    if space.size > FEW_COLUMNS:
        raise TooLargeError(
            f"The variance of a Matérn prior on this mesh of {space.size} nodes is too costly to compute exactly. "
            "Pass boundary_mass, with which the boundary is corrected from a few solves."
        )
    return sum((units * covariance.operator.apply(units)).sum(axis=1, keepdims=True) for _, units in unit_blocks(space))


def fitted_variance(inverse: Operator, mass: Operator, kappa: float, dimension: int) -> Block:
    """The diagonal of A⁻¹MA⁻¹, from its exact values at a few nodes. Collective.

    It varies with the nearness of walls and with the size of the elements. Solves with a constant source feel the
    first, and the mass matrix shows the second, so its logarithm is close to a quadratic in those.
    """
    space = inverse.domain
    field, features = 1 + space.zeros(1), [1 + space.zeros(1)]
    for _ in range(3):
        field, last = kappa**2 * inverse.apply(mass.apply(field)), field
        features.append(last - field)
    sizes: Any = mass.diagonal()
    features.append(np.tanh(kappa * abs(sizes) ** (1 / dimension)))
    design = np.hstack([left * right for left, right in combinations_with_replacement(features, 2)])
    nodes = _far_apart(space, np.hstack(features[1:]))
    rows, values = [], []
    for start in range(0, len(nodes), 8):
        units = space.units(nodes[start : start + 8])
        responses = inverse.apply(units)
        rows.append(space.gram(units, design))
        values.append(np.log(space.dots(responses, mass.apply(responses))))
    known, exact = np.vstack(rows), np.concatenate(values)
    # A little damping keeps the fit from following differences that the features do not explain.
    damping = 1e-3 * np.eye(design.shape[1])[1:]
    fit = space.team.once(np.linalg.lstsq, np.vstack([known, damping]), np.append(exact, 0 * damping[:, 0]), None)[0]
    _log.info("Matérn prior: the std is within %.1f%% at the fitted nodes", 50 * abs(known @ fit - exact).max())
    return np.exp(np.clip(design @ fit, exact.min() - 0.1, exact.max() + 0.1))[:, None]


def _far_apart(space: Space, features: Block) -> np.ndarray:
    """Nodes whose features differ the most, each the farthest from those before."""
    nodes: list[int] = []
    distances = np.linalg.norm(features, axis=1)
    while len(nodes) < _FITTED_NODES and (farthest := float(space.team.max(distances.max(initial=0.0)))) > 1e-4:
        # The first of those that are nearly as far, so that rounding never chooses between equal corners.
        node: Any = space.first_row(distances > 0.98 * farthest)
        gaps = np.linalg.norm(features - space.gram(space.units(range(node, node + 1)), features), axis=1)
        distances = np.minimum(distances, gaps) if nodes else gaps
        nodes.append(node)
    return np.array(nodes or [0])


class ScaledCovariance(Covariance):
    """D C D for a diagonal D. `variances` is its diagonal, if that is known exactly."""

    def __init__(self, inner: Covariance, scales: Block, variances: Block | None) -> None:
        self._inner, self._scales, self._variances = inner, scales, variances
        self._sides = Diagonal(inner.operator.domain, scales)
        self.operator, self.affords_columns = self._sides @ inner.operator @ self._sides, inner.affords_columns

    def root(self) -> Operator:
        return self._sides @ self._inner.root()

    def precision(self) -> Operator:
        sides = Positive(self._sides, "The prior covariance").inverse
        return sides @ self._inner.precision() @ sides

    def accuracy(self) -> float:
        return self._inner.accuracy()

    def diagonal(self, team: Team) -> Block | None:
        if self._variances is not None:
            return self._variances
        inner = self._inner.diagonal(team)
        return None if inner is None else self._scales**2 * inner

    def trace(self, mass: Operator, team: Team) -> Trace | None:
        if self._variances is not None and isinstance(mass, Diagonal):
            return diagonal_trace(Diagonal(self._sides.domain, self._variances), mass)
        sides, moved = on_one_space(self._sides, mass)
        weights = rescaled(moved if isinstance(moved, Diagonal) else mass, sides)
        return None if weights is None else self._inner.trace(weights, team)
