"""Downloads take turns at their host, and give up together on one that goes on refusing."""

from __future__ import annotations

import asyncio
import os
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

from mm_assets.sources.pace import Pace, Turn

_FORGET_SECONDS = 600
_MOST_REMEMBERED = 4096
_LOOK_SECONDS = 0.1  # A connection that another thread gives back wakes no one here.


@dataclass(slots=True)
class _Record:
    pace: Pace = field(default_factory=Pace)
    used: float = 0.0
    longest_outage: float = 0.0
    # The rest is since the host last answered.
    outage: float = 0.0
    urls_lost: int = 0
    problem: str = ""  # once it has been given up


# A cache of this process, since every shard has a new Locator. Only hosts that have refused are in it.
_records: dict[str, _Record] = {}
os.register_at_fork(after_in_child=_records.clear)


def host_name(url: str) -> str:
    return url.partition("://")[2].partition("/")[0].rpartition("@")[2].lower()


class HostQueue:
    """The downloads of one event loop that go to one host."""

    def __init__(self, name: str) -> None:
        known = _records.get(name)
        self._name = name
        self._record = known if known and time.monotonic() - known.used < _FORGET_SECONDS else _Record()
        self.pace = self._record.pace
        self.urls = self.answers = self.losses = 0
        """How many URLs are under way, how many requests were not refused, and how often the host was given up."""
        self.problem = ""
        """Why it was last given up."""
        self._front, self._first_attempts, self._changed = asyncio.Lock(), asyncio.Lock(), asyncio.Event()
        self._waiting = 0
        self._refused_at: float | None = None

    def turn_at_once(self) -> Turn | None:
        now = time.monotonic()
        return None if self._waiting or self.pace.wait(now) else self.pace.start(now)

    async def turn(self, losses: int, is_retry: bool) -> Turn | None:
        """Waits for a turn. None if the host is given up, as it was `losses` times before this URL came."""
        self._waiting += 1
        try:
            # One first attempt at a time lines up with the retries, which so do not wait behind a whole shard.
            async with nullcontext() if is_retry else self._first_attempts, self._front:
                while self.losses == losses:
                    now = time.monotonic()
                    if not (wait := self.pace.wait(now)):
                        return self.pace.start(now)
                    if self._record.problem and now < self.pace.paused_until:
                        self.problem = self._record.problem
                        break
                    self._changed.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(min(wait, _LOOK_SECONDS)):
                            await self._changed.wait()
                return None
        finally:
            self._waiting -= 1

    def answered(self, turn: Turn) -> None:
        record = self._record
        record.used = time.monotonic()
        self.pace.answered(turn, record.used)
        self.answers += 1
        if not record.urls_lost:
            record.longest_outage = max(record.longest_outage, record.outage)
        record.outage, record.urls_lost, record.problem, self._refused_at = 0.0, 0, "", None
        self._changed.set()

    def refused(self, turn: Turn, retry_after: float, earlier: Turn | None) -> None:
        """`earlier` is the same URL's refusal before this one."""
        record, now = self._record, time.monotonic()
        self.pace.refused(turn, now, retry_after, earlier)
        record.outage += now - (self._refused_at or now)
        self._refused_at = record.used = now
        _records.pop(self._name, None)
        _records[self._name] = record
        if len(_records) > _MOST_REMEMBERED:
            _records.pop(next(iter(_records)), None)
        self._changed.set()

    def give_up_if_due(self, problem: str, retry_after: float, least: float, most: float) -> bool:
        """Ends every waiting URL once the host has only refused for between `least` and `most` seconds.

        The patience is a second for each URL at stake, so that one broken URL does not hold up its shard for long.
        """
        record = self._record
        patience = min(most, max(least, self.urls + record.urls_lost, 2 * record.longest_outage))
        if self.pace.active or record.outage < patience:
            return False
        self.losses += 1
        self.problem = problem
        record.urls_lost += self.urls
        if record.outage >= most:
            record.problem = problem
        # The next shard asks once to see whether the host is back, unless the host has named a time.
        self.pace.paused_until = record.used + retry_after
        return True
