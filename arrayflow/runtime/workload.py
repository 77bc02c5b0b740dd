"""An operation together with the region that one plan wants of it."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property

from arrayflow.array.io_context import IOContext
from arrayflow.formats.layout import PRIVATE
from arrayflow.geometry import Box
from arrayflow.identity.encoding import digest
from arrayflow.runtime.context import context_of, hidden
from arrayflow.runtime.operation import Operation
from arrayflow.runtime.regrouping import by_shard
from arrayflow.runtime.scratch import Carried
from arrayflow.runtime.stage import Stage
from arrayflow.runtime.staging import Staging, stagings
from arrayflow.stores import Store, Version

SCRATCH = "scratch"
FILES = "files"
RECEIPTS = f"{PRIVATE}/receipts"

_MOST_TASKS_PER_CORE = 16


@dataclass(eq=False)
class Workload:
    operation: Operation
    region: Box
    step: int | None = None
    """In a plan with intermediate arrays or a `store`: equal for the workloads that make one step together."""
    turn: int = 0
    """Equal for the workloads of such a step that are joined."""
    kept: dict[str, tuple[int, ...]] | None = None
    """Set if it leaves out tasks that have no work. It has the numbers of the others, by the name of their stage."""

    @cached_property
    def stages(self) -> list[Stage]:
        stages, kept = self.operation.stages(self.region), self.kept or {}
        stages = [stage.only(kept[stage.name]) if stage.name in kept else stage for stage in stages]
        return list(map(by_shard, stages)) if self.operation.scatters else stages

    @cached_property
    def stagings(self) -> list[Staging]:
        """The sources that it takes through scratch."""
        return [] if self.kept is not None else stagings(self.operation, self.stages)

    @property
    def task_count(self) -> int:
        return sum(stage.count for stage in (*(each.stage for each in self.stagings), *self.stages))

    @property
    def home(self) -> Store:
        return self.operation.outputs[0].store

    @cached_property
    def receipts(self) -> Store:
        """Not synced: a receipt is written after the data that it vouches for, and a lost one costs a rerun."""
        output = self.operation.outputs[0]
        # Two views of one array can have tasks with the same box.
        return self.home.child(
            RECEIPTS + ("" if output.is_whole else f"/{digest(output.placement)[:16]}"), durable=False
        )

    @cached_property
    def scratch_area(self) -> Store:
        """Holds the scratch of whichever operation writes this part of this target."""
        return self.area_in(self.operation.scratch)

    def area_in(self, scratch: Store | None) -> Store:
        """Its `scratch_area` with that `scratch=`."""
        operation = self.operation
        output = operation.outputs[0]
        part = None if operation.region == output.box else operation.region
        by_url = digest(self.home.url, output.placement, part)[:16]
        if scratch:
            return scratch.child(by_url)
        # Inside the target, the name lacks the URL so that it survives a move. The first release had it there too.
        root = self.home.child(f"{PRIVATE}/scratch")
        return root.child(
            by_url if operation.scratch_use and root.names(by_url) else digest(output.placement, part)[:16]
        )

    @cached_property
    def scratch(self) -> Store:
        """Named by the portable fingerprint, unless the first release left scratch here under the full one."""
        operation, area = self.operation, self.scratch_area
        released, portable = (
            digest(each, operation.tiling)[:16] for each in (operation.fingerprint, operation.portable)
        )
        return area.child(released if operation.scratch_use and area.names(released) else portable)

    @cached_property
    def positions(self) -> dict[str, str]:
        """What receipts call each volume's table of checksums, by the volume's identity."""
        return self.operation.positions | {SCRATCH: SCRATCH, FILES: FILES}

    @cached_property
    def names(self) -> dict[str, str]:
        """What receipts call each volume's table of versions, by its identity. No URL reaches a receipt."""
        # What lies under a view keeps its name when the view gains inputs.
        placed = {identity for identity, volume in self.operation.volumes.items() if volume.is_known_by_position}
        return {
            identity: f"base-{digest(identity)[:16]}" if "-base" in position and identity not in placed else position
            for identity, position in self.positions.items()
        }

    @cached_property
    def identities(self) -> dict[str, str]:
        """Each volume's identity, by its name and by its position."""
        return {name: identity for table in (self.names, self.positions) for identity, name in table.items()}

    def versions(self, identity: str, keys: Iterable[str]) -> dict[str, Version]:
        """The present ones."""
        if identity == FILES:
            return self.file_versions()
        holder = self.scratch if identity == SCRATCH else self.operation.versioned.get(identity)
        return holder.versions(keys) if holder else {}

    def note_carried(
        self, versions: Carried, checksums: Carried, ctx: IOContext, keys: Container[str] | None = None
    ) -> None:
        """Count the reads that some scratch was made from, or those of `keys` among them, as the reads of `ctx`."""
        for known_as, table in versions.items():
            if known_as in self.identities:
                own = {key: version for key, version in table.items() if keys is None or key in keys}
                ctx.saw(self.identities[known_as], own, checksums.get(known_as))

    @cached_property
    def context(self) -> dict[str, str]:
        """What else the results depend on, by name: see `runtime.context`."""
        return context_of(self.operation)

    @cached_property
    def is_opaque(self) -> bool:
        """Whether one of its functions holds an object that we cannot see into."""
        return bool(hidden(self.operation))

    @property
    def is_misread(self) -> bool:
        """Whether the first release may have taken missing values of its sources for numbers."""
        return bool(self.operation.interpreted) and not self.operation.is_unaffected

    @cached_property
    def untracked(self) -> set[str]:
        """The targets that its function captures. If it reads those, that is no reason to run it again."""
        operation, function = self.operation, self.operation.function
        captured = {base.volume.identity for view in (function.captured if function else ()) for base in view.bases}
        targets = {each.volume.identity for each in operation.targets}
        return (captured & targets) - {each.volume.identity for each in operation.bases}

    @property
    def is_movable(self) -> bool:
        """Whether its tasks do just the same in other processes on this machine."""
        operation = self.operation
        stores = [self.home, operation.scratch, *operation.files]
        return (
            all(store.is_shared for store in stores if store)
            and all(function.is_movable for function in operation.functions)
            and all(volume.is_movable for volume in operation.volumes.values())
            and not (operation.resources or operation.needs_this_process)
        )

    def tasks_per_core(self, stage: Stage | None = None) -> int:
        """How many tasks are worth running for each core, within one budget. With no stage, they only check."""
        operation = self.operation
        stores = [self.home, operation.scratch, *(view.volume.store for view in operation.bases)]
        if not any(store and store.read_concurrency > 1 for store in stores):
            return 1
        if stage is None:
            return _MOST_TASKS_PER_CORE
        if operation.functions or stage.cost.memory is None:
            return 1  # Nobody knows what a user's function takes.
        # A task's requests in flight can take four times its own memory.
        return max(min(operation.budget // (5 * stage.cost.memory or 1), _MOST_TASKS_PER_CORE), 1)

    def file_versions(self) -> dict[str, Version]:
        return {digest(file.url)[:16]: digest(sorted(file.walk())) for file in self.operation.files}

    def __reduce__(self) -> tuple[object, ...]:
        return Workload, (self.operation, self.region, self.step, self.turn, self.kept)
