"""A receipt says what a task read and wrote. The task is done for as long as all of that is unchanged."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from arrayflow.array.access_log import Stamp
from arrayflow.array.commit import commit
from arrayflow.array.io_context import IOContext
from arrayflow.geometry import Box
from arrayflow.identity.encoding import digest
from arrayflow.runtime.claims import Claim
from arrayflow.runtime.stage import Stage, Task
from arrayflow.runtime.workload import SCRATCH, Workload
from arrayflow.stores import ABSENT, Store, Version

VERSION = 1
RUN = "run"
"""In the context of a function that holds an opaque object, the run's id. So no other run takes the task as done."""


@dataclass(frozen=True, slots=True)
class Receipt:
    """The tables are by the workload's name for a volume, then by key. docs/formats.md describes each field."""

    signature: str
    epoch: int
    inputs: dict[str, dict[str, Version]]
    outputs: dict[str, dict[str, Stamp]]
    figures: dict[str, int]

    # Receipts of the first release lack the rest.
    plan: str = ""
    portable: str = ""
    context: dict[str, str] | None = None
    positions: dict[str, str] = field(default_factory=dict)
    checksums: dict[str, dict[str, str]] = field(default_factory=dict)  # by position
    first_seal: str = ""
    general: str = ""
    built_on: dict[str, dict[str, Version]] = field(default_factory=dict)

    @property
    def seal(self) -> str:
        """These sum, in any order, to a fingerprint of many receipts. A receipt keeps its seal when it is renewed."""
        return self.first_seal or digest(
            json.dumps([self.signature, self.inputs, _pairs(self.outputs)], sort_keys=True)
        )

    def has_context(self, workload: Workload, run: str) -> bool:
        if self.context is not None:
            return self.context == context(workload, run)
        if workload.is_misread:
            return False
        # The first release knew of no opaque objects, and did not track the arrays that a function captures.
        function = workload.operation.function
        return not workload.is_opaque and not (
            function and function.given_version is None and workload.operation.captured
        )

    def changed_inputs(self, workload: Workload, need_scratch: bool = True) -> Iterator[str]:
        """The names of the tables in which an object has another version now."""
        for name, position in self.positions.items():
            if name not in workload.identities or workload.positions[workload.identities[name]] != position:
                yield name
        yield from _changed(workload, self.inputs, need_scratch)

    def changed_outputs(self, workload: Workload, need_scratch: bool = True) -> Iterator[str]:
        versions = {name: {key: stamp.version for key, stamp in table.items()} for name, table in self.outputs.items()}
        return _changed(workload, versions, need_scratch)


def signature(workload: Workload, task: Task, claim: Claim | None, fingerprint: str | None = None) -> str:
    """An in-place plan goes on under the fingerprint of its claim, which may be from before an upgrade."""
    fingerprint = fingerprint or (claim.fingerprint if claim else workload.operation.fingerprint)
    return digest(fingerprint, task.box, task.detail, task.written_boxes, claim.nonce if claim else None)


def is_signed(workload: Workload, task: Task, receipt: Receipt, claim: Claim | None = None) -> bool:
    """Whether this task left it, in this plan or in one that differs only in what the receipt itself notes."""
    is_akin = bool(receipt.general) and receipt.general == _general_signature(workload, task)
    return is_akin or receipt.signature == signature(workload, task, claim)


def _general_signature(workload: Workload, task: Task) -> str:
    return workload.operation.general and signature(workload, task, None, workload.operation.general)


def portable_signature(workload: Workload, task: Task) -> str:
    return signature(workload, task, None, workload.operation.portable)


def context(workload: Workload, run: str) -> dict[str, str]:
    return workload.context | {RUN: run} if workload.is_opaque else workload.context


def made(
    workload: Workload,
    task: Task,
    claim: Claim,
    reads: IOContext,
    outputs: dict[str, dict[str, Stamp]],
    figures: dict[str, int],
    context: dict[str, str] | None,
) -> Receipt:
    read = [identity for identity, versions in reads.seen.items() if versions and identity not in workload.untracked]
    names, positions = workload.names, workload.positions
    return Receipt(
        signature(workload, task, claim),
        claim.epoch,
        {names[identity]: reads.seen[identity] for identity in read},
        outputs,
        figures,
        claim.fingerprint,
        portable_signature(workload, task),
        context,
        {names[identity]: positions[identity] for identity in read if names[identity] != positions[identity]},
        {positions[identity]: reads.checksums[identity] for identity in read if reads.checksums.get(identity)},
        general=_general_signature(workload, task),
    )


def box_key(box: Box) -> str:
    return "/".join(f"{start}_{stop}" for start, stop in zip(box.start, box.stop, strict=True)) or "scalar"


def load(workload: Workload, stage: Stage, task: Task) -> Receipt | None:
    return read(workload.receipts, _key(stage, task))


def read(store: Store, key: str) -> Receipt | None:
    """The receipt with that key. One that is torn, or from a newer arrayflow, counts as missing."""
    entry = store.get(key)
    try:
        fields: dict[str, Any] = json.loads(entry.data) if entry.version else {"version": None}
        if fields["version"] != VERSION:
            return None
        return Receipt(
            fields["signature"],
            int(fields["epoch"]),
            {name: dict(table) for name, table in fields["inputs"].items()},
            {name: _stamps(table, fields.get("sizes", {}).get(name)) for name, table in fields["outputs"].items()},
            dict(fields["figures"]),
            fields.get("plan", ""),
            fields.get("portable", ""),
            dict(fields["context"]) if "context" in fields else None,
            dict(fields.get("positions", {})),
            {name: dict(table) for name, table in fields.get("checksums", {}).items()},
            fields.get("first_seal", ""),
            fields.get("general", ""),
            {name: dict(table) for name, table in fields.get("built_on", {}).items()},
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def save(workload: Workload, stage: Stage, task: Task, receipt: Receipt) -> None:
    fields = {"version": VERSION, **{name: getattr(receipt, name) for name in Receipt.__slots__}}
    sizes = {name: [stamp.size for stamp in table.values()] for name, table in receipt.outputs.items()}
    fields |= {"outputs": _pairs(receipt.outputs), "sizes": sizes}
    fields = {name: value for name, value in fields.items() if value not in (None, "")}
    commit(
        workload.receipts, _key(stage, task), json.dumps(fields, separators=(",", ":")).encode(), IOContext(threads=1)
    )


def candidates(workload: Workload, stage: Stage, task: Task) -> list[tuple[Task, Receipt]]:
    """The receipts that could show the task done, each with the task that left it."""
    tasks = [task] if task.whole is None else [task, task.whole()]
    return [(each, receipt) for each in tasks if (receipt := load(workload, stage, each))]


def present_versions(
    workload: Workload, identity: str, recorded: Mapping[str, Version], need_scratch: bool
) -> dict[str, Version]:
    """Unless it is needed, scratch that has been cleaned away counts as unchanged."""
    present = workload.versions(identity, recorded)
    if identity == SCRATCH and not need_scratch:
        return {key: recorded[key] if version == ABSENT else version for key, version in present.items()}
    return present


def _pairs(outputs: dict[str, dict[str, Stamp]]) -> object:
    """The first release reads only pairs, so the sizes are stored apart."""
    return {name: {key: stamp[:2] for key, stamp in table.items()} for name, table in outputs.items()}


def _stamps(pairs: dict[str, Any], sizes: list[int | None] | None) -> dict[str, Stamp]:
    sized = zip(pairs.items(), sizes or [None] * len(pairs), strict=True)
    return {key: Stamp(version, checksum, size) for (key, (version, checksum)), size in sized}


def _key(stage: Stage, task: Task) -> str:
    return f"{stage.name}/{task.shard.name if task.shard else box_key(task.box)}.json"


def _changed(workload: Workload, recorded: Mapping[str, Mapping[str, Version]], need_scratch: bool) -> Iterator[str]:
    for name, versions in recorded.items():
        if (
            name not in workload.identities
            or present_versions(workload, workload.identities[name], versions, need_scratch) != versions
        ):
            yield name
