"""Maps rows to chunks. An index has a **run** for each stretch of rows that lie together in one chunk.

An index is an immutable list of pages. So a commit writes only the pages that have changed, and a reader fetches only
the pages that it needs.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.formats.bytecodecs import Zstd
from arrayflow.identity.encoding import checksum
from arrayflow.samples.chunks import damaged, shuffled, unshuffled
from arrayflow.samples.objects import Objects

Runs = NDArray[np.int64]
"""A table of runs, sorted by row. A chunk is identified by its WRITER and SERIAL. Writer 0 means empty cells."""
ROW, COUNT, WRITER, SERIAL, FIRST = range(5)

NO_RUNS: Runs = np.zeros((0, 5), np.int64)
PAGE_RUNS = 2**16
END = 2**62

_ZSTD = Zstd(3, False)


class Page(NamedTuple):
    start: int  # The page covers the rows from here to the start of the next page.
    name: str
    length: int
    runs: Runs | None = None  # held in memory until the page is stored


@dataclass(frozen=True, slots=True, eq=False)
class Index:
    pages: tuple[Page, ...] = ()

    def locate(self, rows: NDArray[np.int64], objects: Objects) -> Runs:
        """For each of the sorted `rows`, a run that covers just that row."""
        found = np.zeros((len(rows), 5), np.int64)
        ends = np.searchsorted(rows, [*(page.start for page in self.pages), END])
        for number in np.flatnonzero(np.diff(ends)):
            span = slice(ends[number], ends[number + 1])
            found[span] = _at(_runs(self.pages[number], objects), rows[span])
        return found

    def between(self, start: int, stop: int, objects: Objects) -> Iterator[Runs]:
        first = max(bisect.bisect_right(self.pages, start, key=lambda page: page.start) - 1, 0)
        return (_clipped(_runs(page, objects), start, stop) for page in self.pages[first:] if page.start < stop)

    def changed(self, new: Runs, objects: Objects) -> Index:
        """A new index, in which the `new` runs replace whatever this one has for their rows."""
        old, pages = self.pages or (Page(0, "", 0, NO_RUNS),), []
        for page, stop in zip(old, [*(page.start for page in old[1:]), END], strict=True):
            if not len(own := _clipped(new, page.start, stop)):
                pages.append(page)
                continue
            runs = _overlaid(_runs(page, objects), own)
            for at in range(0, max(len(runs), 1), PAGE_RUNS):
                part = runs[at : at + PAGE_RUNS]
                pages.append(Page(int(part[0, ROW]) if at else page.start, "", len(part), part))
        return Index(tuple(pages)) if len(new) else self

    def stored(self, objects: Objects) -> Index:
        def store(page: Page) -> Page:
            if page.runs is None:
                return page
            name = checksum(data := encode_page(page.runs))
            objects.put(f"indexes/{name}", data)
            return Page(page.start, name, page.length)

        return Index(tuple(map(store, self.pages)))

    @property
    def entry(self) -> list[Any]:
        return [page[:3] for page in self.pages]


def chunk_key(writer: int, serial: int) -> str:
    return f"chunks/{writer:016x}/{serial}"


def joined(runs: Runs) -> Runs:
    """The runs, with each pair of neighbours that continue each other merged into one."""
    before, after = runs[:-1], runs[1:]
    follows = (before[:, ROW] + before[:, COUNT] == after[:, ROW]) & (before[:, WRITER] == after[:, WRITER])
    continues = (before[:, SERIAL] == after[:, SERIAL]) & (before[:, FIRST] + before[:, COUNT] == after[:, FIRST])
    (starts,) = np.nonzero(np.concatenate([[True], ~(follows & (continues | (after[:, WRITER] == 0)))])[: len(runs)])
    found = runs[starts]
    found[:, COUNT] = np.add.reduceat(runs[:, COUNT], starts) if len(runs) else 0
    return found


def encode_page(runs: Runs) -> bytes:
    """Compress a page. Rows, writers and serials are stored as differences from the run before.

    Those differences are mostly equal, so little more than the counts takes room.
    """
    table = runs.copy()
    table[1:, ROW] -= runs[:-1, ROW] + runs[:-1, COUNT]
    table[1:, WRITER:FIRST] -= runs[:-1, WRITER:FIRST]
    return bytes(_ZSTD.encode(shuffled(table))) if len(runs) else b"\0"


def _runs(page: Page, objects: Objects) -> Runs:
    def load() -> Runs:
        if checksum(data := objects.read(key)) != page.name:
            raise damaged(objects.store.locate(key))
        runs = unshuffled(_ZSTD.decode(data, 40 * page.length, None), page.length, 5)
        runs[1:, ROW] += runs[:-1, COUNT]
        runs[:, [ROW, WRITER, SERIAL]] = runs[:, [ROW, WRITER, SERIAL]].cumsum(0)
        return runs

    key = f"indexes/{page.name}"
    return page.runs if page.runs is not None else objects.table(key, load) if page.length else NO_RUNS


def _at(runs: Runs, rows: NDArray[np.int64]) -> Runs:
    """A run of one for each row, with a count of 0 if none of `runs` has it."""
    found = np.zeros((len(rows), 5), np.int64)
    if len(runs):
        found = runs[np.maximum(np.searchsorted(runs[:, ROW], rows, side="right") - 1, 0)]
        offsets = rows - found[:, ROW]
        is_outside = (offsets < 0) | (offsets >= found[:, COUNT])
        found[:, FIRST] += offsets
        found[:, COUNT], found[is_outside] = 1, 0
    found[:, ROW] = rows
    return found


def _clipped(runs: Runs, start: int, stop: int) -> Runs:
    found = runs[(runs[:, ROW] < stop) & (runs[:, ROW] + runs[:, COUNT] > start)]
    starts, stops = np.maximum(found[:, ROW], start), np.minimum(found[:, ROW] + found[:, COUNT], stop)
    found[:, FIRST] += starts - found[:, ROW]
    found[:, ROW], found[:, COUNT] = starts, stops - starts
    return found


def _overlaid(old: Runs, new: Runs) -> Runs:
    both = np.concatenate([old, new])
    cuts = np.unique(np.concatenate([both[:, ROW], both[:, ROW] + both[:, COUNT]]))
    over = _at(new, cuts[:-1])
    runs = np.where(over[:, COUNT, None] > 0, over, _at(old, cuts[:-1]))
    runs[:, COUNT] = np.diff(cuts)
    return joined(runs[runs[:, WRITER] != 0])
