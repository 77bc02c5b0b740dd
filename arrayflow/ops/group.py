"""The Zarr group that a plan writes a dataset to. Its metadata comes last, so it opens only once it is whole."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from arrayflow.array import consolidation
from arrayflow.array.commit import edit_document
from arrayflow.array.creating import create_groups, erase, is_file
from arrayflow.errors import CorruptDataError
from arrayflow.formats.documents import Document
from arrayflow.formats.layout import MARK, PRIVATE
from arrayflow.formats.nodes import METADATA_KEYS, read_node
from arrayflow.runtime.bundle import Bundle
from arrayflow.runtime.output import refuse
from arrayflow.runtime.target import Target
from arrayflow.runtime.upgrading import is_from_first_release
from arrayflow.stores import Store
from arrayflow.stores.concurrency import each_result


class Group(Bundle):
    def __init__(self, name: str, store: Store, format: str, overwrite: bool) -> None:
        super().__init__(name, store, overwrite)
        self.format = format
        self.arrays: dict[str, Target] = {}  # by path
        self.attributes: dict[str, Mapping[str, Any]] = {}  # of each group by path, the outermost last
        self.grid: set[str] = set()  # the source's bounds, grid mappings and cell measures

    def check(self) -> bool:
        """Refuse a folder that holds other data. With `overwrite`, return whether it has to be cleared."""
        obstacles = each_result(self._obstacle, [*reversed(self.attributes), *self.arrays], self.store.read_concurrency)
        return refuse(self.store, next(filter(None, obstacles), None), self.overwrite)

    def prepare(self) -> None:
        if self.check():
            erase(self.store)
        for path in self.attributes:
            for name in self._outdated(path):
                erase(self.store.child(path).child(name))
        create_groups(self.store, self.format)

    def finish(self) -> None:
        def note(mark: Document) -> None:
            mark["version"], carried = 1, mark.setdefault("groups", {})
            carried |= {path: sorted({*carried.get(path, ()), *names}) for path, names in self.attributes.items()}

        # A group has no room for records, so its first array notes which attributes plans have given it.
        carried = edit_document(self.arrays[min(self.arrays)].store, f"{PRIVATE}/groups.json", note)["groups"]
        for path, attributes in self.attributes.items():
            edit = functools.partial(_describe, attributes, carried[path])
            consolidation.publish(self.store.child(path), self.format, self._inside(path), edit)
        consolidation.refresh(self.store, self.format, self._inside(""))

    def _inside(self, group: str) -> list[str]:
        prefix = f"{group}/" if group else ""
        return [
            path.removeprefix(prefix) for path in (*self.attributes, *self.arrays) if path.startswith(prefix) and path
        ]

    def _outdated(self, path: str) -> list[str]:
        """The variables of the grid that the first release averaged, and that this plan leaves out as untrue."""
        names = self.grid - set(self._inside(path))
        return [name for name in names if is_from_first_release(self.store.child(path).child(name))]

    def _obstacle(self, path: str) -> str | None:
        if (target := self.arrays.get(path)) is not None:
            found = target.obstacle()
            if found and target.overwrite and target.store.head(MARK).version:
                return None
            return found and f"the variable {path}, which is {found}"
        store = self.store.child(path)
        if is_file(store):
            return "a file"
        try:
            node = read_node(store)
        except CorruptDataError:
            return "damaged metadata"
        if node and not (node.is_group and node.format == self.format):
            return f"a {node.format} {'group' if node.is_group else 'array'}"
        others = sorted(set(store.names()) - {*METADATA_KEYS, *self._inside(path), *self._outdated(path)})
        return f"{', '.join(others[:5])}, which this plan does not write" if others else None


def _describe(attributes: Mapping[str, Any], carried: list[str], stored: Document) -> None:
    for name in {"coordinates", *carried} - set(attributes):
        stored.pop(name, None)
    stored.update(attributes)
