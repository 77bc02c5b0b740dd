"""Writes that are staged, and then committed together if what they were made from is unchanged."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.commit import require_conditions
from arrayflow.array.editing import object_cell
from arrayflow.array.io_context import IOContext
from arrayflow.array.patches import Edit, Patch, as_slices
from arrayflow.array.stored import StoredVolume
from arrayflow.array.strips import pieces
from arrayflow.array.view import View
from arrayflow.array.volume import Change, Order, Sink, Volume
from arrayflow.errors import ConfigError, ConflictError, UnwritableError
from arrayflow.geometry import Index, Ranges


def transaction(*, atomic: bool = False) -> Transaction:
    """Start a transaction, which is atomic for each stored object (a chunk or a shard), but not across objects.

    Use it in a `with` block, on `array.with_transaction(txn)`. Until the block ends, its writes are seen only through
    the transaction, and an exception drops them. At the end each object is written once. If anything that the
    transaction read has changed by then, it raises ConflictError.

    Args:
        atomic: Whether to refuse a write to a second stored object, since no store can commit two as one.

    Returns:
        An open Transaction.

    Example:
        >>> counts = af.create("counts.zarr", 2, dtype="int32", fill_value=10)
        >>> with af.transaction(atomic=True) as txn:
        ...     staged = counts.with_transaction(txn)
        ...     staged[0] = staged[0].read() - 3
        ...     staged[1] = staged[1].read() + 3
        >>> counts.read().tolist()
        [7, 13]
    """
    return Transaction(atomic)


class Transaction:
    """Writes that wait in memory until they are committed. Get one from `af.transaction`.

    It is atomic for each stored object, but not across objects. As a context manager it commits at the end of the
    block, or aborts on an exception.

    Example:
        >>> a = af.create("a.zarr", 2, dtype="uint8")
        >>> kept, dropped = af.transaction(), af.transaction()
        >>> a.with_transaction(kept)[0] = 1
        >>> a.with_transaction(dropped)[1] = 2
        >>> kept.commit()
        >>> dropped.abort()
        >>> a.read().tolist()
        [1, 0]
    """

    def __init__(self, atomic: bool) -> None:
        self._atomic, self._is_open, self._lock = atomic, True, threading.RLock()
        self._read = IOContext()
        self._refusal: UnwritableError | None = None
        self._volumes: dict[str, Volume] = {}  # This and `_edits` are keyed by the volume's identity.
        self._edits: dict[str, dict[Index, list[Edit]]] = {}
        self._objects: set[str] = set()

    def commit(self) -> None:
        """Store the writes and end the transaction, as the end of a `with` block does.

        Raises:
            ConflictError: An object has changed since the transaction read it.
        """
        with self._lock:
            self._check_open()
            staged, self._edits, self._is_open = self._edits, {}, False
        if self._refusal:
            raise self._refusal
        for identity, seen in self._read.seen.items():
            volume = self._volumes[identity]
            for key, version in volume.versions(seen).items():
                if version != seen[key]:
                    if volume.cache:
                        volume.cache._doubt(volume)
                    name = f"{volume.url}/{key}".rstrip("/")
                    raise ConflictError(
                        f"{name} changed after the transaction read it; nothing was written, so repeat it"
                    )
        ctx = IOContext()
        try:
            for identity, chunks in staged.items():
                stored, edits = self._volumes[identity], (edit for own in chunks.values() for edit in own)
                assert isinstance(stored, StoredVolume)
                stored.apply(edits, ctx, read=self._read.seen[identity])
        except Exception as error:
            done = sum(map(len, ctx.stored.values()))
            error.add_note(f"The transaction had committed {done} of its {len(self._objects)} stored objects.")
            raise

    def abort(self) -> None:
        """Drop the writes and end the transaction."""
        with self._lock:
            self._edits, self._is_open = {}, False

    def __enter__(self) -> Transaction:
        self._check_open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.abort()
        elif self._is_open:
            self.commit()

    def __reduce__(self) -> NoReturn:
        raise ConfigError("a transaction stays in its process; send the array without it")

    def _check_open(self) -> None:
        if not self._is_open:
            raise ConfigError("this transaction has ended; use the array without it, or start another")


def bound(view: View, transaction: Transaction | None) -> View:
    """The same view, reading and writing through `transaction`, or through no transaction if that is None."""
    volume = view.volume.plain if isinstance(view.volume, Staged) else view.volume
    if volume.inputs and not volume.is_computed:
        volume = copy.copy(volume)
        volume.inputs = tuple(bound(each, transaction) for each in volume.inputs)
    elif transaction is not None:
        volume = Staged(volume, transaction)
    return replace(view, volume=volume)


def is_bound(view: View) -> bool:
    return any(isinstance(base.volume, Staged) for base in view.bases)


class Staged(Volume):
    """A volume as a transaction sees it."""

    def __init__(self, volume: Volume, transaction: Transaction) -> None:
        transaction._check_open()
        self.plain, self._transaction = volume, transaction
        self.spec, self.url, self.identity, self.store = volume.spec, volume.url, volume.identity, volume.store
        if transaction._volumes.setdefault(self.identity, volume).encoding != volume.encoding:
            raise ConfigError(
                f"the transaction has {self.url} through a handle that reads it differently; use that one"
            )

    @property
    def described_by(self) -> Volume:
        return self.plain

    @property
    def order(self) -> Order:
        return self.plain.order

    @property
    def read_overhead(self) -> int:
        return self.plain.read_overhead

    def load(self, ranges: Ranges, out: NDArray[Any], ctx: IOContext) -> None:
        transaction, volume = self._transaction, self.plain
        with transaction._lock:
            transaction._check_open()
            staged = transaction._edits.get(self.identity)
            if not staged or not isinstance(volume, StoredVolume):
                return volume.read(ranges, out, transaction._read)
            layout, inner = volume.layout, volume.layout.turned(ranges)
            parts = [(piece, staged.get(piece.cell, [])) for piece in pieces(inner, layout.inner.chunks)[1]]
            # What the transaction has written itself is not read, and so cannot conflict.
            unknown = [piece for piece, edits in parts if not _sets_all(edits, piece.ranges, layout.inner.chunks)]
            if len(unknown) == len(parts):
                volume.read(ranges, out, transaction._read)
            for piece in unknown if len(unknown) < len(parts) else ():
                places = layout.turned(piece.places[:-1])
                volume.read(tuple(map(range.__getitem__, ranges, places)), out[places], transaction._read)
            for piece, edits in parts:
                if edits:
                    chunk, own = np.zeros(layout.inner.chunks, out.dtype), volume.turned(out)[piece.places]
                    chunk[as_slices(piece.ranges)] = own
                    for edit in edits:
                        edit.apply(chunk[as_slices(edit.ranges)])
                    own[...] = chunk[as_slices(piece.ranges)]
            return None

    def check_writable(self) -> None:
        self._transaction._check_open()
        self.plain.check_writable()

    def edits(self, ranges: Ranges, patch: Patch) -> Iterator[tuple[Sink, Edit]]:
        return ((self, edit) for _, edit in self.plain.edits(ranges, patch))

    def apply(self, edits: Iterable[Edit], ctx: IOContext) -> None:
        transaction, volume, edits = self._transaction, self.plain, list(edits)
        assert isinstance(volume, StoredVolume)
        require_conditions(volume.store, "a transaction", "write without one")
        cells = {object_cell(volume.layout, edit.cell) for edit in edits}
        urls = {volume.store.locate(volume.layout.key(cell)) for cell in cells}
        with transaction._lock:
            transaction._check_open()
            if transaction._atomic and len(both := sorted(transaction._objects | urls)) > 1:
                # Other parts of this write may be staged already, so nothing may be committed.
                transaction._refusal = UnwritableError(
                    f"atomic=True cannot cover both {both[0]} and {both[1]}, since a store commits one object at a "
                    "time; keep the writes in one chunk or shard, or leave atomic out"
                )
                raise transaction._refusal
            transaction._objects |= urls
            transaction._volumes[self.identity] = volume
            staged = transaction._edits.setdefault(self.identity, {})
            for edit in edits:
                if edit.replaces:
                    staged.pop(edit.cell, None)
                staged.setdefault(edit.cell, []).append(edit)

    def update(self, ranges: Ranges, change: Change, token: str, ctx: IOContext) -> None:
        changed = np.empty(tuple(map(len, ranges)), self.spec.dtype)
        with self._transaction._lock:
            self.load(ranges, changed, ctx)
            for piece in pieces(ranges, self.spec.object_shape)[1]:
                changed[piece.places] = change(piece.places[:-1], changed[piece.places])
            self.write(ranges, changed, ctx)


def _sets_all(edits: list[Edit], ranges: Ranges, chunk: Index) -> bool:
    if not (dense := [edit for edit in edits if edit.is_dense]):
        return False
    written = np.zeros(chunk, bool)
    for edit in dense:
        written[as_slices(edit.ranges)] = True
    return bool(written[as_slices(ranges)].all())
