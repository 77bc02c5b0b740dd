"""How an append takes effect as a whole, whatever crashes and whoever else appends.

Tasks write past the ends of the arrays, where no reader looks. The journal, in the coordinate's array, names the one
append that may then commit: the last to have claimed the arrays and found the coordinate as it expected. To commit,
that one puts the new coordinate into the journal. From there anyone can finish the job, which is to write the
coordinate, lengthen the arrays and update the consolidated metadata.
"""

from __future__ import annotations

import base64
import copy
import functools
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array import consolidation
from arrayflow.array.attributes import edit_attributes
from arrayflow.array.commit import commit, edit_document, require_conditions
from arrayflow.array.io_context import IOContext
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.array.volume import Volume
from arrayflow.datasets.dataset import Dataset, Variable, described
from arrayflow.datasets.opening import JOURNAL, open_variable
from arrayflow.errors import ConflictError, CorruptDataError
from arrayflow.formats.conventions import FILL
from arrayflow.formats.documents import Document, dump_document, read_document
from arrayflow.formats.layout import parsing
from arrayflow.formats.nodes import new_array, read_node
from arrayflow.formats.zarr import fills
from arrayflow.geometry import Index
from arrayflow.identity.encoding import checksum, digest
from arrayflow.ops.group import Group
from arrayflow.runtime import scratch
from arrayflow.runtime.bundle import Bundle
from arrayflow.stores import Store
from arrayflow.stores.concurrency import for_each

VERSION = 1


class Growing(StoredVolume):
    """An array with the shape that it is going to have."""

    @classmethod
    def of(cls, volume: Volume, shape: Index) -> Growing:
        assert isinstance(volume, StoredVolume)
        layout = copy.copy(volume.layout)
        layout.spec = replace(layout.spec, shape=shape)
        vars(layout).pop("inner", None)
        return cls(volume.store, layout, writable=True)

    def stored_shape(self) -> Index:
        return tuple(map(max, super().stored_shape(), self.spec.shape))


class Appending(Bundle):
    extents: dict[str, Document]  # the attributes to change, from `placing.new_extents`

    def __init__(self, store: Store, format: str, dim: str, creation: Group | None) -> None:
        require_conditions(store, "an append", "copy the whole dataset instead")
        super().__init__("append", store)
        self._format, self._dim, self._creation = format, dim, creation

    def expect(self, before: Mapping[str, Variable], after: Mapping[str, Variable], length: int) -> None:
        """Note the coordinate and the other times, as they are and as they are going to be."""
        self._names, self._length = list(after), length
        self._before, self._after = _state(before, self._dim), _state(after, self._dim)
        values = {name: _portable(variable.read()) for name, variable in after.items()}
        self._commit = {
            "length": length,
            "values": base64.b64encode(scratch.pack(values, None)).decode(),
            "variables": {name: _change(before[name], after[name], self._dim) for name in after},
        }

    def prepare(self) -> None:
        if self._creation and not self._is_created():
            self._creation.prepare()
            written = {operation.member for operation in self.operations if operation.targets[0].documents}
            empty = [target for name, target in self._creation.arrays.items() if name not in written]
            for_each(lambda target: target.prepare(), empty, self.store.read_concurrency)
        _finish_commit(self.store, self._dim, self._format)

    def begin(self) -> None:
        def reserve(journal: Document) -> None:
            if _checked(journal, self.store).get("commit") or not (self._is_at(self._before) or self._is_done()):
                raise self._overtaken()
            if self._before != self._after and journal.get("owner") != self._owner and not self._is_done():
                # The serial keeps the journal from ever returning to earlier bytes, which S3 would not notice.
                journal.update(version=VERSION, owner=self._owner, serial=journal.get("serial", 0) + 1)

        _edit_journal(self.store, self._dim, reserve)

    def finish(self) -> None:
        if self._creation and not self._is_created():
            self._creation.finish()

        def decide(journal: Document) -> None:
            if journal.get("owner") == self._owner:
                growing = [name for name, variable in self.output.variables.items() if self._dim in variable.dims]
                journal["commit"] = json.loads(dump_document({**self._commit, "growing": growing}))
            elif not self._is_done():
                raise self._overtaken()

        _edit_journal(self.store, self._dim, decide)
        for path, changes in self.extents.items():
            edit_attributes(self.store.child(path), self._format, functools.partial(_revise, changes))
        if self.extents:
            consolidation.refresh(self.store, self._format, list(filter(None, self.extents)), complete=False)
        _finish_commit(self.store, self._dim, self._format)

    @functools.cached_property
    def _owner(self) -> str:
        """Twins share it."""
        growing = [each.fingerprint for each in self.operations if each.targets[0].documents is None]
        return digest(self._before, self._after, growing)

    def _is_created(self) -> bool:
        return read_node(self.store, self._format) is not None and bool(consolidation.listed(self.store, self._format))

    def _is_at(self, state: str, length: int | None = None) -> bool:
        return _state({name: open_variable(self.store.child(name)) for name in self._names}, self._dim, length) == state

    def _is_done(self) -> bool:
        return self._is_at(self._after, self._length)

    def _overtaken(self) -> ConflictError:
        return ConflictError(f"another append to {self.store.url} got in between; run this one again")


def _revise(changes: Document, attributes: Document) -> None:
    for name, value in changes.items():
        attributes.pop(name, None)
        attributes.update({} if value is None else {name: value})


def as_committed(dataset: Dataset, store: Store, dim: str) -> Dataset:
    """The dataset as it will be once a commit that was interrupted has been finished."""
    pending = _checked(read_document(store.child(dim), JOURNAL) or {}, store).get("commit")
    if not pending:
        return dataset
    variables = dict(dataset.variables)
    with parsing(store.child(dim).locate(JOURNAL)):
        for name in pending["growing"]:
            stored = variables[name]
            view = View.of(Growing.of(stored.view.volume, tuple((stored.sizes | {dim: pending["length"]}).values())))
            variables[name] = replace(stored, view=view)
        for name, values in _values(pending, variables).items():
            attrs = pending["variables"][name]["attrs"] or variables[name].attrs
            variables[name] = Variable.holding(variables[name].dims, values, attrs)
    return described(dataset.url, variables, dataset.attrs, format=dataset.format)


def _finish_commit(store: Store, dim: str, format: str) -> None:
    journal = _checked(read_document(store.child(dim), JOURNAL) or {}, store)
    if not (pending := journal.get("commit")):
        return
    variables = {name: open_variable(store.child(name)) for name in pending["growing"]}
    for name, values in _values(pending, variables).items():
        if read_document(store.child(dim), JOURNAL) != journal:  # Someone else has finished it, and may have gone on.
            return
        _write(variables[name], values, dim, **pending["variables"][name])

    def lengthen(name: str) -> None:
        axis, volume = variables[name].dims.index(dim), variables[name].view.volume
        assert isinstance(volume, StoredVolume)

        def grow(metadata: Document) -> None:
            metadata["shape"][axis] = max(metadata["shape"][axis], pending["length"])

        edit_document(volume.store, volume.layout.metadata_key, grow)

    for_each(lengthen, variables, store.read_concurrency)
    consolidation.refresh(store, format, list(variables), complete=False)
    _edit_journal(store, dim, lambda now: now == journal and now.update(owner=None, commit=None))


def _write(stored: Variable, values: NDArray[Any], dim: str, start: int, attrs: Document | None) -> None:
    """With `attrs`, the numbers have a new meaning, and the metadata is replaced."""
    volume = stored.view.volume
    assert isinstance(volume, StoredVolume)
    if attrs is not None:
        fill = np.asarray(attrs.get(FILL, 0), values.dtype)[()]
        declares = FILL in attrs or volume.spec.format != "zarr2"
        spec = replace(volume.spec, shape=values.shape, dtype=values.dtype, fill_value=fill, declares_fill=declares)
        layout, documents = new_array(spec, fills.to_zarr(spec, attrs), volume.url)
        for key, document in documents.items():
            commit(volume.store, key, dump_document(document), IOContext(threads=1))
        volume = StoredVolume(volume.store, layout, writable=True)
    view, axis = View.of(Growing.of(volume, values.shape)), stored.dims.index(dim)
    box = view.box.with_axis(axis, view.box.start[axis] + start, view.box.stop[axis])
    view.write(box, values[box.within(view.box)], IOContext())


def _change(before: Variable, after: Variable, dim: str) -> Document:
    """The first index along `dim` to write, and the attributes if the metadata has to be replaced."""
    if _meaning(before) != _meaning(after):
        return {"start": 0, "attrs": dict(after.attrs)}
    old, new = (np.moveaxis(each.read(), each.dims.index(dim), 0) for each in (before, after))
    differs = (old != new[: len(old)]).any(axis=tuple(range(1, old.ndim)))
    return {"start": int(next(iter(np.flatnonzero(differs)), len(old))), "attrs": None}


def _values(pending: Document, variables: Mapping[str, Variable]) -> dict[str, NDArray[Any]]:
    arrays = scratch.Unpacked(base64.b64decode(pending["values"]))
    return {
        name: values.astype(variables[name].view.dtype) if variables[name].is_text else values
        for name, values in arrays.items()
    }


def _state(variables: Mapping[str, Variable], dim: str, length: int | None = None) -> str:
    parts: Iterable[object] = (
        (
            name,
            _meaning(each),
            checksum(_portable(np.moveaxis(each.read(), each.dims.index(dim), 0)[:length]).tobytes()),
        )
        for name, each in sorted(variables.items())
    )
    return digest(*parts)


def _meaning(variable: Variable) -> tuple[str, ...]:
    return str(variable.view.dtype), str(variable.attrs.get("units"))


def _portable(values: NDArray[Any]) -> NDArray[Any]:
    return np.array(values.tolist()).reshape(values.shape) if values.dtype.hasobject else values


def _edit_journal(store: Store, dim: str, edit: Any) -> None:
    edit_document(store.child(dim), JOURNAL, edit)


def _checked(journal: Document, store: Store) -> Document:
    if journal.get("version", VERSION) != VERSION:
        raise CorruptDataError(f"a newer arrayflow has appended to {store.url}; upgrade arrayflow")
    return journal
