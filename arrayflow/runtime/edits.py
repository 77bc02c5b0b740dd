"""Notices when a task replaces a chunk or file that was edited by hand, and keeps a copy of it.

An object counts as edited if it differs from what the last receipt about it says was written there. That is usually
the task's own receipt. If the last run had other blocks, `runtime.other_blocks` has searched all receipts instead.
Where no task has written yet, any value but the fill value is an edit.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from arrayflow.array.access_log import CHANGED, Stamp
from arrayflow.array.commit import commit
from arrayflow.array.io_context import IOContext
from arrayflow.array.view import Part, View
from arrayflow.errors import CorruptDataError
from arrayflow.formats.layout import MARK, PRIVATE
from arrayflow.geometry import Box
from arrayflow.identity.encoding import checksum
from arrayflow.runtime.claims import Claim
from arrayflow.runtime.output import Output
from arrayflow.runtime.receipts import Receipt
from arrayflow.runtime.stage import Task
from arrayflow.runtime.target import Target
from arrayflow.runtime.workload import Workload
from arrayflow.stores import ABSENT, Version

FOLDER = f"{PRIVATE}/overwritten"
OVERWRITTEN, UNCHECKED = "overwritten", "unchecked"
"""A run's counts have these as keys, each paired with a URL."""


class Edits:
    """The edited objects that one task is about to write in one output."""

    def __init__(self, task: Task, output: Output, claim: Claim) -> None:
        self._task, self._output, self._copies = task, output, output.store.child(f"{FOLDER}/{claim.epoch}")
        self._found: dict[str, Version] = {}
        self.built_on: dict[str, Version] = {}  # the versions from before the task, of objects that it writes in part

    def keep(self, written: Mapping[str, Stamp], present: Mapping[str, Version]) -> None:
        """Copy the objects that differ from what was `written`. Call it before the task writes, which may be killed."""
        for key, version in present.items():
            if key in written and written[key].version != version:
                entry = self._output.objects.get(key)
                data = entry.data if entry.version else None
                if (None if data is None else checksum(data)) == written[key].checksum:
                    continue
                # An earlier try at this task may have kept the edit and then replaced it. That copy has to stay.
                if (copy := self._copies.get(key)).version and copy.data != data:
                    self._found[key] = CHANGED
                else:
                    self._found[key] = entry.version
                    commit(self._copies, key, data, IOContext(threads=1))

    def count(self, ctx: IOContext) -> None:
        """Count the objects that the task has replaced, and delete the copies of those that it left as they were."""
        shared = _shared(self._task, self._output) if self._found else set()
        for key, version in self._found.items():
            if key in (stamps := ctx.stored[self._output.identity]) and stamps[key].version != version:
                ctx.counts[OVERWRITTEN, self._copies.url] += 1
                self.built_on.pop(key, None)
            elif version != CHANGED:
                self._copies.clear(key)
                if key in shared:  # The edit may be in the part that the task left.
                    self.built_on[key] = version


def is_guarded(workload: Workload) -> bool:
    """Whether edits in its outputs are looked for. An in-place plan builds on them, and nobody edits scratch."""
    return not (workload.operation.in_place or workload.operation.is_intermediate)


def is_created(output: Output) -> bool:
    """Whether a plan created it. If so, an object that no task wrote is an edit, and not the user's earlier data."""
    return isinstance(output, Target) and (output.documents is not None or bool(output.store.head(MARK).version))


def is_in_place(receipt: Receipt, record: Iterable[Claim]) -> bool:
    """Whether an in-place plan left it. What such a plan changes is a correction, which counts as an edit."""
    return any(old.nonce and (old.epoch == receipt.epoch or old.fingerprint == receipt.plan) for old in record)


def keep_edits(
    workload: Workload,
    task: Task,
    earlier: Receipt | None,
    claim: Claim,
    record: list[Claim],
    pinned: Mapping[str, Mapping[str, Stamp]],
) -> dict[str, Edits]:
    """Copy the edited objects among those that a task is about to write, which `pinned` has for each output.

    The result is by the workload's names for the outputs.
    """
    found: dict[str, Edits] = {}
    if not task.written_boxes or not is_guarded(workload):
        return found
    for output in (each for each in workload.operation.outputs if each.identity in pinned):
        present = {key: stamp.version for key, stamp in pinned[output.identity].items()}
        name, edits = workload.names[output.identity], Edits(task, output, claim)
        if claim.changed is not None:
            edits.keep(claim.changed.get(name, {}), present)
        elif earlier and is_in_place(earlier, record):
            edits.keep(dict.fromkeys(present, Stamp(ABSENT)), present)
        elif earlier:
            edits.keep(earlier.outputs.get(name, {}), present)
            edits.built_on.update(earlier.built_on.get(name, {}))
        elif claim.epoch > 1 or any(present.values()):  # Otherwise nothing is there, and nothing ever was.
            painted = _painted(task, output, present)
            edits.keep(dict.fromkeys(painted, Stamp(ABSENT)), present)
            # While another run is under way, an absent object may be one that it is about to write.
            is_alone = all(old.finished for old in record if old.epoch != claim.epoch)
            edits.built_on.update((key, present[key]) for key in _shared(task, output) if present[key] or is_alone)
        found[name] = edits
    return found


def _parts(task: Task, target: Target) -> Iterator[Part]:
    """What the task writes there, cut at the edges of the stored objects."""
    for view, box in task.writes:
        if view.volume.identity == target.identity:
            yield from ((view, part) for part in view.objects.restrict(box))


def _shared(task: Task, output: Output) -> set[str]:
    """The keys of the objects that the task writes only a part of."""
    if not isinstance(output, Target):
        return set()
    bounds = Box.of(output.volume.spec.shape)
    return {
        key
        for view, part in _parts(task, output)
        if part.size < output.whole_objects(view.stored_box(part)).intersect(bounds).size
        for key in view.keys(part)
    }


def _painted(task: Task, output: Output, present: Mapping[str, Version]) -> set[str]:
    """For a task with no receipt: the keys of the objects in which its part is not the fill value."""
    if not (isinstance(output, Target) and any(present.values()) and is_created(output)):
        return set()
    parts = _parts(task, output)
    return {key for view, part in parts for key in view.keys(part) if present[key] and not _is_fill(view, part)}


def _is_fill(view: View, box: Box) -> bool:
    try:
        return view.spec.is_fill(view.read(box, IOContext(threads=1)))
    except CorruptDataError:
        return False
