"""Reads and writes **tracks**. A column has one track for its samples, and hidden ones for shapes and thumbnails."""

from __future__ import annotations

import itertools
import os
import secrets
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from arrayflow.samples import chunks
from arrayflow.samples.chunks import START, STOP, Sample
from arrayflow.samples.index import COUNT, END, FIRST, ROW, SERIAL, WRITER, Index, chunk_key, joined
from arrayflow.samples.objects import Objects
from arrayflow.stores.concurrency import each_result, for_each

Rows = NDArray[np.int64]

_GAP_BYTES = 2**15  # A gap of up to this size between two samples is read and dropped, to spare a request.


def fetch(indexes: Sequence[Index], rows: Rows, objects: Objects) -> list[list[Sample | None]]:
    """For each index, the samples of the rows, which may come in any order."""
    order, concurrency = np.argsort(rows, kind="stable"), objects.store.read_concurrency
    found: list[list[Sample | None]] = [[None] * len(rows) for _ in indexes]
    wanted = []
    for samples, runs in zip(
        found,
        each_result(lambda each: each.locate(rows[order], objects), indexes, min(concurrency, len(indexes))),
        strict=True,
    ):
        by_chunk = np.lexsort((runs[:, FIRST], runs[:, SERIAL], runs[:, WRITER]))
        for part in np.split(by_chunk, np.flatnonzero(np.diff(runs[by_chunk, WRITER:FIRST], axis=0).any(1)) + 1):
            if len(part) and runs[part[0], WRITER]:
                wanted.append(
                    (chunk_key(*runs[part[0], WRITER:FIRST].tolist()), runs[part, FIRST], order[part], samples)
                )

    def ranges(number: int) -> list[tuple[int, chunks.Header, Rows]]:
        key, numbers, places, _ = wanted[number]
        if numbers[-1] >= len(header := objects.header(key)):
            raise chunks.damaged(objects.store.locate(key))
        entries = header[numbers]
        cuts = np.flatnonzero(entries[1:, START] - entries[:-1, STOP] > _GAP_BYTES) + 1
        return list(zip(itertools.repeat(number), np.split(entries, cuts), np.split(places, cuts)))

    def read(item: tuple[int, chunks.Header, Rows]) -> None:
        (key, _, _, samples), entries = wanted[item[0]], item[1].tolist()
        start, stop, url = entries[0][START], entries[-1][STOP], objects.store.locate(key)
        data = objects.read(key, start, stop) if start < stop else b""
        for entry, place in zip(entries, item[2].tolist(), strict=True):
            samples[place] = chunks.sample_of(entry, data[entry[START] - start : entry[STOP] - start], url)

    reads = list(itertools.chain(*each_result(ranges, range(len(wanted)), min(concurrency, len(wanted)))))
    for_each(read, reads, min(concurrency, len(reads)))
    return found


class Track:
    """Collects samples until they fill a chunk. The chunk is written at once, but is visible only after a commit."""

    def __init__(self, index: Index, objects: Objects, sizes: tuple[int, int]) -> None:
        self.index, self._objects, self._sizes = index, objects, sizes
        self.waiting: dict[int, Sample | None] = {}
        self._bytes, self._writer, self._serial, self._process = 0, 0, 0, 0

    def make_room(self, sample: Sample | None) -> None:
        if (
            self._bytes + (len(sample.data) if sample else 0) > self._sizes[1]
            or len(self.waiting) >= chunks.MOST_SAMPLES
        ):
            self.flush()

    def put(self, row: int, sample: Sample | None) -> None:
        """Add a sample to those that wait. This cannot fail, so a row goes into all of its tracks or into none."""
        replaced, self.waiting[row] = self.waiting.get(row), sample
        self._bytes += (len(sample.data) if sample else 0) - (len(replaced.data) if replaced else 0)

    def flush(self) -> None:
        if not self.waiting:
            return
        if self._process != os.getpid():  # A forked child must not write chunks under its parent's writer id.
            self._writer, self._process = secrets.randbelow(END - 1) + 1, os.getpid()
        rows, self._serial = sorted(self.waiting), self._serial + 1
        present = np.array([self.waiting[row] is not None for row in rows])
        if present.any():
            samples = [sample for row in rows if (sample := self.waiting[row])]
            self._objects.put(chunk_key(self._writer, self._serial), chunks.pack(samples))
        runs = np.zeros((len(rows), 5), np.int64)
        runs[:, ROW], runs[:, COUNT], runs[:, FIRST] = rows, 1, np.cumsum(present) - 1
        runs[present, WRITER], runs[present, SERIAL] = self._writer, self._serial
        self.index, self.waiting, self._bytes = self.index.changed(joined(runs), self._objects), {}, 0

    def compact(self) -> None:
        """Rewrite each stretch of two or more runs whose chunks are small or partly replaced."""
        self.flush()
        old = self.index
        for is_good, stretch in itertools.groupby(self._judged(old), lambda each: each[0]):
            runs = [] if is_good else [run for _, run in stretch]
            for run in runs if len(runs) > 1 else ():
                rows = np.arange(run[ROW], run[ROW] + run[COUNT])
                for row, sample in zip(rows.tolist(), fetch([old], rows, self._objects)[0], strict=True):
                    self.make_room(sample)
                    self.put(row, sample)
            self.flush()

    def _judged(self, index: Index) -> Iterator[tuple[bool, list[int]]]:
        def judge(run: list[int]) -> tuple[bool, list[int]]:
            header = self._objects.header(chunk_key(run[WRITER], run[SERIAL]))
            is_full = header[-1, STOP] - header[0, START] >= self._sizes[0] or len(header) == chunks.MOST_SAMPLES
            return bool(is_full and run[COUNT] == len(header)), run

        for runs in index.between(0, END, self._objects):
            yield from each_result(judge, runs.tolist(), self._objects.store.read_concurrency)
