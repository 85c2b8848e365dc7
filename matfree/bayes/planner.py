"""The loop behind every method: judge what is known, then buy the next piece of work."""

from math import inf

from matfree.bayes.forecast import Forecast
from matfree.bayes.hessian import BasisSolve, HessianSolve
from matfree.bayes.probes import ProbeBlock, Term
from matfree.bayes.verdict import Reading, Verdict
from matfree.bayes.workspace import Progress, Workspace
from matfree.errors import ConvergenceError
from matfree.stochastic.estimate import Step, Tolerance

METHODS = ("auto", "exact", "lowrank", "hutchinson", "deflated")

# Probes whose sampling error is this many tolerances are dropped: growing the basis is then cheaper than more of them.
_HOPELESS = 1.2
# A block is finished when its solves add this share of the tolerance.
_FINISHED = 0.25
# The share of the tolerance that PDE solves aim for while the prior's trace is still to be sampled.
_PDE_SHARE = 0.7
_MOST_PROBES = 10**6
_MOST_UNIT_VECTORS = 20_000


class Planner:
    """One call's way to `target`. The fixed methods are this loop with some of its choices taken away."""

    def __init__(
        self, work: Workspace, target: Term, tolerance: Tolerance, method: str, seed: int, budget: float
    ) -> None:
        self._work, self._target, self._tolerance = work, target, tolerance
        self._method, self._seed, self._budget = method, seed, budget
        self._basis, self._blocks, self._before = work.basis, work.samples[method, seed], work.cost
        self._solve: HessianSolve | None = None
        self._forecast = Forecast()
        self._preconditioned = method in ("auto", "hutchinson") and work.setting.preconditioner is not None
        self._refined_at = -1
        self._verdict: Verdict | None = None
        self.history: list[Step] = []
        self.notes: list[str] = []

    @property
    def _spent(self) -> int:
        return (self._work.cost - self._before).solves

    def _report(self) -> None:
        question = "Bayes risk" if self._target is Term.RISK else "estimator variance"
        known = self._verdict is not None and self._verdict.reading.high < inf
        estimate = (self._verdict.reading.value, self._verdict.reading.interval) if self._verdict and known else ()
        self._work.report(Progress(question, self._spent, *estimate))

    def run(self) -> Verdict:
        work = self._work
        if self._method == "exact" and self._budget == inf:
            work.require_room_to_complete()
        work.begin(self._report, self._budget)
        if self._method == "exact" and work.solves_to_complete <= self._budget - self._spent:
            work.complete(self._report)
        elif self._method == "auto" and self._is_exact_from_the_start():
            self._finish_exactly(f"exact algebra takes only {work.solves_to_complete:.0f} solves")
        while True:
            self._verdict = verdict = self._judge()
            reading = verdict.reading
            if reading.high < inf and (self._blocks or self._basis.complete):
                self.history.append(Step(self._spent, reading.value, reading.interval))
            self._report()
            if reading.high < inf and self._tolerance.met(reading.value, reading.interval):
                return verdict
            if not (self._refine_ceiling(reading) or self._spend(reading) or self._refine_ceiling(reading, last=True)):
                return verdict

    def _judge(self) -> Verdict:
        """The narrower of the two ways to read the samples, where the method allows both."""
        work, blocks, target = self._work, self._blocks, self._target
        if self._method == "hutchinson":
            return Verdict(work, blocks, target, deflated=False)
        deflated = Verdict(work, blocks, target, deflated=True, one_sided=self._method == "lowrank")
        if self._method == "lowrank" or self._basis.complete or not blocks:
            return deflated
        plain = Verdict(work, blocks, target, deflated=False)
        if self._tolerance.met(plain.reading.value, plain.reading.interval):
            return min(deflated, plain, key=lambda verdict: verdict.reading.half_width)
        return min(deflated, plain, key=lambda verdict: verdict.reading.sampling)

    def _refine_ceiling(self, reading: Reading, *, last: bool = False) -> bool:
        """Spend prior products on tr(M Γ_k), once PDE solves have done their share or can do no more."""
        allowed, rest = self._tolerance.allowed(reading.value), reading.looseness + reading.sampling
        wanted = max(allowed - rest, allowed / 2, rest / 2 if last and rest < inf else 0.0)
        if (
            reading.ceiling <= wanted
            or self._refined_at == self._basis.rank
            or not (last or rest <= _PDE_SHARE * allowed)
        ):
            return False
        level = self._work.ceiling.level()
        # The risk may be known only roughly, or not at all, so the tolerance stays relative.
        size = max(reading.value, level.value if level and level.half_width < level.value else 0.0)
        rtol = 0.9 * (wanted - min(wanted, self._tolerance.atol)) / size if size else 0.9 * self._tolerance.rtol
        tolerance = Tolerance(rtol, 0.9 * min(wanted, self._tolerance.atol) if size else 0.9 * self._tolerance.atol)
        exact = self._method == "exact" and self._work.fields.size <= _MOST_UNIT_VECTORS
        self._work.ceiling.refine(tolerance, self._seed, self._work.spare_bytes, exact=exact)
        self._refined_at = self._basis.rank
        self._note("the prior's trace came from products with it, after deflation")
        return True

    def _spend(self, reading: Reading) -> bool:
        """Buy one step. False if none can help."""
        work, basis, solve = self._work, self._basis, self._solve
        allowed = self._tolerance.allowed(reading.value) * (_PDE_SHARE if reading.ceiling == inf else 1.0)
        if basis.complete and self._method != "hutchinson":
            return (
                self._stop("the operator's own precision allows no narrower interval")
                if not reading.ceiling > allowed
                else False
            )
        if reading.looseness + reading.sampling <= 0.01 * reading.half_width < inf and self._blocks:
            return self._stop("the operator's own precision allows no narrower interval")
        if self._method == "auto" and (why := self._reason_to_finish(reading, allowed)):
            self._finish_exactly(why)
            return True
        if solve is not None and self._is_worth_continuing(solve, reading, allowed):
            if solve.next_solves > self._budget - self._spent and work.setting.forward.solves_to_tabulate:
                return self._stop("the budget of solves ran out")
            self._advance(solve, allowed)
            return True
        if work.width > self._budget - self._spent and work.setting.forward.solves_to_tabulate:
            return self._stop("the budget of solves ran out")
        if self._method == "lowrank" and not basis.has_room(work.width):
            return self._stop("the basis reached the memory limit")
        if basis.spare.shape[1]:
            spare, basis.spare = basis.spare, work.data.zeros(0)
            work.absorb(spare)
            return True
        return self._draw(reading, allowed)

    def _advance(self, solve: HessianSolve, allowed: float) -> None:
        steps, moved = solve.steps, solve.advance()
        self._blocks[-1] = self._blocks[-1].after(solve)
        if not moved:
            self._solve = None
        elif isinstance(solve, BasisSolve) and solve.steps > steps:
            self._forecast.observe(
                self._basis.rank,
                solve,
                self._sampling_ratio(),
                self._blocks[-1].looseness(self._target) / allowed if allowed else inf,
            )

    def _sampling_ratio(self) -> float:
        """The newest block's sampling error in tolerances, as far as its solves have revealed it."""
        block = self._blocks[-1]
        plain, deflated = (block.present(self._target, form) for form in (False, True))
        allowed = self._tolerance.allowed(plain.value)
        width = min(high - low for low, high in (plain.interval(), deflated.interval()))
        return width / 2 / allowed if allowed else inf

    def _is_worth_continuing(self, solve: HessianSolve, reading: Reading, allowed: float) -> bool:
        if not solve.steps or (isinstance(solve, BasisSolve) and solve.measured):
            return not self._basis.complete
        if self._method == "lowrank":
            return False
        if self._method != "hutchinson" and self._basis.has_room(solve.width) and self._sampling_ratio() > _HOPELESS:
            self._preconditioned = False
            return False
        within_reach = reading.sampling < 0.9 * allowed
        return self._blocks[-1].looseness(self._target) > (0.1 if within_reach else _FINISHED) * allowed

    def _draw(self, reading: Reading, allowed: float) -> bool:
        """Start on fresh probes."""
        work, blocks = self._work, self._blocks
        self._solve = None
        frozen = not self._basis.has_room(work.width) and not self._basis.complete
        if frozen:
            self._note(f"the memory limit froze the basis at {self._basis.rank} columns")
        blocks[:-1] = [block for block in blocks[:-1] if block.looseness(self._target) <= 2 * _FINISHED * allowed]
        probes = sum(block.width for block in blocks)
        if (frozen or self._method == "hutchinson") and len(blocks) > 3:
            if probes >= self._budget:
                return self._stop("the budget ran out, with each probe counted as a solve")
            needed = probes * (reading.sampling / allowed) ** 2 if allowed else inf
            if needed > _MOST_PROBES and self._budget == inf:
                advice = "raise memory_limit" if frozen else 'use method="auto"'
                raise ConvergenceError(
                    f"This tolerance would take about {needed:.1e} probes. Loosen it, set max_solves, or {advice}.",
                    self.history[-1],
                )
        if self._basis.complete:  # probes are free of PDE solves, so judge them in batches
            count = int(min(probes // 8, self._budget - probes))
            width = max(work.width, min(work.wide_block, count)) if not blocks else work.width
            for _ in range(max(1, count // width)):
                blocks.append(ProbeBlock.start(work.start_solve(work.probes(width, self._seed))))
            return True
        preconditioned = self._preconditioned or frozen
        self._solve = work.start_solve(work.probes(work.width, self._seed), preconditioned=preconditioned)
        if not isinstance(self._solve, BasisSolve):
            self._note("probes were solved with the given preconditioner")
        blocks.append(ProbeBlock.start(self._solve))
        if self._solve.next_solves <= self._budget - self._spent or not work.setting.forward.solves_to_tabulate:
            self._advance(self._solve, allowed)
        return True

    def _is_exact_from_the_start(self) -> bool:
        work = self._work
        price, tabulated = work.solves_to_complete, not work.setting.forward.solves_to_tabulate
        cheap = (
            work.setting.is_small
            or work.data.size - self._basis.rank <= 3 * work.width
            or (price <= 3 * work.width and not tabulated and work.setting.forward.by_inputs)
        )
        return cheap and not self._basis.complete and price <= self._budget - self._spent

    def _reason_to_finish(self, reading: Reading, allowed: float) -> str:
        """Why exact algebra is now the cheaper way, if it is."""
        work, solve = self._work, self._solve
        forward, left = work.setting.forward, self._budget - self._spent
        if isinstance(solve, BasisSolve) and solve.measured:
            return ""  # its directions are paid for, and count towards either way
        expected = self._forecast.solves_left(work.data.size) if not self._preconditioned else self._spent
        if forward.by_sweeps and 0 < forward.solves_to_tabulate <= min(left, max(expected, self._spent)):
            forward.tabulate(work.width, self._report)
            self._note("the time stepper was tabulated, at one sweep for each sensor")
        # With a table the solves are free, but each still brings a prior product and dense algebra.
        free = not forward.solves_to_tabulate and work.solves_to_complete < inf
        price = work.data.size - self._basis.rank if free and forward.by_sweeps else work.solves_to_complete
        if work.solves_to_complete > left or price == inf:
            return ""
        if price <= max(expected, 2 * work.width):
            return f"at rank {self._basis.rank} the spectrum promised more work than the {price:.0f} solves of exact algebra"
        if work.solves_to_complete > left - 2 * work.width:
            return "the budget was about to rule out exact algebra"
        return ""

    def _finish_exactly(self, why: str) -> None:
        self._solve = None
        self._note(why)
        self._work.complete(self._report)

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _stop(self, why: str) -> bool:
        self._note(why)
        return False

    def describe(self, verdict: Verdict) -> tuple[str, str]:
        """The method that gave the answer, and why."""
        blocks, rank = self._blocks, self._basis.rank
        probes = sum(block.width for block in blocks)
        if verdict.deflated and self._basis.complete:
            chosen, how = "exact", f"a basis of {rank} columns holds all that the data say"
        elif not verdict.deflated or not any(block.rank for block in blocks):
            chosen, how = "hutchinson", f"{probes} probes, without deflation"
        elif self._method == "lowrank" or verdict.reading.looseness > 2 * verdict.reading.sampling:
            chosen, how = "lowrank", f"a basis of {rank} columns, with fresh probes to bound what it misses"
        else:
            chosen, how = "deflated", f"a basis of {blocks[-1].rank} columns, and probes for the rest"
        if self._work.setting.forward.swept:
            self._note("the time stepper was tabulated, at one sweep for each sensor")
        return chosen if self._method == "auto" else self._method, "; ".join([how, *self.notes])
