"""Progress bars, on standard error."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

StartBar = Callable[[str, int, bool], Callable[[], None]]
"""Takes a name, a count and whether the bar stays when it is full. Gives the function that advances it."""


@contextmanager
def progress_bars(show: bool | None) -> Iterator[StartBar]:
    if not (sys.stderr is not None and sys.stderr.isatty() if show is None else show):
        yield lambda name, count, stays: lambda: None
        return

    from rich import progress
    from rich.console import Console
    from rich.text import Text

    class Rate(progress.ProgressColumn):
        def render(self, task: progress.Task) -> Text:
            seconds = task.finished_time or task.elapsed
            return Text(f"{task.completed / seconds if seconds else 0:,.1f} tasks/s", style="progress.data.speed")

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=24),
        progress.MofNCompleteColumn(),
        Rate(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=Console(stderr=True),
        redirect_stdout=False,
    )
    passing: list[progress.TaskID] = []

    def start(name: str, count: int, stays: bool) -> Callable[[], None]:
        while passing:
            bars.remove_task(passing.pop())
        if not stays and count == 1:
            return lambda: None
        bar = bars.add_task(name, total=count)
        if not stays:
            passing.append(bar)
        return lambda: bars.advance(bar)

    with bars:
        yield start
