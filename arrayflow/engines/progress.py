"""Progress: bars on a terminal or in a notebook, and plain lines in a log.

Engines say how many tasks are done. The run's record says which tasks are slow.
"""

from __future__ import annotations

import datetime
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from arrayflow import markup
from arrayflow.runtime import heartbeats
from arrayflow.runtime.schedule import Phase, Schedule

LOG_SECONDS = 30.0
_REDRAW_SECONDS = 0.2


@dataclass(slots=True)
class Row:
    name: str
    count: int
    started: float
    done: int = 0
    seconds: float = 0.0
    position: str = ""  # Only the row of the whole job has it. Its stages differ too much in pace to guess a time.

    @property
    def pace(self) -> str:
        if self.position:
            return f"{self.position}, {datetime.timedelta(seconds=round(self.seconds))} so far"
        rate = self.done / self.seconds if self.seconds else 0
        if self.done >= self.count:
            return f"{rate:,.1f} tasks/s, took {self.seconds:,.1f} s"
        left = datetime.timedelta(seconds=round(min((self.count - self.done) / rate, 1e9))) if rate else "unknown time"
        return f"{rate:,.1f} tasks/s, {left} left"


Screen = Callable[[list[Row], list[str], bool], None]
"""Gets the rows, a line for each slow task, and whether the run is over."""


class Progress:
    """Any thread may report to it. One of its own draws, so a slow screen never holds up a task."""

    def __init__(self, phases: Sequence[Phase]) -> None:
        self._phases, self._lock, self._last = phases, threading.Lock(), time.monotonic()
        self._started = self._last
        self._rows: dict[int, Row] = {}
        self.is_shown = False
        self.poll: Callable[[], None] = lambda: None
        """Called before each drawing, for an engine that has to be asked."""

    def advance(self, number: int, count: int = 1) -> None:
        """So many more tasks of that phase are done. Phases run in turn, so those before it are over."""
        with self._lock:
            phase, now = self._phases[number], time.monotonic()
            row = self._rows.setdefault(number, Row(phase.name, phase.count, self._last))
            if row.done < row.count:  # A task that ran twice is reported twice.
                row.done, row.seconds = min(row.done + count, row.count), now - row.started
            self._last = now

    def restart(self) -> None:
        """The engine goes through the phases again."""
        with self._lock:
            self._rows.clear()

    def reach(self, done: Mapping[int, int]) -> None:
        for number, count in sorted(done.items()):
            if (more := count - (self._rows[number].done if number in self._rows else 0)) > 0:
                self.advance(number, more)

    def rows(self, is_over: bool) -> list[Row]:
        """One for each stage that has begun, and one for the whole job if it has several stages."""
        with self._lock:
            rows = {number: replace(row) for number, row in sorted(self._rows.items())}
        shown = [
            row
            for number, row in rows.items()
            if self._phases[number].has_tasks or (row.done < row.count and not is_over)  # Bookkeeping, while it lasts.
        ]
        stages = {number: phase.count for number, phase in enumerate(self._phases) if phase.has_tasks}
        if not rows or len(stages) < 2:
            return shown
        latest = max(rows)
        # A stage with no row has been skipped as a whole.
        begun = [rows[number].done if number in rows else count for number, count in stages.items() if number <= latest]
        position, seconds = f"stage {max(len(begun), 1)} of {len(stages)}", time.monotonic() - self._started
        return [*shown, Row("whole job", sum(stages.values()), self._started, sum(begun), round(seconds), position)]


@contextmanager
def showing(schedule: Schedule[Any], show: bool | None) -> Iterator[Progress]:
    progress = Progress(schedule.phases)
    if show is False or sys.stderr is None:
        yield progress
        return
    progress.is_shown, over = True, threading.Event()
    with _screen(show) as screen:

        def draw() -> None:
            started = time.monotonic()
            due, slow = started + heartbeats.SLOW_SECONDS, list[str]()
            while not over.wait(_REDRAW_SECONDS):
                progress.poll()
                if time.monotonic() >= due:
                    slow = record.slow if (record := schedule.recorded()) else []
                    due = time.monotonic() + heartbeats.pause(time.monotonic() - started)
                if not over.is_set():
                    screen(progress.rows(False), slow, False)

        painter = threading.Thread(target=draw, name="arrayflow-progress", daemon=True)
        painter.start()
        try:
            yield progress
        finally:
            over.set()
            painter.join(1)
            screen(progress.rows(True), [], True)


@contextmanager
def _screen(show: bool | None) -> Iterator[Screen]:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        yield _notebook()
    elif sys.stderr.isatty():
        with _terminal() as screen:
            yield screen
    else:
        yield _log(at_once=bool(show))


def _log(at_once: bool) -> Screen:
    """Lines now and then, and when a stage ends or a task proves slow. Unless asked, a short run prints nothing."""
    due, told, is_talking = time.monotonic() + LOG_SECONDS, dict[tuple[str, float], int](), at_once
    named: set[str] = set()

    def say(line: str) -> None:
        print(f"arrayflow: {markup.printable(line)}", file=sys.stderr, flush=True)

    def screen(rows: list[Row], slow: list[str], is_over: bool) -> None:
        nonlocal due, is_talking
        if is_due := time.monotonic() >= due:
            due, is_talking = time.monotonic() + LOG_SECONDS, True
        for row in rows if is_talking else ():
            before, is_done = told.get((row.name, row.started)), row.done == row.count
            if (before != row.done and (before is None or is_done or is_over)) or (is_due and not is_done):
                told[row.name, row.started] = row.done
                say(f"{row.name} {row.done:,}/{row.count:,}, {row.pace}")
        for line in slow if is_talking else ():
            if (task := line.rpartition(" has run")[0]) not in named or is_due:
                named.add(task)
                say(f"slow: {line}")

    return screen


@contextmanager
def _terminal() -> Iterator[Screen]:
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    with Live(console=Console(stderr=True), auto_refresh=False, redirect_stdout=False) as live:

        def screen(rows: list[Row], slow: list[str], is_over: bool) -> None:
            table = Table.grid(padding=(0, 1))
            for row in rows:
                bar = ProgressBar(row.count, row.done, width=24)
                table.add_row(Text(markup.printable(row.name)), bar, f"{row.done:,}/{row.count:,}", row.pace)
            live.update(Group(table, *(Text(markup.printable(f"slow: {line}")) for line in slow)), refresh=True)

        yield screen


def _notebook() -> Screen:
    """Plain HTML, which needs no widgets and stays in the saved notebook."""
    handle: Any = sys.modules["IPython"].display.display({"text/plain": ""}, raw=True, display_id=True)
    last: list[object] = []

    def screen(rows: list[Row], slow: list[str], is_over: bool) -> None:
        if [rows, slow] != last:
            last[:] = rows, slow
            bars = "".join(
                f'<div><progress value="{row.done}" max="{row.count}"></progress> '
                f"{markup.text(row.name)} {row.done:,}/{row.count:,}, {row.pace}</div>"
                for row in rows
            ) + "".join(f"<div>slow: {markup.text(line)}</div>" for line in slow)
            plain = "\n".join(f"{row.name} {row.done:,}/{row.count:,}" for row in rows)
            handle.update({"text/html": markup.card("", bars), "text/plain": plain}, raw=True)

    return screen
