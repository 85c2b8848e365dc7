"""Where a run spends its time and what it sends. For reports only: no decision may depend on a clock."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Profile:
    """This rank's seconds by phase, and its calls and bytes by kind of message. Phases exclude those inside them."""

    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    messages: Counter[str] = field(default_factory=Counter)
    bytes: Counter[str] = field(default_factory=Counter)
    calls: Counter[str] = field(default_factory=Counter)  # how often each phase began
    alone: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # of `seconds`, while others waited
    _phase: str = "dense"
    _since: float = field(default_factory=time.perf_counter)

    def _enter(self, name: str) -> str:
        now, left = time.perf_counter(), self._phase
        self.seconds[left] += now - self._since
        self._phase, self._since = name, now
        return left


_recording: list[Profile] = []


@contextmanager
def record() -> Iterator[Profile]:
    """Profile the enclosed code. Time outside every named phase counts as "dense"."""
    _recording.append(Profile())
    try:
        yield _recording[-1]
    finally:
        _recording.pop()._enter("dense")


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Charge the enclosed time to `name`."""
    outer = [(profile, profile._enter(name)) for profile in _recording]
    for profile, previous in outer:
        profile.calls[name] += previous != name
    try:
        yield
    finally:
        for profile, previous in outer:
            profile._enter(previous)


@contextmanager
def communication(kind: str, size: int) -> Iterator[None]:
    """Charge the enclosed time to communication, as one message of `size` bytes."""
    for profile in _recording:
        profile.messages[kind] += 1
        profile.bytes[kind] += size
    with phase("communication"):
        yield


@contextmanager
def alone() -> Iterator[None]:
    """Note the enclosed time as work that more ranks cannot share. It stays in its phase."""
    start = time.perf_counter()
    try:
        yield
    finally:
        for profile in _recording:
            profile.alone[profile._phase] += time.perf_counter() - start
