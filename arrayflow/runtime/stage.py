"""A stage, its tasks, and what a task may do to the stores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from arrayflow.array.io_context import IOContext
from arrayflow.array.view import Part, View
from arrayflow.geometry import Box, Grid, Index
from arrayflow.runtime.occupancy import Occupancy
from arrayflow.runtime.table import TableTarget

Arrays = Mapping[str, NDArray[Any]]


class TaskIO(Protocol):
    """A task's way to the stores. Views are read with `ctx`, which is how reads reach the receipt."""

    ctx: IOContext
    figures: dict[str, int]  # summed over tasks into the report's result

    def write(self, view: View, box: Box, data: NDArray[Any]) -> None: ...

    def update(self, view: View, box: Box, change: Callable[[Box, NDArray[Any]], NDArray[Any]]) -> None:
        """Change each stored object's part of `box` exactly once."""

    def publish(self, table: TableTarget, files: Iterable[tuple[str, bytes]], blank: bytes) -> None:
        """Write these files by their keys, and remove the others that are the task's.

        A store that cannot delete safely gets `blank` in place of a file that should go.
        """

    def save(self, name: str, arrays: Arrays, carrying: list[Part] | None = None, *, is_ranged: bool = False) -> None:
        """Store scratch. Whoever loads it depends on the parts that it is `carrying`, or else on the scratch.

        A name that is not among the task's `saves` is written unconditionally, so its reader has to check it.
        If it `is_ranged`, each array gets a checksum of its own, for readers that fetch only some.
        """

    def load(self, name: str) -> Arrays: ...

    def peek(self, name: str, only: Sequence[str] | None = None) -> Arrays:
        """Scratch that the receipt will not depend on, or nothing if that is missing or damaged.

        With `only`, just those arrays are fetched.
        """


class Shard(NamedTuple):
    name: str  # for its receipt
    is_whole: bool


@dataclass(frozen=True, slots=True)
class Task:
    box: Box
    """Names the task, in receipts and errors."""

    run: Callable[[TaskIO], None]
    writes: tuple[Part, ...] = ()
    saves: tuple[str, ...] = ()

    detail: object = None
    """Any geometry beyond `box` that the result depends on, such as where the array's edge cuts a halo."""

    whole: Callable[[], Task] | None = None
    """For a task that a region cuts: the uncut task, whose receipt is good for this one too."""
    shard: Shard | None = None
    """Set if its box does not tell it from the others, as when a shard holds chunks from all over the volume."""
    others: tuple[Task, ...] = ()
    """The tasks of other operations that run together with this one."""
    tabulates: Box | None = None
    """Set if it writes to the operation's table: the part of the table's domain that its rows come from."""
    files: tuple[str, ...] = ()
    """The keys that it may write there, if that is not all of them."""

    @property
    def written_boxes(self) -> list[Box]:
        return [box for _, box in self.writes] if self.tabulates is None else [self.tabulates]


@dataclass(frozen=True, slots=True)
class Cost:
    """Estimates for `explain`. Sizes are before compression."""

    block: Index
    memory: int | None  # the peak of one task, or None if it depends on the data
    read: int = 0
    written: int = 0
    requests: int = 0
    scratch: int = 0


class Idleness(NamedTuple):
    """Lets a run leave out the tasks of a stage that have nothing to read and nothing to write."""

    cells: Box  # a position for each task, in C order
    is_idle: Callable[[Box, Occupancy], bool]  # whether that is sure of all the tasks at some positions


class Reading(NamedTuple):
    """How a stage reads a source. If that would read it many times over, the run takes it through scratch."""

    view: View
    grid: Grid  # the boxes that are read at a time, in the view's coordinates
    halo: Index
    under: Callable[[Task], Box]  # all that a task reads of it


@dataclass(frozen=True, slots=True)
class Stage:
    """Tasks that may run in any order, once the stage before has finished."""

    name: str
    count: int
    task: Callable[[int], Task]
    cost: Cost

    reach: Callable[[Box], Box] = lambda stale: stale
    """With temporary scratch: where this stage has to run so that the later ones can, where they are stale."""
    blocks: Grid | None = None
    """If each task writes one box of one array: those, in the order of the tasks."""
    place: Box | None = None
    """For the stage of a joined operation: which of the blocks that they all share it has tasks for."""
    is_light: bool = False
    """Whether it calls no function of the user's, and so needs none of the operation's resources."""
    holds_gil: bool = False
    """Whether its tasks hold Python's global lock nearly all the time, so that threads cannot share the work."""
    idleness: Idleness | None = None
    readings: Callable[[], Iterable[Reading]] = tuple

    def only(self, numbers: Sequence[int]) -> Stage:
        """The stage with just those of its tasks."""
        return replace(self, count=len(numbers), task=lambda index: self.task(numbers[index]), blocks=None)
