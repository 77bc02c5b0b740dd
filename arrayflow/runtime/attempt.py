"""One try at one task: its pins, its reads and writes, and the receipt that they add up to."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from arrayflow.array.access_log import Stamp
from arrayflow.array.attributes import writable
from arrayflow.array.commit import commit
from arrayflow.array.io_context import IOContext
from arrayflow.array.view import View
from arrayflow.errors import CorruptDataError, NotFoundError
from arrayflow.geometry import Box
from arrayflow.runtime import claims, receipts, renewal, scratch
from arrayflow.runtime.claims import Claim
from arrayflow.runtime.edits import Edits, keep_edits
from arrayflow.runtime.operation import Part
from arrayflow.runtime.receipts import Receipt
from arrayflow.runtime.stage import Arrays, Stage, Task
from arrayflow.runtime.staged_reads import StagedReads
from arrayflow.runtime.table import TableTarget
from arrayflow.runtime.workload import FILES, SCRATCH, Workload
from arrayflow.stores import ABSENT, Version


class MissingScratchError(NotFoundError):
    pass


class Attempt:
    """The TaskIO that tasks get."""

    def __init__(self, workload: Workload, claim: Claim, ctx: IOContext) -> None:
        self.ctx = ctx
        ctx.aliases, ctx.files = workload.operation.aliases, self._files
        self.figures: dict[str, int] = {}
        self._workload, self._claim, self._edits = workload, claim, dict[str, Edits]()

    def begin(self, stage: Stage, task: Task, earlier: Receipt | None) -> None:
        """The order matters: a commit is conditional on a version from before the epoch check and the reads."""
        workload, ctx = self._workload, self.ctx
        if not workload.operation.in_place:
            for output, keys in workload.operation.written(task):
                self._pin(output.identity, output.versions(keys), earlier)
            self._pin(SCRATCH, workload.scratch.versions(task.saves), earlier)
        record = claims.check(workload.home, self._claim)
        self._edits = keep_edits(workload, task, earlier, self._claim, record, ctx.pinned)
        ctx.needs_latest = True
        if staged := [each for each in workload.stagings if each.reader == stage.name]:
            ctx.staged = StagedReads(workload, staged, ctx).read
        ctx.held = [] if task.shard else None

    def end(self, task: Task) -> Receipt:
        workload, ctx = self._workload, self.ctx
        if task.shard and ctx.held:
            token = self._claim.token if workload.operation.in_place else None
            complete = task.shard.is_whole and not token
            writable(task.writes[0][0].volume).apply(ctx.held, ctx, token=token, complete=complete)
        for edits in self._edits.values():
            edits.count(ctx)
        outputs = {workload.names[volume]: stamps for volume, stamps in ctx.stored.items()}
        context = receipts.context(workload, self._claim.run)
        built_on = {name: edits.built_on for name, edits in self._edits.items() if edits.built_on}
        return replace(
            receipts.made(workload, task, self._claim, ctx, outputs, self.figures, context), built_on=built_on
        )

    def write(self, view: View, box: Box, data: NDArray[Any]) -> None:
        claims.check_and_begin(self._workload.home, self._claim)
        view.write(box, data, self.ctx)

    def update(self, view: View, box: Box, change: Callable[[Box, NDArray[Any]], NDArray[Any]]) -> None:
        begin = functools.cache(lambda: claims.check_and_begin(self._workload.home, self._claim))

        def change_and_begin(part: Box, values: NDArray[Any]) -> NDArray[Any]:
            changed = change(part, values)
            begin()  # Not sooner: a function that fails at once has changed nothing.
            return changed

        view.update(box, change_and_begin, self._claim.token, self.ctx)

    def publish(self, table: TableTarget, files: Iterable[tuple[str, bytes]], blank: bytes) -> None:
        pins = self.ctx.pinned[table.identity]
        written: set[str] = set()
        for key, data in itertools.chain(files, ((key, None) for key in pins if key not in written)):
            claims.check(self._workload.home, self._claim)
            pinned = pins.get(key, Stamp(ABSENT))
            stamp = commit(table.store, key, data, self.ctx, blank=lambda: blank, pinned=pinned)
            self.ctx.wrote(table.identity, {key: stamp})
            written.add(key)

    def save(self, name: str, arrays: Arrays, carrying: list[Part] | None = None, *, is_ranged: bool = False) -> None:
        versions, checksums = (None, None) if carrying is None else self._carried(carrying)
        packed = scratch.pack(arrays, versions, checksums, is_ranged)
        own = IOContext(threads=1)  # Scratch is no output, so it stays out of the report's figures.
        self.ctx.check()
        stamp = commit(self._workload.scratch, name, packed, own, pinned=self.ctx.pinned[SCRATCH].get(name))
        self.ctx.wrote(SCRATCH, {name: stamp})
        self.ctx.count("scratch_bytes", own.counts["bytes_written"])

    def load(self, name: str) -> Arrays:
        self.ctx.check()
        store = self._workload.scratch
        entry = store.get(name)
        if not entry.version:
            raise MissingScratchError(
                f"the scratch {store.locate(name)} is missing; "
                "run the plan again, with scratch= where all workers reach it"
            )
        try:
            arrays = scratch.Unpacked(entry.data)
        except ValueError as error:
            store.delete(name, expect=entry.version)  # Its receipt then fails, and its task makes it again.
            raise CorruptDataError(
                f"the scratch {store.locate(name)} was damaged ({error}); run the plan again"
            ) from error
        if arrays.carried is None:
            self.ctx.saw(SCRATCH, {name: entry.version}, {name: scratch.checksum_in(entry.data)})
        self._workload.note_carried(arrays.carried or {}, arrays.checksums, self.ctx)
        return arrays

    def peek(self, name: str, only: Sequence[str] | None = None) -> Arrays:
        self.ctx.check()
        store = self._workload.scratch
        try:
            if only is None:
                return scratch.Unpacked(store.get(name).data)
            return dict(scratch.Ranged(store, name).arrays(only))
        except ValueError:
            return {}

    def _files(self) -> Mapping[str, str]:
        # Looked up once, before the first use, so a later change leaves the task stale.
        if FILES not in self.ctx.seen:
            versions = self._workload.file_versions()
            self.ctx.saw(FILES, versions, dict.fromkeys(versions, renewal.files_checksum(self._workload, versions)))
        return self.ctx.seen[FILES]

    def _carried(self, parts: list[Part]) -> tuple[scratch.Carried, scratch.Carried]:
        """The versions and the checksums of what the task has read for these parts, and for its function."""
        workload, ctx = self._workload, self.ctx
        whole = [volume.identity for view in workload.operation.captured for volume in view.volumes]
        whole += [FILES, *(volume.identity for source, _ in parts for volume in source.joins)]
        keys = {identity: list(ctx.seen[identity]) for identity in whole if ctx.seen.get(identity)}
        for source, box in parts:
            for view, under in source.reach(box):
                seen = ctx.seen[view.volume.identity]
                # A view may know only loosely what it reads.
                is_loose = source.volume.inputs and view.objects.restrict(under).count > len(seen)
                own = seen if is_loose or view.volume.is_keyed_by_reads else view.keys(under)
                keys.setdefault(view.volume.identity, []).extend(own)

        def picked(tables: Mapping[str, Mapping[str, str]]) -> scratch.Carried:
            return {workload.positions[i]: {key: tables[i][key] for key in keys[i] if key in tables[i]} for i in keys}

        return picked(ctx.seen), picked(ctx.checksums)

    def _pin(self, volume: str, versions: Mapping[str, Version], earlier: Receipt | None) -> None:
        # Where the last receipt still describes an object, its checksum spares us reading it to compare.
        known = earlier.outputs.get(self._workload.names[volume], {}) if earlier else {}
        self.ctx.pinned.setdefault(volume, {}).update(
            (key, known[key] if key in known and known[key].version == version else Stamp(version))
            for key, version in versions.items()
        )
