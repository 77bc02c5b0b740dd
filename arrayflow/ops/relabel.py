"""The operation that replaces labels, and the mapping that it looks them up in."""

from __future__ import annotations

import copy
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.casting import cast
from arrayflow.errors import ConfigError, ConflictError
from arrayflow.expr.functions import UserFunction
from arrayflow.formats.parquet import read_table
from arrayflow.identity.encoding import checksum, digest
from arrayflow.ops.write import Write
from arrayflow.stores import Store

Ids = NDArray[Any]


_WAYS = "a dict, a pair of arrays, an array whose index is the old id, or a table with two columns"


@dataclass(eq=False, kw_only=True)
class Relabel(Write):
    def check(self) -> None:
        lookup = self.function and self.function.provider.current().callables.setup
        assert isinstance(lookup, Lookup)
        if self.main.dtype.kind not in "iu":
            raise ConfigError(f"labels are integers, but the target is {self.main.dtype}; use {lookup.dtype}")
        cast(lookup.extremes, self.main.dtype, self.main.volume.url)


class Relabelling(UserFunction):
    """The function that relabels a block. Its version is a hash of the mapping, whose file may change between runs."""

    def __init__(self, lookup: Lookup, version: str | int | None) -> None:
        super().__init__(_relabelled, setup=lookup, version=lookup.version if version is None else version)
        self._follows_mapping = version is None
        self.version_name = "the hash of the mapping" if version is None else self.version_name

    def snapshot(self, **how: bool) -> UserFunction:
        lookup = self.provider.current().callables.setup
        assert isinstance(lookup, Lookup)
        lookup.refresh()
        made = Relabelling(copy.copy(lookup), None if self._follows_mapping else self.given_version)
        made.setup_key = f"{self.setup_key} {lookup.version}"
        return UserFunction.snapshot(made, **how)


class Lookup:
    """The mapping. A call returns the old ids as `kernels.lookup` takes them, the new ids, and `missing`."""

    def __init__(self, given: Any, columns: Sequence[str] | None, source: np.dtype[Any], missing: str) -> None:
        self._columns, self._source, self._missing, self._seen = columns, source, missing, ""
        self._store = given if isinstance(given, Store) else None
        self._held = None if self._store else self._sorted(given)
        self._note(self._held) if self._held else self.refresh()

    def refresh(self) -> None:
        if self._store and (seen := digest(sorted(self._store.walk()))) != self._seen:
            self._note(self._read(self._store))
            self._seen = seen

    def __call__(self) -> tuple[Ids, Ids, str]:
        if self._held:
            return *self._held, self._missing
        assert self._store is not None
        if self._version(pairs := self._read(self._store)) != self.version:
            raise ConflictError(f"the mapping {self._store.url} changed during the run; run the plan again")
        return *pairs, self._missing

    def _version(self, pairs: tuple[Ids, Ids]) -> str:
        return digest([checksum(each.data) for each in pairs], self._missing)

    def _note(self, pairs: tuple[Ids, Ids]) -> None:
        new = pairs[1]
        self.version, self.dtype = self._version(pairs), new.dtype
        self.extremes = np.array([new.min(), new.max()])

    def _read(self, store: Store) -> tuple[Ids, Ids]:
        return self._sorted(read_table(store, self._chosen))

    def _chosen(self, names: list[str]) -> Sequence[str]:
        names = [name for name in names if not str(name).startswith("__index_level_")]
        usual = ["old", "new"] if {"old", "new"} <= set(names) else names
        chosen = usual if self._columns is None else list(self._columns)
        if len(set(chosen)) != 2 or len(chosen) != 2 or set(chosen) - set(names):
            raise ConfigError(f"the mapping has the columns {names}; name the old and the new ids with columns=")
        return chosen

    def _sorted(self, given: Any) -> tuple[Ids, Ids]:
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
        new = cast(new, self._source if fits else np.dtype(f"{self._source.kind}8"), "the labels")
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


def _relabelled(block: Ids, state: tuple[Ids, Ids, str]) -> Ids:
    from arrayflow.kernels.lookup import places

    found, missing = places(block, state[0]), state[2]
    new: Ids = np.asarray(state[1][found])
    if missing == "keep":
        np.copyto(new, block, where=found == 0)
    elif missing == "error" and len(lacking := block[(found == 0) & (block != 0)]):
        raise ConfigError(f"the mapping lacks the label {lacking[0]}; add it, or pass missing='keep' or 'zero'")
    return new
