"""How fast one host may be asked, learnt from the requests that it refuses.

A host is not paced until it refuses in earnest. After that, a refusal lowers its rate or its number of connections, and
each answer raises both a little. Processes do not talk to one another: each finds the share that the others leave.
"""

from __future__ import annotations

import itertools
import math
import re
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

_EARNEST = 8  # requests refused in a row; fewer are put down to chance or to single URLs
_LATELY = 128  # requests
_REMEMBERED = 1024  # answers
_FIRST_RATE = 16.0  # requests a second
_CUT, _COUNTED_SHARE = 0.85, 0.92
_FIRST_GROWTH, _MOST_GROWTH = 0.05, 0.1  # of the rate, for each answer
_LONGEST_PAUSE = 5.0  # seconds, unless the host names a time
_PROBE_SECONDS = 0.02  # between requests to a host that has refused after a pause too


@dataclass(frozen=True, slots=True)
class Turn:
    """One request, from its start to its end."""

    number: int
    began: float


class Pace:
    """Times are passed in, as seconds on one clock."""

    def __init__(self) -> None:
        self.rate = self.connections = math.inf
        self.active: set[Turn] = set()
        self.paused_until = -math.inf
        self.pauses, self.paused_seconds = 0, 0.0
        """Since the host last answered."""
        self._numbers = itertools.count()
        self._refused: deque[int] = deque(maxlen=_LATELY)
        self._first_refused: deque[int] = deque(maxlen=_EARNEST)
        self._next = self._limited = self._slowed = -math.inf
        self._retry_after = 0.0
        self._was_cut = self._was_counted = False
        self._answers: deque[float] = deque(maxlen=_REMEMBERED)
        self._busiest = 0.0  # requests that the host has lately served at once
        self._calm = 0  # answers since it last refused

    @property
    def is_limited(self) -> bool:
        return self.rate < math.inf

    def wait(self, now: float) -> float:
        """Seconds until the next request may start; infinite while every connection is in use."""
        if len(self.active) + 1 > self.connections:
            return math.inf
        return max(self._next, self.paused_until, now) - now

    def start(self, now: float) -> Turn:
        # Timers fire late, so a request may make up for a little of the delay of the one before.
        self._next = max(self._next, now - 0.002) + max(1 / self.rate, _PROBE_SECONDS * (self.pauses > 1))
        self.active.add(turn := Turn(next(self._numbers), now))
        return turn

    def answered(self, turn: Turn, now: float) -> None:
        at_once = len(self.active)
        self.active.discard(turn)
        self._answers.append(turn.began)
        if not self.is_limited or turn.began <= self._limited:
            return
        self._busiest = max(self._busiest, at_once)
        if turn.began <= self._slowed:
            return
        # Where each refusal costs a wait, what the host allowed before the first one is a better guess than a search.
        if self._retry_after and not self._was_cut and not self._was_counted:
            allowed = sum(self._limited - 1 < began <= self._limited for began in self._answers)
            if allowed > _FIRST_RATE:
                self.rate, self._was_counted = _COUNTED_SHARE * allowed, True
        self.pauses, self.paused_seconds = 0, 0.0
        self._calm += 1
        # A refusal is risked about once a second, and more seldom where it costs a wait. Without one, growth quickens.
        seconds = 1 + (20 if self._was_counted else 6) * self._retry_after
        usual_calm = min(self.rate, 50) * seconds
        growth = max(4 / self.rate, 1 - _CUT) / usual_calm * max(1, self._calm / usual_calm) ** 2
        # A rate far above what the connections can carry would take many refusals to bring down again.
        if self.rate * (now - turn.began) < 2 * (self._busiest + 1):
            self.rate *= 1 + min(
                growth if self._was_cut or self._was_counted else max(growth, _FIRST_GROWTH), _MOST_GROWTH
            )
        self.connections += self._calm / (12 * seconds) ** 2

    def refused(self, turn: Turn, now: float, retry_after: float, earlier: Turn | None = None) -> None:
        """`earlier` is the same URL's refusal before this one."""
        self.active.discard(turn)
        self._refused.append(turn.number)
        if not earlier:
            self._first_refused.append(turn.number)
        # Retries of a few broken URLs make a row too, so the row counts only where many URLs were lately refused.
        in_earnest = sum(number > turn.number - _LATELY for number in self._first_refused) >= _EARNEST and all(
            turn.number - back in self._refused for back in range(_EARNEST)
        )
        # A download that has outlasted both refusals may hold the only connection.
        in_earnest |= earlier is not None and any(other.number < earlier.number for other in list(self.active))
        self.paused_until = max(self.paused_until, now + retry_after)
        # A request that began before the host was last slowed down says nothing about the new pace.
        if not (self.is_limited or retry_after or in_earnest) or turn.began <= self._slowed:
            return
        self._slowed, self._retry_after, self._calm = now, retry_after, 0
        if not self.is_limited:
            self.rate, self._limited = _FIRST_RATE, now
        else:
            if not self.pauses:
                self.rate, self._was_cut = self.rate * _CUT, True
            if len(self.active) >= max(self._busiest, 1):
                self.connections = len(self.active)
            self._busiest = max(self._busiest * 0.95, len(self.active))
        pause = max(retry_after, min(max(0.5 / self.rate, self.paused_seconds / 2), _LONGEST_PAUSE))
        self._next, self.paused_until = now, max(self.paused_until, now + pause)
        self.pauses += 1
        self.paused_seconds += pause


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a refusal asks to be waited, in `Retry-After` or, as on the hub, in `RateLimit`; else 0."""
    spent = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    text = headers.get("Retry-After") or (spent[1] if spent else "")
    try:
        return max(0.0, float(text))
    except ValueError:
        try:
            return max(0.0, parsedate_to_datetime(text).timestamp() - time.time())
        except (ValueError, OverflowError):
            return 0.0
