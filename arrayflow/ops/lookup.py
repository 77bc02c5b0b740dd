"""A mapping of ids, and the pretended volume by which a receipt notes the ids that its task looked up."""

from __future__ import annotations

import base64
import operator
import threading
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.casting import cast
from arrayflow.array.io_context import IOContext
from arrayflow.array.volume import Volume
from arrayflow.errors import ConfigError, ConflictError, CorruptDataError, NotFoundError
from arrayflow.formats.parquet import read_table
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Frame, Ranges
from arrayflow.identity.encoding import checksum, digest
from arrayflow.stores import ABSENT, Store, Version

Ids = NDArray[Any]
Pairs = tuple[Ids, Ids]
"""The old ids in order, as `kernels.lookup` takes them, and a 0 followed by their new ids."""

_WAYS = "a dict, a pair of arrays, an array whose index is the old id, or a table with two columns"
_MOST_LOADED = 3  # tables that a process holds

_loaded: dict[object, Pairs] = {}
_lock = threading.Lock()


class Lookup:
    """A mapping that the user gave: in memory, or as the Store of a Parquet table.

    Args:
        source: The dtype of the labels.
        missing: What becomes of a label that it lacks: "keep", "zero" or "error".
    """

    version: str  # a hash of what it does
    dtype: np.dtype[Any]  # one that holds the new ids
    extremes: Ids

    def __init__(self, given: Any, columns: Sequence[str] | None, source: np.dtype[Any], missing: str) -> None:
        self._columns, self._source, self._missing, self._seen = columns, source, missing, ""
        self.store = given if isinstance(given, Store) else None
        self._held = None if self.store else self._sorted(given)
        self._note(self._held) if self._held else self.refresh()

    def refresh(self) -> None:
        """Take its file as it is now."""
        if self.store and (seen := digest(sorted(self.store.walk()))) != self._seen:
            self._note(self._read(self.store))
            self._seen = seen

    def new_ids(self, ids: Ids) -> Ids:
        """What becomes of these labels, which are given as `kernels.lookup.distinct` gives them."""
        old, new = self._pairs()
        places = np.searchsorted(old, ids)
        is_listed = old[np.minimum(places, len(old) - 1)] == ids if len(old) else np.zeros(len(ids), bool)
        found: Ids = new[np.where(is_listed, places + 1, 0)]
        lacking = ids[~is_listed].astype(f"u{self._source.itemsize}").view(self._source)
        if self._missing == "keep":
            found[~is_listed] = lacking
        elif self._missing == "error" and len(lacking := lacking[lacking != 0]):
            raise ConfigError(f"the mapping lacks the label {lacking[0]}; add it, or pass missing='keep' or 'zero'")
        return found

    def _pairs(self) -> Pairs:
        return self._held or self._cached(self.version)

    def _cached(self, stamp: object) -> Pairs:
        assert self.store is not None
        key = stamp, self._source
        with _lock:
            pairs = _loaded.pop(key, None) or self._checked(self._read(self.store))
            _loaded[key] = pairs
            if len(_loaded) > _MOST_LOADED:
                del _loaded[next(iter(_loaded))]
        return pairs

    def _checked(self, pairs: Pairs) -> Pairs:
        if self.store and self._version(pairs) != self.version:
            raise ConflictError(f"the mapping {self.store.url} changed during the run; run the plan again")
        return pairs

    def _version(self, pairs: Pairs) -> str:
        return digest([checksum(each.data) for each in pairs], self._missing)

    def _note(self, pairs: Pairs) -> None:
        new = pairs[1]
        self.version, self.dtype = self._version(pairs), new.dtype
        self.extremes = np.array([new.min(), new.max()])

    def _read(self, store: Store) -> Pairs:
        return self._sorted(read_table(store, self._chosen))

    def _chosen(self, names: list[str]) -> Sequence[str]:
        names = [name for name in names if not str(name).startswith("__index_level_")]
        usual = ["old", "new"] if {"old", "new"} <= set(names) else names
        chosen = usual if self._columns is None else list(self._columns)
        if len(set(chosen)) != 2 or len(chosen) != 2 or set(chosen) - set(names):
            raise ConfigError(f"the mapping has the columns {names}; name the old and the new ids with columns=")
        return chosen

    def _sorted(self, given: Any) -> Pairs:
        old, new = map(_integers, self._pair(given))
        if old.ndim != 1 or old.shape != new.shape:
            raise ConfigError(f"the mapping has old ids of shape {old.shape} and new ones of {new.shape}; give {_WAYS}")
        order = np.argsort(old)
        old, new = old[order], new[order]
        if len(twice := old[1:][old[1:] == old[:-1]]):
            raise ConfigError(f"the mapping has duplicate keys, such as {twice[0]}; list each old id once")
        limits = np.iinfo(self._source)
        occurs = (old >= limits.min) & (old <= limits.max)
        old, new = old[occurs].astype(self._source).view(f"u{self._source.itemsize}").astype(np.uint64), new[occurs]
        fits = limits.min <= new.min(initial=0) and new.max(initial=0) <= limits.max
        wide = "i8" if new.min(initial=0) < 0 and self._source.itemsize < 8 else f"{self._source.kind}8"
        new = cast(new, self._source if fits else np.dtype(wide), "the labels")
        order = np.argsort(old, kind="stable")
        return old[order], np.insert(new[order], 0, 0)

    def _pair(self, given: Any) -> tuple[Any, Any]:
        if hasattr(given, "columns"):
            old, new = self._chosen(list(getattr(given, "column_names", given.columns)))
            return given[old], given[new]
        if self._columns is not None:
            raise ConfigError("columns= is for a table, but the mapping is none; leave it out")
        if isinstance(given, Mapping):
            return list(given), list(given.values())
        if hasattr(given, "iloc"):  # a pandas Series
            return given.index, given
        if isinstance(given, np.ndarray) and given.ndim == 1:
            return np.arange(len(given)), given
        if isinstance(given, np.ndarray) and given.ndim == 2 and given.shape.count(2) == 1:
            return tuple(given.T if given.shape[1] == 2 else given)
        if isinstance(given, list) and all(isinstance(each, tuple) and len(each) == 2 for each in given):
            return [old for old, _ in given], [new for _, new in given]  # as from dict.items()
        if isinstance(given, tuple | list) and len(given) == 2 and all(hasattr(each, "__len__") for each in given):
            return given[0], given[1]
        raise ConfigError(f"mapping= is {_WAYS}, not this {type(given).__name__}")


class LaterLookup(Lookup):
    """A mapping that an earlier step of the plan writes, so that it is known only once that has run.

    Args:
        least_size: If given, the table is one of `measure`, and each label of at least this size maps to itself.
    """

    store: Store

    def __init__(
        self,
        store: Store,
        columns: Sequence[str] | None,
        source: np.dtype[Any],
        missing: str,
        least_size: int | None = None,
    ) -> None:
        self._least_size, self.dtype, self.extremes = least_size, source, np.zeros(1, source)
        self.version = digest(store.identity, columns and list(columns), missing, least_size)
        super().__init__(store, columns, source, missing)

    def refresh(self) -> None:
        pass

    def _pairs(self) -> Pairs:
        files = self.store.versions(name for name in self.store.names() if name.endswith(".parquet"))
        return self._cached(digest(self.version, files))

    def _checked(self, pairs: Pairs) -> Pairs:
        return pairs

    def _read(self, store: Store) -> Pairs:
        if self._least_size is None:
            return super()._read(store)
        labels, sizes = (each.to_numpy() for each in read_table(store, lambda _: ["label", "size"]).columns)
        return self._sorted((kept := labels[sizes >= self._least_size], kept))


class LookupVolume(Volume):
    """It has no elements, and only takes part in receipts.

    A key stands for the ids that a task looked up, and its version for what they became. So when the mapping changes,
    only the blocks that hold a changed id run again.
    """

    is_keyed_by_reads = is_known_by_position = True

    def __init__(self, lookup: Lookup) -> None:
        self.lookup, self.spec = lookup, Spec.plain("zarr3", (1,), np.dtype(np.uint64), (1,), Frame.plain(1))
        self.url = f"<the mapping in {lookup.store.url}>" if lookup.store else "<the mapping>"
        self.identity = digest("lookup", lookup.version, lookup.store and lookup.store.identity)

    def load(self, ranges: Ranges, out: Ids, ctx: IOContext) -> None:
        out[...] = 0

    @property
    def is_movable(self) -> bool:
        return self.lookup.store is None or self.lookup.store.is_shared

    def meaning(self, own: Container[str] = ()) -> tuple[object, ...]:
        return ("a mapping",)

    def look_up(self, ids: Ids, ctx: IOContext) -> Ids:
        from numcodecs import zstd

        found = self.lookup.new_ids(ids)
        key = base64.b64encode(zstd.compress(np.diff(ids, prepend=np.uint64(0)), 1)).decode()
        ctx.saw(self.identity, versions := {key: checksum(found.astype(np.uint64).data)}, versions)
        return found

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        from numcodecs import zstd

        def version(key: str) -> Version:
            try:
                found = self.lookup.new_ids(np.frombuffer(zstd.decompress(base64.b64decode(key)), "u8").cumsum())
            except (NotFoundError, CorruptDataError, ConfigError):  # The task runs, and says what is wrong.
                return ABSENT
            return checksum(found.astype(np.uint64).data)

        return {key: version(key) for key in keys}


def _integers(ids: Any) -> Ids:
    try:
        if isinstance(ids, list | tuple):  # NumPy would take a mix of small and huge ones for floats.
            whole = list(map(operator.index, ids))
            return np.array(whole, np.int64 if min(whole, default=0) < 0 else np.uint64)
        if (found := np.asarray(ids)).dtype.kind in "iu":
            return found
        problem = f"they are {found.dtype}, or some are missing"
    except (TypeError, OverflowError) as error:
        problem = str(error)
    raise ConfigError(f"the mapping's ids must be integers of up to 64 bits ({problem}); convert them first")
