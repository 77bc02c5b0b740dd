"""Notices when a task replaces a chunk or file that was edited by hand, and keeps a copy of it.

An object counts as edited if it differs from what the last receipt about it says was written there. That is usually
the task's own receipt. If the last run had other blocks, `runtime.other_blocks` has searched all receipts instead.
Where no task has written yet, any value but the fill value is an edit.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from arrayflow.array.access_log import CHANGED, Stamp
from arrayflow.array.commit import commit
from arrayflow.array.io_context import IOContext
from arrayflow.array.view import View
from arrayflow.errors import CorruptDataError
from arrayflow.formats.layout import PRIVATE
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

    def __init__(self, output: Output, claim: Claim) -> None:
        self._output, self._copies = output, output.store.child(f"{FOLDER}/{claim.epoch}")
        self._found: dict[str, Version] = {}
        self.built_on: dict[str, Version] = {}  # for `Receipt.built_on`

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
        for key, version in self._found.items():
            if key in (stamps := ctx.stored[self._output.identity]) and stamps[key].version != version:
                ctx.counts[OVERWRITTEN, self._copies.url] += 1
            elif version != CHANGED:
                self._copies.clear(key)


def is_guarded(workload: Workload) -> bool:
    """Whether edits in its outputs are looked for. An in-place plan builds on them, and nobody edits scratch."""
    return not (workload.operation.in_place or workload.operation.is_intermediate)


def is_created(output: Output) -> bool:
    """Whether a plan created it. If so, an object that no task wrote is an edit, and not the user's earlier data."""
    return isinstance(output, Target) and output.documents is not None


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
        name, edits = workload.names[output.identity], Edits(output, claim)
        if claim.changed is not None:
            edits.keep(claim.changed.get(name, {}), present)
        elif earlier and is_in_place(earlier, record):
            edits.keep(dict.fromkeys(present, Stamp(ABSENT)), present)
        elif earlier:
            edits.keep(earlier.outputs.get(name, {}), present)
            edits.built_on.update(earlier.built_on.get(name, {}))
        elif claim.epoch > 1 and isinstance(output, Target) and any(present.values()):
            painted, shared = _before_first_write(task, output, present)
            edits.keep(dict.fromkeys(painted, Stamp(ABSENT)), present)
            edits.built_on.update((key, present[key]) for key in shared - painted)
        found[name] = edits
    return found


def _before_first_write(task: Task, target: Target, present: Mapping[str, Version]) -> tuple[set[str], set[str]]:
    """Look at the stored objects that a task with no receipt is about to write.

    Returns the keys of those in which someone has painted the task's part, and of those that it writes only a part of.
    """
    painted, shared = set[str](), set[str]()
    for view, box in (each for each in task.writes if each[0].volume.identity == target.identity):
        for part in view.objects.restrict(box):
            if keys := {key for key in view.keys(part) if present[key]}:
                if is_created(target) and not _is_fill(view, part):
                    painted |= keys
                if (
                    part.size
                    < (target.whole_objects(view.stored_box(part)).intersect(Box.of(target.volume.spec.shape))).size
                ):
                    shared |= keys
    return painted, shared


def _is_fill(view: View, box: Box) -> bool:
    try:
        return view.spec.is_fill(view.read(box, IOContext(threads=1)))
    except CorruptDataError:
        return False
