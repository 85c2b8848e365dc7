"""How much the data will tell: the expected information gain, and the effective number of parameters."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf
from weakref import WeakKeyDictionary

import numpy as np

from matfree.bayes.basis import Basis
from matfree.bayes.planner import METHODS
from matfree.bayes.problem import InverseProblem, workspace_of
from matfree.bayes.quadrature import FAINT, Quadrature, Samples, forms
from matfree.bayes.question import Question
from matfree.bayes.spectrum import ritz_pairs
from matfree.bayes.workspace import Workspace
from matfree.errors import ConvergenceError, InputError
from matfree.operators.arrays import whole_number
from matfree.operators.base import EPSILON
from matfree.stochastic.estimate import Estimate, Step, Tolerance
from matfree.stochastic.sampling import TAIL, weighted_sum

_GAIN, _PARAMETERS = 0, 1
# The low-rank method tests block after block, and stops at the first that passes.
_REPEATED_TAIL = 0.002
_MOST_PROBES = 10**6


@dataclass(frozen=True, eq=False, kw_only=True)
class Information(Estimate):
    """An `Estimate` of the expected information gain, in nats.

    Attributes
    ----------
    effective_parameters
        Σ λ/(1 + λ), the number of directions that the data determine, with its own interval and `converged`.
    """

    effective_parameters: Estimate = field(repr=False)


@dataclass(frozen=True)
class _Reading:
    value: float
    interval: tuple[float, float]
    sampling: float = inf  # the share of the half-width that more steps on the same probes would not remove
    rounding: float = 0.0


_samples: WeakKeyDictionary[Workspace, dict[tuple[str, int], list[Samples]]] = WeakKeyDictionary()
_eigenvalues: WeakKeyDictionary[Workspace, np.ndarray] = WeakKeyDictionary()  # of G, where no basis had room


def information_gain(
    problem: InverseProblem,
    *,
    rtol: float = 1e-2,
    atol: float = 0.0,
    method: str = "auto",
    seed: int = 0,
    max_solves: int | None = None,
) -> Information:
    """The expected Kullback-Leibler divergence of the posterior from the prior. It needs no data. Collective.

    It is ½ Σ log(1 + λ) over the eigenvalues of `spectrum`, in nats. The arguments are those of `bayes_risk`.
    """
    work, tolerance = workspace_of(problem, rtol, atol, method, seed, max_solves), Tolerance(rtol, atol)
    if method not in METHODS:
        raise InputError(f"method must be one of {', '.join(map(repr, METHODS))}, but is {method!r}.")
    if method == "exact" and max_solves is None:
        work.require_room_to_complete()
    seed = whole_number(seed, "seed")
    search = _Search(Question(work, "information gain", max_solves), tolerance, method, seed)
    search.run()
    return search.result()


class _Search:
    def __init__(self, question: Question, tolerance: Tolerance, method: str, seed: int) -> None:
        self._question, self._tolerance, self._method, self._seed = question, tolerance, method, seed
        self._work, self._basis, self._plain = question.work, question.basis, method == "hutchinson"
        self._blocks = _samples.setdefault(self._work, {}).setdefault((method, seed), [])
        self._run: Quadrature | None = None
        self._shares = np.zeros(0)  # what each column of the basis adds to the effective number of parameters
        self._modes: tuple[np.ndarray, np.ndarray] | None = None
        self._history: list[Step] = []
        self._stopped = ""

    def run(self) -> None:
        question, work = self._question, self._work
        if self._method == "exact" and question.affords(work.solves_to_complete) and work.solves_to_complete < inf:
            work.complete(question.report)
        elif self._method == "auto" and work.setting.is_small:
            question.complete_if_cheaper()
        while not self._stopped:
            reading = self._read(_GAIN)
            if reading.interval[1] < inf:
                self._history.append(Step(question.cost.solves, reading.value, reading.interval))
                question.report(reading.value, reading.interval)
                if self._tolerance.met(reading.value, reading.interval):
                    return
            if self._is_exact or reading.interval[1] - reading.interval[0] <= 3 * reading.rounding:
                self._stopped = "the operator's own precision allows no narrower interval"
            else:
                self._spend(reading)

    @property
    def _is_exact(self) -> bool:
        return self._basis.complete and not self._plain

    def _held(self, term: int) -> np.ndarray:
        """The term as the basis gave it at each rank, from 0 on."""
        held, start = self._basis.conjugates, len(self._shares)
        for (_, pulled), (_, updates) in zip(held.pulled.parts(start), held.updates.parts(start), strict=True):
            self._shares = np.append(self._shares, np.maximum(self._basis.fields.dots(pulled, updates), 0))
        if term == _PARAMETERS or self._shares.sum() < FAINT:
            return np.cumsum(np.append(0, self._shares)) / (1 if term == _PARAMETERS else 2)
        return np.cumsum(np.append(0, self._basis.increments["information"]))

    def _read(self, term: int) -> _Reading:
        reading, values = self._read_samples(term), _eigenvalues.get(self._work)
        if values is None or self._method != "auto":
            return reading
        basis = self._basis
        error = 8 * max(basis.forward.accuracy, basis.prior.accuracy) * values[-1]
        shifted = (np.maximum(values + shift, 0) for shift in (0, -error, error))
        value, low, high = (float(forms(part, np.ones((len(part), 1)))[term, 0, 0]) for part in shifted)
        return _Reading(value, (low, high), 0.0) if high - low < np.ptp(reading.interval) else reading

    def _form_gram(self) -> None:
        """G itself takes 2D solves, but no room for fields."""
        basis, size, width, parts = self._basis, self._basis.data.size, self._work.wide_block, []
        for start in range(0, size, width):
            pulled = basis.forward.apply_transpose(basis.data.units(range(start, min(start + width, size))))
            parts.append(basis.data.gather(basis.forward.apply(basis.prior.apply(pulled))))
            self._question.report()
        _eigenvalues[self._work] = basis.data.team.once(np.linalg.eigvalsh, np.hstack(parts))

    def _is_gram_cheaper(self, expected_solves: float) -> bool:
        work, size = self._work, self._work.data.size
        fits = 24 * size**2 * work.data.team.size <= work.spare_bytes and work not in _eigenvalues
        return self._method == "auto" and fits and 2 * size <= expected_solves and self._question.affords(2 * size)

    def _read_samples(self, term: int) -> _Reading:
        held, blocks = self._held(term), self._blocks[-1:] if self._method == "lowrank" else self._blocks
        least = 0.0 if self._plain else float(held[-1])
        most = inf if term == _GAIN else float(min(self._basis.forward.shape))
        value, low, high, sampling = least, least, least, 0.0
        if not blocks and not self._is_exact:
            return _Reading(least, (least, most))
        if not self._is_exact:
            weights, tail = _weigh(blocks, term), _REPEATED_TAIL if self._method == "lowrank" else TAIL
            lower, upper = (
                weighted_sum([block.ends[term][end].shifted(held[block.rank]) for block in blocks], weights)
                for end in (0, 1)
            )
            low, high = lower.interval(tail)[0], upper.interval(tail)[1]
            sampling = (lower.value - low + high - upper.value) / 2
            low, high = least if self._method == "lowrank" else max(least, low), min(most, high)
            # Probes that the basis has since outdone were unlucky, and only their spread is still worth believing.
            high = high if high >= least else least + sampling
            value = (low + high) / 2 if self._method == "lowrank" else (lower.value + upper.value) / 2
            value, low = min(max(value, least), high), min(low, high)
        error = self._work.operator_error + 4 * self._basis.prior.accuracy
        rounding = error * value + (8 * EPSILON * self._basis.rank if value >= FAINT / 2 else FAINT * value)
        return _Reading(float(value), (max(0.0, float(low - rounding)), float(high + rounding)), sampling, rounding)

    def _spend(self, reading: _Reading) -> None:
        question, work, run = self._question, self._work, self._run
        allowed = self._tolerance.allowed(reading.value)
        if self._method == "auto" and not (run and run.measured) and question.complete_if_cheaper(3 * work.width):
            return
        if self._plain and question.complete_if_cheaper(question.cost.solves):
            run = self._run = None
        if not question.affords(work.width) and not self._basis.complete:
            self._stopped = "the budget of solves ran out"
        elif run is not None and self._is_worth_continuing(run, reading, allowed):
            self._advance(run)
        elif self._method == "lowrank" and self._blocks and not self._basis.has_room(work.width):
            self._stopped = "the basis reached the memory limit"
        else:
            self._draw(reading, allowed)

    def _is_worth_continuing(self, run: Quadrature, reading: _Reading, allowed: float) -> bool:
        if run.exhausted:
            return False
        if self._method == "lowrank":
            return run.stores and (run.measured or _forecast(run)[0] > allowed)
        within_reach = reading.sampling < 0.9 * allowed
        if not (within_reach or self._plain or run.measured) and run.stores and _forecast(run)[1] < 0.8 * allowed:
            return False
        return self._blocks[-1].looseness(_GAIN) > (0.1 if within_reach else 0.25) * allowed

    def _advance(self, run: Quadrature) -> None:
        """Step on, further once the rules have become dearer than the steps."""
        run.grows = self._method != "auto" or self._question.keeps_growing(self._question.cost.solves)
        for _ in range(1 + 2 * (len(run.gains) // 12)):
            if not run.exhausted and self._question.affords(run.width):
                run.advance()
                self._question.report()
        self._blocks[-1] = run.samples()

    def _draw(self, reading: _Reading, allowed: float) -> None:
        work, basis, blocks, budget = self._work, self._basis, self._blocks, self._question.budget
        probes, self._run = sum(block.grams.shape[-1] for block in blocks), None
        if len(blocks) > 3 and (self._plain or not basis.has_room(work.width)):
            needed = probes * (reading.sampling / allowed) ** 2 if allowed else inf
            if self._is_gram_cheaper(self._question.cost.solves * max(1, needed / probes - 1)):
                self._form_gram()
                return
            if probes >= budget:
                self._stopped = "the budget ran out, with each probe counted as a solve"
                return
            if needed > _MOST_PROBES and budget == inf:
                advice = 'use method="auto"' if self._plain else "raise memory_limit"
                raise ConvergenceError(
                    f"This tolerance would take about {needed:.1e} probes. Loosen it, set max_solves, or {advice}.",
                    self._history[-1],
                )
        if basis.complete:  # plain probes are then free, so judge them in batches
            values, vectors = self._modes = self._modes or ritz_pairs(basis)
            for _ in range(1 + len(blocks) // 8):
                grams = forms(values, vectors.T @ basis.directions.gram(self._probes(work.wide_block)))
                blocks.append(Samples(0, np.stack([grams, grams], axis=1)))
            return
        if self._plain:
            basis = Basis(basis.forward, basis.prior, basis.mass, basis.capacity - basis.rank)
        run = Quadrature(basis, self._probes(work.width))
        run.grows = self._method != "auto" or self._question.keeps_growing(self._question.cost.solves)
        if not run.exhausted:
            run.advance()
        self._run = run
        blocks.append(run.samples())

    def _probes(self, count: int) -> np.ndarray:
        return self._work.data.random("signs", self._question.fresh(count), seed=self._seed, stream="information")

    def result(self) -> Information:
        rank, probes = self._basis.rank, sum(block.grams.shape[-1] for block in self._blocks)
        if self._is_exact:
            method, reason = "exact", f"a basis of {rank} columns holds all that the data say"
        elif self._method == "auto" and self._work in _eigenvalues:
            method, reason = (
                "exact",
                "the memory limit froze the basis, and the data's Gram matrix was cheaper than probes",
            )
        elif self._plain or (self._blocks and not self._blocks[-1].rank):
            method, reason = "hutchinson", f"{probes} probes, without deflation"
        else:
            method, reason = "deflated", f"a basis of {rank} columns, and probes for what it misses"
        method, reason = (
            method if self._method == "auto" else self._method,
            "; ".join(filter(None, [reason, self._stopped])),
        )
        gain, parameters = (
            (reading.value, reading.interval, self._tolerance.met(reading.value, reading.interval))
            for reading in map(self._read, (_GAIN, _PARAMETERS))
        )
        shared = method, self._question.cost, reason
        return Information(*gain, *shared, tuple(self._history), effective_parameters=Estimate(*parameters, *shared))


def _weigh(blocks: list[Samples], term: int) -> np.ndarray:
    """Weights near the narrowest interval. Finished blocks of one rank get the same, as their spreads follow their
    means and would bias the result."""
    looseness = np.array([block.looseness(term) for block in blocks])
    spreads = np.array([max(end.deviation for end in block.ends[term]) for block in blocks])
    alike = defaultdict(list)
    for index, block in enumerate(blocks):
        unfinished = index == len(blocks) - 1 and looseness[index] > 2 * looseness[:-1].max(initial=0.0)
        alike[block.rank, unfinished].append(index)
    errors = np.zeros(len(blocks))
    for members in alike.values():
        errors[members] = np.mean(spreads[members] ** 2) + len(members) * np.mean(looseness[members]) ** 2
    weights = errors.min() / errors if errors.min() > 0 else (errors == 0) * 1.0
    return weights / weights.sum()


def _forecast(run: Quadrature) -> tuple[float, float]:
    """The information still missing, and the half-width that fresh probes would give, if the gains keep falling."""
    if len(run.gains) < 3:  # the probes themselves say nothing of the decay
        return inf, inf
    older, newest = run.gains[-2:]
    ratio = min(0.9, max(0.1, newest / older)) if older > 0 else 0.9
    return newest * ratio / (1 - ratio), 2.5 * newest * ratio * (2 / (1 - ratio**2)) ** 0.5 / run.width
