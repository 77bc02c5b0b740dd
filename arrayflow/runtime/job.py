"""An operation together with the region that one plan wants of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from arrayflow.formats.layout import PRIVATE
from arrayflow.geometry import Box
from arrayflow.identity.encoding import digest
from arrayflow.runtime.operation import Operation, Stage
from arrayflow.runtime.regrouping import by_shard
from arrayflow.stores import Store, Version

SCRATCH = "scratch"
FILES = "files"

_MOST_CROWD = 16

Lookup = Callable[[Iterable[str]], dict[str, Version]]


@dataclass(eq=False)
class Job:
    operation: Operation
    region: Box

    @cached_property
    def stages(self) -> list[Stage]:
        stages = self.operation.stages(self.region)
        return list(map(by_shard, stages)) if self.operation.scatters else stages

    @property
    def task_count(self) -> int:
        return sum(stage.count for stage in self.stages)

    @property
    def home(self) -> Store:
        return self.operation.targets[0].store

    @cached_property
    def receipts(self) -> Store:
        """Not synced: a receipt is written after the data that it vouches for, and a lost one costs a rerun."""
        view = self.operation.targets[0].view
        whole = view.map == view.map.identity(view.volume.spec.box).move_to(view.box.start)
        # Two views of one array can have tasks with the same box.
        return self.home.child(
            f"{PRIVATE}/receipts" + ("" if whole else f"/{digest(view.placement)[:16]}"), durable=False
        )

    @cached_property
    def scratch_area(self) -> Store:
        """Holds the scratch of whichever operation writes this part of this target."""
        operation = self.operation
        view = operation.targets[0].view
        part = None if operation.region == view.box else operation.region
        root = operation.scratch or self.home.child(f"{PRIVATE}/scratch")
        return root.child(digest(self.home.url, view.placement, part)[:16])

    @cached_property
    def scratch(self) -> Store:
        return self.scratch_area.child(digest(self.operation.fingerprint, self.operation.tiling)[:16])

    @cached_property
    def names(self) -> dict[str, str]:
        """What receipts call each volume, by its identity. No URL reaches a receipt."""
        # What lies under a view keeps its name when the view gains inputs.
        names = {view.volume.identity: f"base-{digest(view.volume.identity)[:16]}" for view in self.operation.bases}
        for i, view in enumerate(self.operation.sources):
            names |= {volume.identity: f"source{i}-join{n}" for n, volume in enumerate(view.joins)}
        names |= {view.volume.identity: f"source{i}" for i, view in enumerate(self.operation.sources)}
        names |= {target.volume.identity: f"target{i}" for i, target in enumerate(self.operation.targets)}
        return names | {SCRATCH: SCRATCH, FILES: FILES}

    @cached_property
    def lookups(self) -> dict[str, Lookup]:
        """How to get present versions, by the names in receipts."""
        operation = self.operation
        volumes = [view.volume for view in (*operation.bases, *(target.view for target in operation.targets))]
        volumes += [volume for view in operation.sources for volume in view.joins]
        lookups: dict[str, Lookup] = {self.names[volume.identity]: volume.versions for volume in volumes}
        return lookups | {SCRATCH: self.scratch.versions, FILES: lambda _: self.file_versions()}

    def crowd(self, stage: Stage | None = None) -> int:
        """How many tasks are worth running for each core, within one budget. With no stage, they only check."""
        operation = self.operation
        stores = [self.home, self.scratch_area, *(view.volume.store for view in operation.bases)]
        if not any(store and store.read_lanes > 1 for store in stores):
            return 1
        if stage is None:
            return _MOST_CROWD
        if operation.version or stage.cost.memory is None:
            return 1  # Nobody knows what a user's function takes.
        # A task's requests in flight can take four times its own memory.
        return max(min(operation.budget // (5 * stage.cost.memory or 1), _MOST_CROWD), 1)

    def file_versions(self) -> dict[str, Version]:
        return {digest(file.url)[:16]: digest(sorted(file.walk())) for file in self.operation.files}

    def __reduce__(self) -> tuple[object, ...]:
        return Job, (self.operation, self.region)
