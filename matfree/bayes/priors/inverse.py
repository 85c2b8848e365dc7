"""Covariances that are applied by solving: A⁻¹, and A⁻¹PA⁻¹."""

from matfree.bayes.priors.base import Covariance, on_one_space
from matfree.linalg.explicit import is_dense
from matfree.linalg.roots import Positive
from matfree.operators.base import Operator


class InverseCovariance(Covariance):
    """A⁻¹, or A⁻¹PA⁻¹ if there is a middle factor P."""

    def __init__(self, outer: Positive, middle: Positive | None = None) -> None:
        self._outer, self._middle = outer, middle
        self.affords_columns = is_dense(outer.operator)
        self.operator = outer.inverse
        if middle is not None:
            solve, weigh = on_one_space(outer.inverse, middle.operator)
            self.operator = solve @ weigh @ solve

    def precision(self) -> Operator:
        if self._middle is None:
            return self._outer.operator
        outer, middle = on_one_space(self._outer.operator, self._middle.inverse)
        return outer @ middle @ outer

    def root(self) -> Operator:
        if self._middle is None:
            return self._outer.inverse_root.T
        solve, root = on_one_space(self._outer.inverse, self._middle.root)
        return solve @ root
