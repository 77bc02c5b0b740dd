"""Notices when a task replaces an object that someone else has changed, and keeps a copy of that object."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping

from arrayflow.array.access_log import Stamp
from arrayflow.array.commit import commit
from arrayflow.array.io_context import IOContext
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
_COUNTED_AS = "overwritten"


class Edits:
    """The objects of one output that differ from what the task's last receipt says that it wrote."""

    def __init__(self, output: Output, claim: Claim) -> None:
        self._output, self._copies = output, output.store.child(f"{FOLDER}/{claim.epoch}")
        self._found: dict[str, Version] = {}

    def keep(self, written: Mapping[str, Stamp], present: Mapping[str, Version]) -> None:
        """Copy them before the task writes, so that no edit is lost even if it is killed."""
        for key, version in present.items():
            if key in written and written[key].version != version:
                entry = self._output.objects.get(key)
                if (checksum(entry.data) if entry.version else None) != written[key].checksum:
                    data = entry.data if entry.version else None
                    self._found[key] = entry.version
                    commit(self._copies, key, data, IOContext(threads=1))

    def count(self, ctx: IOContext) -> None:
        """Call this once the task has written. What it left as it was came from a run that stopped early."""
        for key, version in self._found.items():
            if key in (stamps := ctx.stored[self._output.identity]) and stamps[key].version != version:
                ctx.counts[_COUNTED_AS, self._copies.url] += 1
            else:
                self._copies.clear(key)


def keep_edits(
    workload: Workload,
    task: Task,
    earlier: Receipt | None,
    claim: Claim,
    record: Iterable[Claim],
    pinned: Mapping[str, Mapping[str, Stamp]],
) -> list[Edits]:
    """Copy the edited objects among those that a task is about to write, which `pinned` has for each output."""
    operation, boxes, found = workload.operation, task.written_boxes, list[Edits]()
    was_empty = workload.kept is not None and claim.resumed  # A run leaves no receipt for a task that it leaves out.
    if not (earlier or was_empty) or not boxes or operation.in_place or operation.is_intermediate:
        return found
    if _were_rewritten(record, claim, earlier.epoch if earlier else 0, operation.claimed(boxes[0])):
        return found
    for output in (each for each in operation.outputs if each.identity in pinned):
        present = {key: stamp.version for key, stamp in pinned[output.identity].items()}
        found.append(Edits(output, claim))
        if earlier:
            found[-1].keep(earlier.outputs.get(workload.names[output.identity], {}), present)
        elif isinstance(output, Target) and output.documents is not None:  # An array that the user opened had data.
            found[-1].keep(dict.fromkeys(present, Stamp(ABSENT)), present)
    return found


def _were_rewritten(claims: Iterable[Claim], mine: Claim, since: int, box: Box) -> bool:
    """Whether a run with other tasks, and not in place, has had this box since that epoch. Its writes are no edits."""
    others = (each for each in claims if since < each.epoch < mine.epoch and each.box.overlaps(box) and not each.nonce)
    return any(each.box != mine.box or _blocks(each) != _blocks(mine) for each in others)


def _blocks(claim: Claim) -> dict[str, tuple[int, ...]]:
    return {name: tuple(shape) for name, shape in claim.tiling.items()}


def overwritten(counts: Mapping[Hashable, int]) -> dict[str, int]:
    """From a run's counts: how many edited objects it replaced, by the folder of their copies."""
    return {key[1]: count for key, count in counts.items() if isinstance(key, tuple) and key[0] == _COUNTED_AS}
