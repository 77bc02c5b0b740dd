"""A receipt says what a task read and wrote. The task is done for as long as all of that is unchanged."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from arrayflow.array.commit import commit
from arrayflow.array.trace import Stamp, Trace
from arrayflow.geometry import Box
from arrayflow.identity.encoding import digest
from arrayflow.runtime.job import SCRATCH, Job
from arrayflow.runtime.operation import Stage, Task
from arrayflow.stores import ABSENT, Version

VERSION = 1


@dataclass(frozen=True, slots=True)
class Receipt:
    """The tables are by the job's name for a volume, then by key."""

    signature: str
    epoch: int
    inputs: dict[str, dict[str, Version]]
    outputs: dict[str, dict[str, Stamp]]
    figures: dict[str, int]

    @property
    def seal(self) -> int:
        """A number that sums, in any order, to a fingerprint of many receipts."""
        return int(digest(json.dumps([self.signature, self.inputs, self.outputs], sort_keys=True)), 16)

    def inputs_unchanged(self, job: Job, need_scratch: bool = True) -> bool:
        return _unchanged(job, self.inputs, need_scratch)

    def outputs_unchanged(self, job: Job, need_scratch: bool = True) -> bool:
        versions = {name: {key: stamp.version for key, stamp in table.items()} for name, table in self.outputs.items()}
        return _unchanged(job, versions, need_scratch)


def signature(job: Job, task: Task, nonce: str | None) -> str:
    return digest(job.operation.fingerprint, task.box, task.detail, [box for _, box in task.writes], nonce)


def box_key(box: Box) -> str:
    return "/".join(f"{start}_{stop}" for start, stop in zip(box.start, box.stop, strict=True)) or "scalar"


def load(job: Job, stage: Stage, task: Task) -> Receipt | None:
    """The task's receipt. One that is torn, or from a newer arrayflow, vouches for nothing."""
    entry = job.receipts.get(_key(stage, task))
    try:
        fields: dict[str, Any] = json.loads(entry.data) if entry.version else {"version": None}
        if fields["version"] != VERSION:
            return None
        outputs = {name: {k: Stamp(*v) for k, v in table.items()} for name, table in fields["outputs"].items()}
        inputs = {name: dict(table) for name, table in fields["inputs"].items()}
        return Receipt(fields["signature"], int(fields["epoch"]), inputs, outputs, dict(fields["figures"]))
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def save(job: Job, stage: Stage, task: Task, receipt: Receipt) -> None:
    fields = {"version": VERSION, **{name: getattr(receipt, name) for name in Receipt.__slots__}}
    commit(job.receipts, _key(stage, task), json.dumps(fields, separators=(",", ":")).encode(), Trace(threads=1))


def candidates(job: Job, stage: Stage, task: Task) -> list[tuple[Task, Receipt]]:
    """The receipts that could show the task done, each with the task that left it."""
    tasks = [task] if task.whole is None else [task, task.whole()]
    return [(each, receipt) for each in tasks if (receipt := load(job, stage, each))]


def _key(stage: Stage, task: Task) -> str:
    return f"{stage.name}/{task.shard.name if task.shard else box_key(task.box)}.json"


def _unchanged(job: Job, recorded: Mapping[str, Mapping[str, Version]], need_scratch: bool) -> bool:
    for name, versions in recorded.items():
        if name not in job.lookups:
            return False
        present = job.lookups[name](versions)
        if name == SCRATCH and not need_scratch:
            present = {key: versions[key] if version == ABSENT else version for key, version in present.items()}
        if present != versions:
            return False
    return True
