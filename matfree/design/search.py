"""The search for the sensors with the least loss. Its effort follows from sizes, so it repeats exactly."""

from math import comb

import numpy as np

from matfree.design.belief import Belief

# Effort is counted in matrix entries visited, with a price for the interpreter's share of each step.
_STEP_OVERHEAD = 1e5
_EXHAUSTIVE_EFFORT = 5e8
_RESTART_EFFORT = 5e8
_EXCHANGE_EFFORT = 3e9
_MOST_RESTARTS = 30
_TIE = 1e-9  # so that rounding, which differs between layouts, does not choose between equal sensors


def best_design(start: Belief, taken: list[int], count: int, rtol: float, seed: int) -> tuple[list[int], str]:
    """`count` more sensors than those `taken`, which `start` has read, and the method that found them."""
    free = sorted(set(range(len(start.owners.sizes))) - set(taken))
    if count in (0, len(free)):
        return free[:count], "exhaustive"
    start, step = start.ready(), _step_effort(start)
    if comb(len(free), count - 1) * step <= _EXHAUSTIVE_EFFORT:
        return _exhaustive(start, free, count)[0], "exhaustive"
    best = exchange(start, taken, greedy(start, taken, count), rtol)
    random = np.random.default_rng(seed)
    for restart in range(min(_MOST_RESTARTS, int(_RESTART_EFFORT // (10 * count * step)))):
        # Single swaps cannot leave a local optimum, so drop part of the design, or all of it, for random sensors.
        kept = random.permutation(best[0])[: count // 2 * (restart % 2)].tolist()
        fresh = random.permutation(np.setdiff1d(free, kept))[: count - len(kept)].tolist()
        other = exchange(start, taken, kept + fresh, rtol)
        best = other if _is_better(other[1], best[1]) else best
    return best[0], "exchange"


def fewest_sensors(start: Belief, taken: list[int], target: float, rtol: float, seed: int) -> tuple[list[int], str]:
    """As few sensors as the search can find whose loss is at most `target`."""
    chosen = greedy(start.ready(), taken, len(start.owners.sizes) - len(taken), target)
    best, failed, stride = None, 0, 1
    while len(chosen) - failed > 1:  # longer and longer strides down from the greedy count, then bisection
        count = max(len(chosen) - stride, (failed + len(chosen)) // 2)
        trial = best_design(start, taken, count, rtol, seed)
        if start.among(trial[0]).read(list(range(count))).loss <= target:
            best, chosen, stride = trial, trial[0], 2 * stride
        else:
            failed = count
    return best or best_design(start, taken, len(chosen), rtol, seed)


def in_greedy_order(start: Belief, chosen: list[int]) -> list[int]:
    """The same sensors, each the one of the rest that helps most."""
    chosen = sorted(chosen)
    return [chosen[index] for index in greedy(start.among(chosen).ready(), [], len(chosen))]


def greedy(belief: Belief, taken: list[int], count: int, target: float = -np.inf) -> list[int]:
    """Add the best sensor `count` times, or until the loss is at most `target`."""
    chosen: list[int] = []
    while len(chosen) < count and belief.loss > target:
        chosen.append(_first_best(belief.losses(taken + chosen)))
        belief = belief.read(chosen[-1:])
    return chosen


def exchange(start: Belief, taken: list[int], chosen: list[int], rtol: float) -> tuple[list[int], float]:
    """Replace each sensor in turn by the best one given the others, until a pass gains little. Gives the loss too."""
    chosen, loss = list(chosen), start.read(chosen).loss

    def improve(others: Belief, first: int, last: int) -> float:
        """`others` has read all but ``chosen[first:last]``. Halving reaches each one without ever undoing a reading."""
        if last - first == 1:
            losses = others.losses(taken + chosen[:first] + chosen[last:])
            if _is_better(losses.min(), losses[chosen[first]]):
                chosen[first] = _first_best(losses)
            return float(losses[chosen[first]])
        middle = (first + last) // 2
        improve(others.read(chosen[middle:last]), first, middle)
        return improve(others.read(chosen[first:middle]), middle, last)

    for _ in range(max(2, int(_EXCHANGE_EFFORT // (3 * len(chosen) * _step_effort(start))))):
        before, loss = loss, improve(start, 0, len(chosen))
        if before - loss <= 0.01 * rtol * abs(loss):
            break
    return chosen, loss


def _exhaustive(belief: Belief, free: list[int], count: int) -> tuple[list[int], float]:
    if count == 1:
        losses = belief.losses(np.setdiff1d(np.arange(len(belief.owners.sizes)), free).tolist())
        return [_first_best(losses)], float(losses.min())
    if count == len(free):
        return free, belief.read(free).loss
    best: tuple[list[int], float] = [], np.inf
    for index, sensor in enumerate(free[: len(free) - count + 1]):
        rest, loss = _exhaustive(belief.read([sensor]), free[index + 1 :], count - 1)
        if not best[0] or _is_better(loss, best[1]):
            best = [sensor, *rest], loss
    return best


def _step_effort(belief: Belief) -> float:
    """That of reading one sensor, or of scoring all. Matrix products do about eight rows for the price of one."""
    rows, modes = belief.seen.shape
    entries = rows * modes + (0 if belief.goal is None else (rows + modes) * len(belief.goal))
    entries += 0 if belief.noise is None else belief.noise.size
    return _STEP_OVERHEAD * (1 + len(belief.owners.runs)) / 2 + entries * (1 + float(belief.owners.sizes.mean()) / 8)


def _first_best(losses: np.ndarray) -> int:
    return int(np.argmax(losses <= losses.min() + _TIE * abs(losses.min())))


def _is_better(loss: float, other: float) -> bool:
    return loss < other - _TIE * abs(other)
