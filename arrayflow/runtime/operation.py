"""What an operation has to say about itself. Receipts, retries, commits and counters are not its business."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import Part as Part
from arrayflow.array.view import PlannedMetadata, Producer, View
from arrayflow.array.volume import Volume
from arrayflow.expr.calling import Call
from arrayflow.expr.functions import UserFunction, function_volumes, functions_of
from arrayflow.expr.node import Node
from arrayflow.expr.volume import Computed
from arrayflow.geometry import Box, Index
from arrayflow.identity.encoding import Aliases, digest
from arrayflow.runtime.bundle import Bundle
from arrayflow.runtime.occupancy import Occupancy
from arrayflow.runtime.output import Output
from arrayflow.runtime.stage import Stage, Task, TaskIO
from arrayflow.runtime.table import TableTarget
from arrayflow.runtime.target import Target
from arrayflow.stores import Store


@dataclass(eq=False, kw_only=True)
class Operation(Producer):
    name: str
    sources: tuple[View, ...]  # the mask too
    targets: tuple[Target, ...] = ()  # the arrays that it writes
    table: TableTarget | None = None  # or else the table
    region: Box
    budget: int

    parameters: object = None
    """Whatever else decides the values. It is hashed, and `status` names the items of a `Named` or a dict."""

    tiling: dict[str, Index] = field(default_factory=dict)
    """The block shapes. They decide no value, and a target keeps them as it grows."""

    tiling_key: str = ""
    """What the user said about blocks. A stored tiling is kept only if this has not changed."""

    scratch: Store | None = None
    scratch_use: Literal["temporary", "kept"] | None = None
    """Temporary scratch carries its sources' versions and goes when a run ends. Kept scratch speeds up reruns."""

    files: tuple[Store, ...] = ()
    resources: Mapping[str, Any] = field(default_factory=dict)
    in_place: bool = False
    step: str | None = None  # its name in a job file
    notes: list[str] = field(default_factory=list)
    is_unaffected: bool = False  # whether its sources hold none of the values that the first release misread

    followers: list[Operation] = field(default_factory=list)
    """They run after it, unless another step of the plan writes what they read or write."""

    bundle: Bundle | None = None
    member: str = ""  # its name in the bundle
    wave: int = 0  # It may read what the bundle's earlier waves write.

    group: str = ""
    """Equal for the operations of one `store`, which make one step and may share their reads."""
    leader: Operation | None = None
    """The operation that this one has been joined to."""
    needs_this_process: ClassVar[bool] = False
    """True if its tasks leave their results in the memory of the process that built it."""

    def __post_init__(self) -> None:
        for volume in (volume for view in self.sources for volume in function_volumes(view)):
            self.files += tuple(file for file in volume.files if file.url not in self.urls)
            self.resources = {**volume.resources, **self.resources}

    @abstractmethod
    def stages(self, region: Box) -> list[Stage]:
        """The stages that write `region`, which lies inside the operation's own."""

    @abstractmethod
    def needs(self, region: Box) -> list[Part]:
        """What writing `region` reads of each source."""

    def planned_metadata(self, volume: Volume) -> PlannedMetadata | None:
        created = (each for each in self.targets if each.store.url == volume.url and each.documents is not None)
        return next((PlannedMetadata(each.attributes, each.default_fill) for each in created), None)

    def isolating(self, block: Box) -> Box:
        """The smallest region in which that block is computed from the same values as in the whole run."""
        return block

    def fused(self) -> Node | None:
        """For an operation with no target: the node that its readers can compute in its place, if there is one."""
        return None

    def thinned(self, occupancy: Occupancy) -> Operation | None:
        """For an operation that merges blocks in a tree: a copy without the blocks that are empty, if most are."""
        return None

    def without_caches(self, **changes: Any) -> Self:
        """A copy with other values of these fields, which must not bear on its fingerprints."""
        made = copy.copy(self)
        for name in [name for name in vars(made) if name not in vars(Operation)]:
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(made, name)
        vars(made).update(changes)
        return made

    @property
    def runs_alone(self) -> bool:
        """False if its phases are shared with those of other operations."""
        return not (self.bundle or self.leader)

    def join(self, others: Sequence[Operation]) -> list[Operation]:
        """Take on those of the others whose tasks can share its reads, and return them. All then have one tiling."""
        return []

    def run_together(self, tasks: Sequence[tuple[Operation, Task, TaskIO]]) -> None:
        """Run the same task of several joined operations, of which this is the first."""
        for _, task, io in tasks:
            task.run(io)

    @property
    def is_intermediate(self) -> bool:
        """Whether it writes only to scratch, for later steps."""
        return any(target.volume.is_intermediate for target in self.targets)

    @property
    def outputs(self) -> tuple[Output, ...]:
        """All that it writes. The first holds the receipts, and regions refer to its box."""
        return (self.table,) if self.table else self.targets

    @property
    def main(self) -> View:
        """The first array that it writes, in the operation's coordinates."""
        return self.targets[0].view

    @property
    def output(self) -> View:
        target = self.targets[0]
        if target.documents is None or self.is_intermediate:
            return replace(target.view.move_to(target.origin), producer=self)
        return replace(View.of(StoredVolume(target.store, target.volume.layout, writable=False)), producer=self)

    @property
    def bases(self) -> list[View]:
        """The stored arrays, files and the like behind its sources."""
        return [base for view in self.sources for base in view.bases]

    @property
    def interpreted(self) -> list[View]:
        """The views in its sources whose missing values it leaves out, or whose values lie on a circle."""
        views = [*self.sources, *(each for view in self.sources for volume in view.volumes for each in volume.inputs)]
        return [view for view in views if view.meaning and not view.meaning.is_presumed]

    @property
    def function(self) -> UserFunction | None:
        """The one that it calls on blocks, if any."""
        return None

    @cached_property
    def captured(self) -> list[View]:
        """The arrays that its function captures. Its own targets are no inputs, so they are left out."""
        own = {target.volume.identity for target in self.targets}
        views = self.function.captured if self.function else ()
        return [view for view in views if own.isdisjoint(base.volume.identity for base in view.bases)]

    @cached_property
    def functions(self) -> list[UserFunction]:
        """Its own, and those of the expressions and virtual arrays that it reads."""
        others = [function for view in (*self.sources, *self.captured) for function in functions_of(view)]
        return list(dict.fromkeys(filter(None, [self.function, *others])))

    @property
    def scatters(self) -> bool:
        """Whether a target has hashed shards, each of which holds chunks from all over the volume."""
        return any(target.volume.spec.hashing for target in self.targets)

    def reach(self, region: Box) -> list[Part]:
        """`needs`, of the bases."""
        if region not in self._reached:  # Each later step of a chain asks again.
            self._reached[region] = [part for view, box in self.needs(region) for part in view.reach(box)]
        return self._reached[region]

    @cached_property
    def _reached(self) -> dict[Box, list[Part]]:
        return {}

    @property
    def label(self) -> str:
        return f"{self.bundle.label} {self.member}" if self.bundle else self.step or self.name

    @property
    def whole_step(self) -> Operation | Bundle:
        return self.bundle or self

    @property
    def replaceable(self) -> list[Store]:
        """The folders that `overwrite=True` lets `prepare` delete."""
        if self.bundle:
            return [self.bundle.store] if self.bundle.overwrite and self is self.bundle.operations[0] else []
        return [each.folder for each in self.outputs if each.overwrite]

    def claimed(self, region: Box) -> Box:
        """The stored indices of the first target that writing `region` may change."""
        return self.outputs[0].stored_box(region)

    def affected(self, region: Box) -> Box:
        """A run whose `claimed` box overlaps this one writes some of the same elements, in one of the outputs."""
        return self.claimed(region)

    def neighbourhood(self, region: Box) -> Box:
        """A run whose `claimed` box overlaps this one writes to some of the same chunks or shards."""
        return self.outputs[0].whole_objects(self.claimed(region))

    def prepare(self) -> None:
        for each in self.outputs:
            each.prepare()

    def finish(self) -> None:
        """Called when every task is done."""

    def check(self) -> None:
        """Called before each use of the plan, to refuse what has gone wrong since it was built."""

    @property
    def version(self) -> str:
        """What stands for the user's function, if there is one. Passing it as `version=` keeps the fingerprint."""
        return self.function.version if self.function else ""

    @property
    def urls(self) -> list[str]:
        """The URLs that appear in its parameters."""
        return [file.url for file in self.files]

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two operations if they make the same values from the same objects."""
        return self.hashed()

    @cached_property
    def work_key(self) -> object:
        """Equal for two operations that do the same thing, which then runs once."""
        read = tuple(view.volume.identity for view in self.bases if view.volume.is_intermediate)
        return self.fingerprint, self.outputs[0].identity, self.region, read, *self.contents

    @cached_property
    def portable(self) -> str:
        """Like `fingerprint`, with each input known by its position, so that it survives a move of the inputs."""
        return self.hashed(self.aliases | self._tracked)

    @cached_property
    def general(self) -> str:
        """Like `fingerprint`, without the versions that its tasks keep track of themselves, or "" if it has none."""
        return self.hashed(self._tracked) if self._tracked else ""

    @property
    def _tracked(self) -> dict[str, str]:
        versions = dict.fromkeys(each.version for each in self.functions if each.is_tracked)
        return {version: f"tracked {number}" for number, version in enumerate(versions)}

    def hashed(self, aliases: Aliases | None = None, *, version: str | None = None, is_whole: bool = False) -> str:
        """The fingerprint, with some strings or the version replaced. With `is_whole`, the region is left out."""
        version, region = self.version if version is None else version, self.in_place and not is_whole and self.region
        # A task that works in place is never done again, so what other plans leave to each task has to be hashed here.
        contents = [self.contents] if self.in_place and self.contents else []
        return digest(self.name, self.parameters, version, self.arrays, region, *contents, aliases=aliases)

    @cached_property
    def contents(self) -> list[str]:
        """The checksums of the values and indices that its expressions hold. Each task notes only its own share."""
        volumes = (volume for view in self.sources for volume in view.volumes if isinstance(volume, Computed))
        return [node.content for volume in volumes for node in volume.nodes if node.content]

    @cached_property
    def arrays(self) -> list[tuple[object, ...]]:
        """What stands for each source and target in the fingerprint."""
        # The target's own URL is left out, so that moving it does not make an in-place plan a new one.
        own = {target.volume.identity for target in self.targets}
        sources = [(*view.volume.meaning(own), view.placement) for view in self.sources]
        return [*sources, *(each.meaning() for each in self.outputs)]

    @cached_property
    def positions(self) -> dict[str, str]:
        """A name such as "source0-base2" for each volume that it reads or writes, by the volume's identity."""
        found: dict[str, str] = {}
        for role, views in (("captured", self.captured), ("source", self.sources)):
            bases = [(base, f"{role}{i}-base{n}") for i, view in enumerate(views) for n, base in enumerate(view.bases)]
            found |= {base.volume.identity: name for base, name in reversed(bases)}
            for i, view in enumerate(views):
                found |= {volume.identity: f"{role}{i}-join{n}" for n, volume in enumerate(view.joins)}
        found |= {view.volume.identity: f"source{i}" for i, view in enumerate(self.sources)}
        return found | {each.identity: f"target{i}" for i, each in enumerate(self.outputs)}

    @cached_property
    def volumes(self) -> dict[str, Volume]:
        """The volumes whose objects have versions, by their identities."""
        views = [*self.captured, *self.sources]
        found = [volume for view in views for volume in (*(base.volume for base in view.bases), *view.joins)]
        return {volume.identity: volume for volume in (*found, *(target.volume for target in self.targets))}

    @cached_property
    def versioned(self) -> Mapping[str, Volume | Output]:
        """All that its receipts can name, by identity: `volumes`, and its table."""
        return {**self.volumes, **{each.identity: each for each in self.outputs}}

    def written(self, task: Task) -> list[tuple[Output, Iterable[str]]]:
        """The keys of the objects that one of its tasks may write, for each output."""
        if self.table:
            return [] if task.tabulates is None else [(self.table, task.files or self.table.keys())]
        by_identity = {each.identity: each for each in self.targets}
        return [(by_identity[view.volume.identity], view.keys(box)) for view, box in task.writes]

    @cached_property
    def aliases(self) -> dict[str, str]:
        """What to hash in place of each string that depends on where something is stored."""
        found = {identity: self.positions[identity] for identity, each in self.versioned.items() if each.store}
        found |= {url: f"file{i}" for i, url in enumerate(self.urls)}
        return found | {each.hash: each.portable for one in self.functions for each in (one.code, one.keywords)}


def producer_of(view: View) -> Operation | None:
    """The operation that writes the view's volume, if any does."""
    return view.producer if isinstance(view.producer, Operation) else None


@dataclass(eq=False, kw_only=True)
class UserFunctionOp(Operation):
    """An operation that calls a user's function by itself, and not through a node."""

    call: Call

    @property
    def function(self) -> UserFunction:
        return self.call.function
