"""How many more solves the iteration will need, from how the spectrum has fallen so far."""

from matfree.bayes.hessian import BasisSolve


class Forecast:
    def __init__(self) -> None:
        self.points: list[tuple] = []

    def observe(self, rank: int, solve: BasisSolve, sampling: float, looseness: float) -> None:
        self.points.append((rank, solve.steps, solve.stiffness, sampling, looseness))

    def solves_left(self, size: int) -> float:
        return 0.0
