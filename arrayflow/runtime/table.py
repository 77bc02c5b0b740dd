"""A table as a plan's target: a folder of Parquet files, with the plan's records beside them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from arrayflow.array.commit import edit_document
from arrayflow.array.creating import erase, is_file
from arrayflow.array.io_context import IOContext
from arrayflow.array.volume import Volume
from arrayflow.errors import ConfigError
from arrayflow.formats.documents import read_document
from arrayflow.formats.layout import MARK, PRIVATE
from arrayflow.formats.parquet import read_table
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Ranges
from arrayflow.runtime.target import Target
from arrayflow.stores import Store, Version

_PART = re.compile(r"part-\d+\.parquet")


class TableVolume(Volume):
    """It stands in the place of the array that it describes. Any element of that may bear on any of its files."""

    store: Store

    def __init__(self, store: Store, described: Spec) -> None:
        self.store, self.objects, self.url, self.identity = store, store, store.url, store.identity
        self.spec = replace(described, format="parquet", shards=None, hashing=None)

    @staticmethod
    def key(number: int) -> str:
        return f"part-{number:06}.parquet"

    def load(self, ranges: Ranges, out: NDArray[Any], ctx: IOContext) -> None:
        raise ConfigError(f"{self.url} is a table, not an array; read it with pyarrow or pandas")

    def keys(self, ranges: Ranges) -> Iterable[str]:
        return sorted({self.key(0), *filter(_PART.fullmatch, self.store.names())})

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        return self.store.versions(keys)


@dataclass(frozen=True, slots=True, eq=False)
class TableTarget(Target):
    @property
    def volume(self) -> TableVolume:  # type: ignore[override]
        assert isinstance(self.view.volume, TableVolume)
        return self.view.volume

    @property
    def description(self) -> str:
        return "a Parquet table"

    def read(self) -> Any:
        return read_table(self.store)

    def lost_metadata(self) -> str | None:
        return None

    def obstacle(self) -> str | None:
        names = set(self.store.names()) - {PRIVATE}
        if is_file(self.store):
            return "a file"
        mark = read_document(self.store, MARK)
        if mark is None:
            return "data that no arrayflow plan created" if names else None
        return None if mark.get("table") else "an array, or another kind of table"

    def prepare(self) -> None:
        if self.check():
            erase(self.store)
        edit_document(self.store, MARK, lambda mark: mark.update(version=1, table=True))
