"""Reads part of a shard: its index, then ranges of its chunks, all at one version."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from arrayflow.array.io_context import IOContext
from arrayflow.array.objects import Mapper, StoredObject
from arrayflow.array.strips import Strip
from arrayflow.errors import ConflictError, NotFoundError
from arrayflow.identity.encoding import checksum
from arrayflow.stores import ABSENT, Buffer, Store, Version, retry

# Chunks that are at most _GAP bytes apart are fetched in one request, of up to RUN_BYTES.
_GAP, RUN_BYTES = 2**16, 2**22

Group = list[tuple[Sequence[int], Strip]]


class _AbsentError(NotFoundError):
    pass


class _Shard:
    """Fetches byte ranges of one shard, and fails if they are not all of the version that the first request saw."""

    def __init__(self, store: Store, key: str, ctx: IOContext) -> None:
        self._store, self._key, self._ctx = store, key, ctx
        self.version, self.checksums = ABSENT, list[str]()

    def fetch(self, span: slice) -> tuple[Buffer, int]:
        entry = self._store.get(self._key, span)
        self._ctx.count("bytes_read", len(entry.data))
        if self.version and entry.version != self.version:
            raise ConflictError(f"{self._store.locate(self._key)} was replaced between its index and its chunks")
        if not entry.version:
            raise _AbsentError
        self.version = entry.version
        if self._ctx.takes_checksums:
            self.checksums.append(part_checksum(span, entry.data))
        return entry.data, entry.size


def part_checksum(span: slice, data: Buffer) -> str:
    return f"{'' if span.start is None else span.start}:{'' if span.stop is None else span.stop}={checksum(data)}"


def span_of(noted: str) -> slice | None:
    """The byte range that a `part_checksum` covers, or None for the checksum of a whole object."""
    span, is_part, _ = noted.partition("=")
    return slice(*(int(end) if end else None for end in span.split(":"))) if is_part else None


def read_shard(
    store: Store, key: str, stored: StoredObject, out: NDArray[Any], ctx: IOContext, each: Mapper
) -> tuple[Version, list[str]]:
    """Read the pieces of a shard into `out`. Returns its version, and the checksums of the ranges that were read."""

    def read_group(shard: _Shard, spans: dict[int, slice], group: Group) -> None:
        chunks: dict[int, Buffer] = {}
        for run in _runs(spans, (number for numbers, _ in group for number in numbers if number in spans)):
            start = spans[run[0]].start
            data = memoryview(shard.fetch(slice(start, max(spans[number].stop for number in run)))[0])
            chunks.update((number, data[spans[number].start - start : spans[number].stop - start]) for number in run)
        stored.decode(chunks, out, group)

    strips = stored.strips()
    for _ in retry.attempts():
        shard, spans = _Shard(store, key, ctx), {}
        try:
            with suppress(_AbsentError):
                spans = stored.spans(shard.fetch, [number for numbers, _ in strips for number in numbers])
            list(each(functools.partial(read_group, shard, spans), _groups(spans, strips)))
        except ConflictError:
            ctx.count("conflicts")
        else:
            return shard.version, sorted(shard.checksums)
    raise ConflictError(f"{stored.url} kept changing while it was read; read it when writers pause")


def _groups(spans: dict[int, slice], strips: Group) -> list[Group]:
    """The strips, joined where they follow each other in the shard."""
    by_start = operator.attrgetter("start")
    placed = [(sorted((spans[n] for n in each[0] if n in spans), key=by_start), each) for each in strips]
    groups: list[Group] = []
    end = size = 0
    for found, strip in sorted(placed, key=lambda each: each[0][0].start if each[0] else -1):
        gap = found[0].start - end if found else 0
        more = sum(span.stop - span.start for span in found)
        if not groups or gap > _GAP or size + max(gap, 0) + more > RUN_BYTES:
            groups.append([])
            size = gap = 0
        groups[-1].append(strip)
        end, size = found[-1].stop if found else end, size + max(gap, 0) + more
    return groups


def _runs(spans: dict[int, slice], wanted: Iterable[int]) -> list[list[int]]:
    """The wanted chunks in groups that are each worth one request."""
    runs: list[list[int]] = []
    for number in sorted(wanted, key=lambda n: spans[n].start):
        span = spans[number]
        near = runs and span.start - spans[runs[-1][-1]].stop <= _GAP
        if near and span.stop - spans[runs[-1][0]].start <= RUN_BYTES:
            runs[-1].append(number)
        else:
            runs.append([number])
    return runs
