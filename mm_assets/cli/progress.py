"""A build's progress on standard error: bars on a terminal, a line now and then in a log."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TaskID, TextColumn
from rich.text import Text

from mm_assets.engine.plan import Plan
from mm_assets.engine.progress import Due, Listener
from mm_assets.engine.receipts import Receipt

_LINE_SECONDS = 10
_REDRAW_SECONDS = 0.1


def _figures(task: Task) -> str:
    done, seconds = f"{task.completed:,.0f}/{task.total or 0:,.0f} rows", task.finished_time or task.elapsed
    if not task.completed or not seconds:
        return done
    rate = task.completed / seconds
    left = "done" if task.finished else f"{timedelta(seconds=round((task.remaining or 0) / rate))} left"
    return f"{done}, {rate:,.1f} rows/s, {left}"


class _Figures(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(_figures(task))


class _Bars(Listener):
    def __init__(self, progress: Progress, prefix: str = "") -> None:
        self._progress, self._prefix, self._token = progress, prefix, ""
        self._bars: dict[str, Task] = {}
        self._rows: dict[tuple[str, str], int] = {}
        self._shares: dict[tuple[str, str], float] = {}
        self._drawn = self._logged = time.monotonic()

    def note(self, message: str) -> None:
        self._progress.console.print(self._prefix + message, markup=False, highlight=False, soft_wrap=True)

    def planned(self, plan: Plan, due: Due) -> None:
        """A build that has phases calls it again for each."""
        if self._token != plan.token:
            self.note(f"Planned {plan.rows:,} rows. Shards out of date: {len(due):,} of {len(plan.shards):,}.")
        self._token, self._shares = plan.token, {}
        self._rows = {(stage, shard): plan.by_name[shard].rows for shard, stages in due.items() for stage in stages}
        for bar in (bar for bar in self._bars.values() if not bar.finished):
            self._progress.remove_task(bar.id)
        self._bars = {}
        for stage in plan.settings:
            if total := sum(rows for (its_stage, _), rows in self._rows.items() if its_stage == stage):
                self._progress.add_task(stage, start=False, total=total)
                self._bars[stage] = self._progress.tasks[-1]

    def started(self, stage: str) -> None:
        if stage in self._bars:
            self._progress.start_task(TaskID(self._bars[stage].id))

    def advanced(self, stage: str, shard: str, share: float) -> None:
        if time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self._move(stage, shard, min(share, 0.99))

    def finished(self, receipt: Receipt) -> None:
        self._move(receipt.stage, receipt.shard, 1.0)

    def _move(self, stage: str, shard: str, share: float) -> None:
        if (stage, shard) not in self._rows:
            return
        bar, rows, self._drawn = self._bars[stage], self._rows[stage, shard], time.monotonic()
        before, self._shares[stage, shard] = self._shares.get((stage, shard), 0.0), share
        self._progress.update(bar.id, advance=int(rows * share) - int(rows * before))
        if self._progress.disable and (bar.finished or self._drawn - self._logged > _LINE_SECONDS):
            self.note(f"{stage}: {_figures(bar)}")
            self._logged = self._drawn


@contextmanager
def progress_bars() -> Iterator[Listener]:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), _Figures()
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        yield _Bars(progress)


def progress_lines(prefix: str) -> Listener:
    """For one of several processes on a terminal, whose bars would draw over one another."""
    return _Bars(Progress(console=Console(stderr=True), disable=True), prefix)
