"""Notices when a task replaces a chunk or file that was edited by hand, and keeps a copy of it.

An object counts as edited if it differs from what the last receipt about it says was written there. That is usually
the task's own receipt. If the last run had other blocks, `runtime.other_blocks` has searched all receipts instead.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from arrayflow.array.access_log import CHANGED, Stamp
from arrayflow.array.commit import commit
from arrayflow.array.io_context import IOContext
from arrayflow.formats.layout import PRIVATE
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
) -> list[Edits]:
    """Copy the edited objects among those that a task is about to write, which `pinned` has for each output."""
    found: list[Edits] = []
    if not task.written_boxes or not is_guarded(workload):
        return found
    for output in (each for each in workload.operation.outputs if each.identity in pinned):
        present = {key: stamp.version for key, stamp in pinned[output.identity].items()}
        name, nothing = workload.names[output.identity], dict.fromkeys(present, Stamp(ABSENT))
        if claim.changed is not None:
            written = claim.changed.get(name, {})
        elif earlier:
            written = nothing if is_in_place(earlier, record) else earlier.outputs.get(name, {})
        else:
            written = nothing if is_created(output) and _was_left_empty(workload, task, output, claim, record) else {}
        found.append(Edits(output, claim))
        found[-1].keep(written, present)
    return found


def _was_left_empty(workload: Workload, task: Task, output: Output, claim: Claim, record: list[Claim]) -> bool:
    """For a task with no receipt: whether it is certain that no earlier run wrote there, not even a killed one."""
    if workload.kept is not None and claim.resumed:  # In a sparse volume, a task that had no work has no receipt.
        return True
    others = [old for old in record if old.epoch != claim.epoch]
    if not others or output is not workload.operation.outputs[0] or task.whole is not None:
        return False  # Claims have boxes only of the first output, and a cut block may share its objects.
    return not any(old.box.overlaps(output.whole_objects(claim.box)) for old in others)
