"""Shows a task done by checksums, where the versions or the paths in its receipt are no longer the present ones.

A copy, a move or a new mount gives objects new versions and leaves their content alone. Reading that content again
is far cheaper than most functions, so the receipt is renewed and the task does not run.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace

from arrayflow.array.access_log import UNKNOWN, Stamp
from arrayflow.array.io_context import IOContext
from arrayflow.identity.encoding import checksum, checksum_of_parts, digest
from arrayflow.runtime import receipts, scratch
from arrayflow.runtime.claims import Claim
from arrayflow.runtime.receipts import Receipt
from arrayflow.runtime.stage import Task
from arrayflow.runtime.workload import FILES, SCRATCH, Workload
from arrayflow.stores import ABSENT, Store, Version
from arrayflow.stores.concurrency import for_each

MOST_FILES, MOST_FILE_BYTES = 1024, 4 * 2**30
"""Each worker process reads the files of `depends_on` once for their checksum, unless they are more than this."""

_PIECE_BYTES = 2**23
_MOST_REMEMBERED = 2**14

_files: dict[str, str] = {}  # the checksums of `depends_on`, by a hash of its versions
_files_lock = threading.Lock()
_rereads: dict[tuple[str, ...], tuple[dict[str, Version], dict[str, str]] | None] = {}


class _DiffersError(Exception):
    pass


class Comparison:
    """Compares one receipt with what is stored now, and notes the present versions in `ctx`."""

    def __init__(self, workload: Workload, receipt: Receipt, run: str, ctx: IOContext, need_scratch: bool) -> None:
        self._workload, self._receipt, self._run, self._need_scratch, self.ctx = (
            workload,
            receipt,
            run,
            need_scratch,
            ctx,
        )
        self.lacks_checksums = False  # whether an input was taken to differ only for want of a checksum
        ctx.aliases, ctx.needs_latest = workload.operation.aliases, True

    def is_for(self, task: Task) -> bool:
        """Whether the receipt is of this task and this function, wherever the inputs were stored then."""
        workload, receipt = self._workload, self._receipt
        is_same = receipts.is_signed(workload, task, receipt)
        return (is_same or receipt.portable == receipts.portable_signature(workload, task)) and receipt.has_context(
            workload, self._run
        )

    def has_inputs(self, *, is_same_plan: bool) -> bool:
        """If it `is_same_plan`, the sources have the URLs that they had, so an equal version spares a read."""
        try:
            for name, versions in self._receipt.inputs.items():
                self._compare_input(name, versions, is_same_plan)
        except _DiffersError:
            return False
        return True

    def outputs(self) -> dict[str, dict[str, Stamp]] | None:
        """The outputs with their present versions, or None if their content differs."""
        try:
            return {name: self._stamps(name, stamps) for name, stamps in self._receipt.outputs.items()}
        except _DiffersError:
            return None

    def _compare_input(self, name: str, recorded: Mapping[str, Version], is_same_plan: bool) -> None:
        workload, position = self._workload, self._receipt.positions.get(name, name)
        if (identity := workload.identities.get(position)) is None:
            raise _DiffersError
        checksums = self._receipt.checksums.get(position, {})
        present = receipts.present_versions(workload, identity, recorded, self._need_scratch)
        if identity == FILES:
            found = UNKNOWN if present == recorded else files_checksum(workload, present)
            if present != recorded and (found == UNKNOWN or set(checksums.values()) != {found}):
                self.lacks_checksums = UNKNOWN in (found, *checksums.values())
                raise _DiffersError
            return self.ctx.saw(FILES, present, checksums if present == recorded else dict.fromkeys(present, found))
        volume = workload.operation.volumes.get(identity)
        # The versions of scratch, of xarray's variables and of a concatenation's inputs owe nothing to a URL.
        is_comparable = volume is None or volume.store is None or (is_same_plan and workload.names[identity] == name)
        same = {key: old for key, old in recorded.items() if present.get(key) == old and (is_comparable or not old)}
        doubtful = [
            (key, noted) for key in recorded if key not in same for noted in checksums.get(key, UNKNOWN).split()
        ]
        if any(noted == UNKNOWN for _, noted in doubtful):
            self.lacks_checksums = any(recorded[key] for key, noted in doubtful if noted == UNKNOWN)
            raise _DiffersError
        self.ctx.saw(identity, same, checksums)
        store = volume.store if volume else workload.scratch
        concurrency = (
            self.ctx.concurrency(store.read_concurrency, len(doubtful), volume.read_overhead if volume else 0)
            if store
            else 1
        )
        return for_each(lambda each: self._reread(identity, *each), doubtful, concurrency)

    def _reread(self, identity: str, key: str, noted: str) -> None:
        self.ctx.check()
        if identity == SCRATCH:
            entry = self._workload.scratch.get(key, slice(len(noted)))
            if scratch.checksum_in(entry.data) != noted:
                raise _DiffersError
            return self.ctx.saw(SCRATCH, {key: entry.version}, {key: noted})
        # In a rechunk, many tasks depend on one object.
        name = self._run, self._workload.operation.fingerprint, identity, key, noted
        try:
            found = _rereads[name]
        except KeyError:
            is_same = self._workload.operation.volumes[identity].reread(key, noted, own := self.ctx.helper())
            self.ctx.count("bytes_read", own.counts["bytes_read"])
            if len(_rereads) >= _MOST_REMEMBERED:
                _rereads.clear()
            found = _rereads[name] = (own.seen[identity], own.checksums[identity]) if is_same else None
        if found is None:
            raise _DiffersError
        return self.ctx.saw(identity, *found)

    def _stamps(self, name: str, stamps: dict[str, Stamp]) -> dict[str, Stamp]:
        workload = self._workload
        if (identity := workload.identities.get(name)) is None:
            raise _DiffersError
        recorded = {key: stamp.version for key, stamp in stamps.items()}
        present = receipts.present_versions(workload, identity, recorded, self._need_scratch)
        doubtful = [key for key in recorded if present[key] != recorded[key]]
        if any(present[key] == ABSENT or stamps[key].checksum is None for key in doubtful):
            raise _DiffersError
        target = next((each for each in workload.operation.outputs if each.identity == identity), None)
        store, renewed = target.objects if target else workload.scratch, dict(stamps)

        def compare(key: str) -> None:
            self.ctx.check()
            # Another size spares reading it.
            if (size := stamps[key].size) is not None and store.head(key).size != size:
                raise _DiffersError
            entry = store.get(key)
            self.ctx.count("bytes_read", len(entry.data) if target else 0)
            if not entry.version or checksum(entry.data) != stamps[key].checksum:
                raise _DiffersError
            renewed[key] = stamps[key]._replace(version=entry.version)

        size = target.object_bytes if target else workload.operation.budget
        for_each(compare, doubtful, self.ctx.concurrency(store.read_concurrency, len(doubtful), size))
        return renewed


def renewed(
    workload: Workload, task: Task, receipt: Receipt, claim: Claim, ctx: IOContext, need_scratch: bool
) -> Receipt | None:
    """The receipt with the present versions, if all that the task read and wrote has the content that it had."""
    comparison = Comparison(workload, receipt, claim.run, ctx, need_scratch)
    is_same_plan = receipts.is_signed(workload, task, receipt)
    if (
        workload.operation.in_place
        or not comparison.is_for(task)
        or not comparison.has_inputs(is_same_plan=is_same_plan)
    ):
        return None
    if (outputs := comparison.outputs()) is None:
        return None
    made = receipts.made(workload, task, claim, ctx, outputs, receipt.figures, receipt.context)
    if made.general and not receipt.general:  # It lists no ids, so it is good for this very mapping alone.
        made = replace(made, general="", portable="")
    return replace(made, first_seal=receipt.seal, built_on=receipt.built_on)


def files_checksum(workload: Workload, versions: Mapping[str, Version]) -> str:
    """One checksum of all the files of `depends_on`, if they are still at these versions and within the limits."""
    if not versions:
        return UNKNOWN
    with _files_lock:
        if (name := digest(dict(versions))) not in _files:
            found = _checksum_of(workload.operation.files)
            if len(_files) >= _MOST_REMEMBERED:
                _files.clear()
            _files[name] = found if workload.file_versions() == versions else UNKNOWN
        return _files[name]


def _checksum_of(files: tuple[Store, ...]) -> str:
    listed = ((number, key) for number, file in enumerate(files) for key, _ in file.walk())
    keys = sorted(itertools.islice(listed, MOST_FILES + 1))
    if len(keys) > MOST_FILES or sum(sizes := [files[n].head(key).size for n, key in keys]) > MOST_FILE_BYTES:
        return UNKNOWN

    def pieces(file: Store, key: str, size: int) -> Iterator[bytes]:
        return (file.get(key, slice(at, at + _PIECE_BYTES)).data for at in range(0, size, _PIECE_BYTES))

    return digest(
        [(n, key, checksum_of_parts(pieces(files[n], key, size))) for (n, key), size in zip(keys, sizes, strict=True)]
    )
