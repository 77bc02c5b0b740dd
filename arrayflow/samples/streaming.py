"""Rows that are fetched and decoded ahead of their use."""

from __future__ import annotations

import itertools
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from arrayflow.errors import ConfigError, require
from arrayflow.geometry.axes import whole_numbers
from arrayflow.geometry.sizes import parse_bytes
from arrayflow.samples.chunks import Sample
from arrayflow.samples.encoding import Codec, room_for
from arrayflow.samples.history import Commit
from arrayflow.samples.ordering import Ordering
from arrayflow.samples.schema import DATA
from arrayflow.samples.tracks import Rows, fetch
from arrayflow.stores.concurrency import cores

T = TypeVar("T")
R = TypeVar("R")
Row = tuple[Sample | None, ...]

_PIECE_BYTES, _PLAIN_WINDOW_BYTES = 2**19, 2**25
_CELL_BYTES = 200  # that Python takes for a sample, beside its bytes
_LEAST_PIECES, _MOST_DECODED = 64, 32  # in a window, and the rows that a thread decodes at a time


class _Part(NamedTuple):
    """The rows that one thread decodes at a time, and their place among the `total` that `out` has room for."""

    out: dict[str, Any]
    total: int
    start: int
    rows: list[Row]


class Stream:
    """An iterable of rows or batches, from `Table.stream`. It is also a PyTorch `IterableDataset`.

    Each iteration starts from the beginning, in the same order. `len` gives the number of rows or batches.

    Example:
        >>> table = af.samples.create("cells", {"image": "image"})
        >>> table.extend({"image": np.ones((8, 8), "uint8")} for _ in range(5))
        >>> stream = table.stream(shuffle=True, batch=2, drop_last=True)
        >>> len(stream), [batch["image"].shape for batch in stream]
        (2, [(2, 8, 8), (2, 8, 8)])
    """

    def __init__(
        self,
        commit: Commit,
        codec: Codec,
        names: list[str],
        order: Rows | None,
        *,
        shuffle: bool,
        seed: int,
        rank: int,
        world: int,
        batch: int | None,
        drop_last: bool,
        start: int,
        buffer: int | str,
    ) -> None:
        self._seed, rank, world, self._start = whole_numbers(
            "seed, rank, world and start", [seed, rank, world, start], 0
        )
        if rank >= world:
            raise ConfigError(f"rank={rank} of world={world} does not exist; ranks count from 0")
        self._columns, self._codec = {name: commit._columns[name] for name in names}, codec
        self._order, self._shuffle = order, shuffle
        self._batch = None if batch is None else whole_numbers("batch", [batch], 1)[0]
        # Count the bytes of all columns, so that the order does not depend on which columns are read.
        self._row_bytes = 1 + sum(each.size // max(commit.rows, 1) + _CELL_BYTES for each in commit._columns.values())
        self._window_bytes = parse_bytes("buffer", buffer) // 2
        self._count = commit.rows if order is None else len(order)
        self._share = self._ordering.share(rank, world)
        if drop_last:
            self._share = self._share[: self._count // world // (self._batch or 1) * (self._batch or 1)]
        if "torch" in sys.modules:
            self.pytorch()

    def pytorch(self) -> Stream:
        """Register the stream with PyTorch as an `IterableDataset`, and return it.

        This is needed only if torch was imported after the stream was made.
        """
        require("torch.utils.data", "frameworks", "A PyTorch dataset").IterableDataset.register(Stream)
        return self

    def __len__(self) -> int:
        return -(-len(self._share[self._start :]) // (self._batch or 1))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        loader = sys.modules.get("torch.utils.data")
        info = loader and loader.get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        unit, start = self._batch or 1, min(self._start, len(self._share))
        if self._shuffle and workers > 1 and start % unit and start < len(self._share):
            raise ConfigError(f"start={start} is inside a batch of {unit}; with several workers, give a multiple of it")
        windows = self._ordering.windows(self._share, unit, worker, workers, start) if len(self) else iter(())
        fetched = itertools.chain.from_iterable(_ahead(self._fetch, windows, 1, 1))
        threads = min(cores() // workers, 16)
        parts = self._parts(fetched, min(2**22, self._window_bytes // (4 * max(threads, 1))))
        for part in _ahead(self._decode, parts, threads, 2 * threads) if threads > 1 else map(self._decode, parts):
            if self._batch is None:
                yield from ({name: part.out[name][n] for name in part.out} for n in range(len(part.rows)))
            elif part.start + len(part.rows) == part.total:
                yield part.out

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "torch" in sys.modules:
            self.pytorch()

    @property
    def _ordering(self) -> Ordering:
        size = self._window_bytes if self._shuffle else min(self._window_bytes, _PLAIN_WINDOW_BYTES)
        window = max(size // self._row_bytes, 1)
        piece = max(min(_PIECE_BYTES // self._row_bytes, min(window, self._count) // _LEAST_PIECES), 1)
        return Ordering(self._count, piece, window, self._seed if self._shuffle else None)

    def _fetch(self, places: Rows) -> Iterator[Row]:
        rows = places if self._order is None else self._order[places]
        found = fetch([each.indexes[DATA] for each in self._columns.values()], rows, self._codec.objects)
        waiting = deque(zip(*found, strict=True) if found else [()] * len(rows))
        return (waiting.popleft() for _ in range(len(waiting)))  # A window shrinks as it is used.

    def _parts(self, rows: Iterator[Row], most: int) -> Iterator[_Part]:
        """Samples are decoded straight into their batch, which spares a copy of each."""
        if self._batch is None:
            for group in self._grouped(rows, most):
                yield _Part({name: [None] * len(group) for name in self._columns}, len(group), 0, group)
            return
        while batch := list(itertools.islice(rows, self._batch)):
            columns = zip(self._columns.items(), zip(*batch, strict=True), strict=True)
            out, start = {name: room_for(samples, each.field.dtype) for (name, each), samples in columns}, 0
            for group in self._grouped(batch, most):
                yield _Part(out, len(batch), start, group)
                start += len(group)

    def _grouped(self, rows: Iterable[Row], most: int) -> Iterator[list[Row]]:
        """Group rows for the decoding threads, up to about `most` bytes of decoded samples in each group."""
        itemsizes = [np.dtype(each.field.dtype).itemsize for each in self._columns.values()]
        group, size = list[Row](), 0
        for row in rows:
            group.append(row)
            for sample, itemsize in zip(row, itemsizes, strict=True):
                size += max(math.prod(sample.shape) * itemsize, len(sample.data)) if sample else 0
            if size >= most or len(group) == _MOST_DECODED:
                yield group
                group, size = [], 0
        if group:
            yield group

    def _decode(self, part: _Part) -> _Part:
        for (name, column), samples in zip(self._columns.items(), zip(*part.rows, strict=True), strict=True):
            self._codec.decode_into(part.out[name], part.start, samples, column.field.dtype)
        return part


def _ahead(work: Callable[[T], R], items: Iterable[T], threads: int, depth: int) -> Iterator[R]:
    """Like `map`, with up to `depth` results under way beside the one in use."""
    pool, waiting = ThreadPoolExecutor(threads, "arrayflow-stream"), deque[Future[R]]()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > depth:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
