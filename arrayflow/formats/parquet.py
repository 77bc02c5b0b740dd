"""Parquet tables in any store, through pyarrow."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from arrayflow.errors import ArrayflowError, CorruptDataError, NotFoundError, require
from arrayflow.stores import Store
from arrayflow.stores.reading import ObjectFile


def libraries() -> tuple[Any, Any]:
    return require("pyarrow", "tables", "A Parquet table"), require("pyarrow.parquet", "tables", "A Parquet table")


def read_table(store: Store, choose: Callable[[list[str]], Sequence[str]] = list) -> Any:
    """A file, or a folder of them, as a pyarrow Table. `choose` gets the names of the columns, and picks from them."""
    arrow, parquet = libraries()
    names = [name for name in store.names() if name.endswith(".parquet") and name[0] not in "._"]
    if not names and not store.head("").version:
        raise NotFoundError(f"there is no Parquet table at {store.url}; check the path, or run its plan first")
    try:
        files = (parquet.ParquetFile(ObjectFile(each).buffered()) for each in list(map(store.child, names)) or [store])
        return arrow.concat_tables([file.read(choose(file.schema_arrow.names), use_threads=False) for file in files])
    except ArrayflowError:
        raise
    except (arrow.ArrowException, OSError) as error:
        raise CorruptDataError(f"{store.url} does not read as Parquet ({error}); check the path") from error


def encode_table(columns: Mapping[str, NDArray[Any]], facts: Mapping[str, Any]) -> bytes:
    arrow, parquet = libraries()
    table, sink = arrow.table(dict(columns), metadata={"arrayflow": json.dumps(facts)}), arrow.BufferOutputStream()
    parquet.write_table(table, sink, compression="zstd", use_dictionary=False)
    return bytes(sink.getvalue())
