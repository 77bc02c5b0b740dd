"""Tables that operations write."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from arrayflow.array.commit import edit_document
from arrayflow.array.creating import erase, is_file
from arrayflow.formats.documents import read_document
from arrayflow.formats.layout import MARK, PRIVATE
from arrayflow.formats.parquet import read_table
from arrayflow.geometry import Box
from arrayflow.runtime.output import Output
from arrayflow.stores import Store, Version

_PART = re.compile(r"part-\d+\.parquet")
_FILE_BYTES = 2**25


@dataclass(frozen=True, slots=True, eq=False)
class TableTarget(Output):
    location: Store
    domain: Box
    """The elements or the rows that it is made from. Any of them may bear on any of its files."""
    overwrite: bool = False

    @abstractmethod
    def keys(self) -> Iterable[str]:
        """The objects that a task may replace."""

    @abstractmethod
    def read(self) -> Any: ...

    @property
    def store(self) -> Store:
        return self.location

    @property
    def url(self) -> str:
        return self.store.url

    @property
    def identity(self) -> str:
        return self.store.identity

    @property
    def box(self) -> Box:
        return self.domain

    @property
    def placement(self) -> tuple[object, ...]:
        """Stored receipts are named by this form, which is that of a whole array of the domain's shape."""
        ndim = self.domain.ndim
        return self.domain.start, tuple(range(ndim)), (0,) * ndim, (1,) * ndim, ()

    @property
    def object_bytes(self) -> int:
        return _FILE_BYTES

    def meaning(self) -> tuple[object, ...]:
        return True, "", self.placement

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        return self.store.versions(keys)

    def stored_box(self, region: Box) -> Box:
        return region.shift(-first for first in self.domain.start)


@dataclass(frozen=True, slots=True, eq=False)
class ParquetTarget(TableTarget):
    """A folder of Parquet files, with the plan's records beside them."""

    kept_by: str = ""
    """The builder of an array that keeps it on the side, if one does. It then replaces no other table unasked."""

    @staticmethod
    def key(number: int) -> str:
        return f"part-{number:06}.parquet"

    def keys(self) -> Iterable[str]:
        return sorted({self.key(0), *filter(_PART.fullmatch, self.store.names())})

    @property
    def description(self) -> str:
        return "a Parquet table"

    def read(self) -> Any:
        return read_table(self.store)

    def obstacle(self) -> str | None:
        names = set(self.store.names()) - {PRIVATE}
        if is_file(self.store):
            return "a file"
        mark = read_document(self.store, MARK)
        if mark is None:
            return "data that no arrayflow plan created" if names else None
        if not mark.get("table"):
            return "an array, or another kind of table"
        return "another step's table" if self.kept_by not in ("", mark.get("kept_by")) else None

    def prepare(self) -> None:
        if self.check():
            erase(self.store)
        edit_document(self.store, MARK, lambda mark: mark.update(version=1, table=True, kept_by=self.kept_by))
