"""The table that users hold."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from arrayflow.errors import ConfigError, RowError
from arrayflow.geometry.axes import is_whole
from arrayflow.samples.columns import Column, Group
from arrayflow.samples.committing import land
from arrayflow.samples.draft import Draft
from arrayflow.samples.history import Commit, Diff, History
from arrayflow.samples.index import END
from arrayflow.samples.schema import flattened, parse_schema
from arrayflow.samples.streaming import Stream
from arrayflow.samples.tracks import Rows

Row = dict[str, Any]


class Table:
    """One version of a table, with this handle's changes since. `table["name"]` is a column, and `table[7]` a row.

    Get one from `samples.create` or `samples.open`. One thread at a time may change it.
    """

    def __init__(self, history: History, at: Commit, branch: str | None, writable: bool, strict: bool) -> None:
        self._history, self._branch, self._writable, self._strict = history, branch, writable, strict
        self._move_to(at)

    @property
    def url(self) -> str:
        return self._history.objects.store.url

    @property
    def version(self) -> str:
        """Of the commit that it was opened at, or last made."""
        return self._draft.base.version

    @property
    def columns(self) -> dict[str, str]:
        """The kind of each, by name."""
        return {name: field.kind for name, field in self._draft.fields.items()}

    def append(self, row: Mapping[str, Any]) -> None:
        """Add a row, whole or not at all. The columns that it leaves out are empty.

        A file is given as its bytes or as a local path, to a column of the kind image, mask, audio, video or dicom.
        """
        self._changing().put(len(self), flattened(row))

    def extend(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Append each. After an error, the rows before it stay."""
        for row in rows:
            self.append(row)

    def add_column(self, name: str, kind: str | Mapping[str, Any] = "generic") -> None:
        """Its cells are empty until they are assigned."""
        self._changing().add(name, parse_schema({name: kind})[name])

    def drop_column(self, name: str) -> None:
        """Earlier versions keep it."""
        self._changing().drop(name)

    def compact(self) -> None:
        """Put samples that edits and small commits have scattered into full chunks. `commit` makes that last."""
        draft = self._changing()
        draft.is_changed = True
        for track in (track for tracks in draft.tracks.values() for track in tracks.values()):
            track.compact()

    def commit(self, message: str = "") -> str:
        """Publish the changes with one conditional write, and return the new version.

        If others have committed meanwhile, the handle gets their changes too, and its new rows come after theirs. If
        they changed a cell or a column that it did, that is a ConflictError.
        """
        draft = self._changing(settled=False)
        assert self._branch is not None
        self._move_to(
            land(self._history, self._branch, draft.base, draft.frozen(str(message)), draft.is_sparse, self._tried)
        )
        return self.version

    def reset(self) -> None:
        """Drop the changes, and go to the latest version of the branch."""
        self._move_to(self._history.head(self._branch)[0] if self._branch else self._draft.base)

    def branch(self, name: str) -> None:
        """Start a branch at this version, and commit to it from now on."""
        self._check_mode()
        self._history.start_branch(name, self._draft.base)
        self._branch, self._tried = name, set[str]()

    def branches(self) -> list[str]:
        return self._history.branches()

    def log(self) -> list[Commit]:
        """From this version back to the first."""
        return list(self._history.ancestors(self._draft.base))

    def diff(self, old: str, new: str | None = None) -> Diff:
        """What has changed from one version or branch to another, by default to this version."""

        def find(name: str) -> Commit:
            return self._history.head(name)[0] if name in self.branches() else self._history.commit(name)

        return self._history.diff(find(old), self._draft.base if new is None else find(new))

    def stream(
        self,
        *,
        shuffle: bool = False,
        seed: int = 0,
        rank: int = 0,
        world: int = 1,
        columns: Sequence[str] | None = None,
        batch: int | None = None,
        drop_last: bool = False,
        start: int = 0,
        order: Any = None,
        buffer: int | str = "256MiB",
    ) -> Stream:
        """The rows as they are now, as dicts, fetched and decoded ahead.

        Args:
            shuffle: the order is fixed by the seed, the version, `buffer`, and the numbers of ranks and workers.
            rank, world: each rank gets rows of its own, and their counts differ by at most one.
            columns: names of columns or groups; by default all.
            batch: yield so many rows at once. Samples of one shape are stacked, and others are a list.
            drop_last: leave out the last rows, so that all ranks have equally many batches, all full.
            start: skip so many of this rank's rows, without reading them.
            order: the rows to take, such as a `filter`.
            buffer: about the most memory for fetched samples. Half of it is shuffled at a time.
        """
        return Stream(
            self._draft.frozen(),
            self._draft.codec,
            self._named(columns),
            None if order is None else self._rows(order),
            shuffle=shuffle,
            seed=seed,
            rank=rank,
            world=world,
            batch=batch,
            drop_last=drop_last,
            start=start,
            buffer=buffer,
        )

    def filter(self, keep: Callable[[Row], Any], columns: Sequence[str] | None = None) -> Selection:
        """The rows for which `keep(row)` is true. Name the `columns` that it needs, and no others are read."""
        kept = (number for number, row in enumerate(self.stream(columns=columns)) if keep(row))
        return Selection(self, np.fromiter(kept, np.int64))

    def map(self, fn: Callable[..., Any], target: Any, **keywords: Any) -> Any:
        """The plan that writes `fn(row)` for each row of this version into another table, in order.

        Args:
            fn: returns a row, a list of rows, or None for none.
            keywords: `columns` to read; `schema`, with the kinds of the results that are not their source's or generic;
                `block`, the rows of a task; and `kwargs`, `setup`, `depends_on`, `resources`, `version`, `memory`,
                `scratch`, `overwrite`, `durable` and `storage_options`, as for `af.plan.map_blocks`.
        """
        return importlib.import_module("arrayflow.plan.ingest.mapping").map_rows(self, fn, target, **keywords)

    def __len__(self) -> int:
        return self._draft.rows

    def __contains__(self, name: object) -> bool:
        return any(f"{each}/".startswith(f"{name}/") for each in self._draft.fields)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.stream())

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if any(name.startswith(f"{key}/") for name in self._draft.fields):
                return Group(self, f"{key}/")
            self._draft.check(key)
            return Column(self, key)
        if not is_whole(key):
            return Selection(self, self._rows(key))
        self._rows(key)
        return {name: Column(self, name)[key] for name in self._draft.fields}

    def __setitem__(self, row: int, values: Mapping[str, Any]) -> None:
        draft = self._changing()
        if not is_whole(row):
            raise ConfigError("assign to one row at a time, as in table[7] = {...} or table['name'][7] = sample")
        is_beyond = len(self) <= row < END and not self._strict
        draft.put(int(row) if is_beyond else int(self._rows(row)[0]), flattened(values))
        draft.is_sparse |= is_beyond

    def __repr__(self) -> str:
        changed = ", with changes" * self._draft.is_changed
        return f"<Table {self.url}: {len(self):,} rows of {self.columns}, version {self.version}{changed}>"

    def __reduce__(self) -> tuple[object, ...]:
        if self._draft.is_changed:
            raise ConfigError(f"{self.url} has changes that would not travel; commit them first")
        return Table, (self._history, self._draft.base, self._branch, self._writable, self._strict)

    def _move_to(self, commit: Commit) -> None:
        self._draft, self._tried = Draft(commit, self._history.objects), set[str]()

    def _check_mode(self) -> None:
        if not self._writable:
            raise ConfigError(f"{self.url} is open for reading; open it with mode='r+' to write")

    def _changing(self, settled: bool = True) -> Draft:
        self._check_mode()
        if self._branch is None:
            raise ConfigError(f"{self.url} is open at an old version; call branch(name) to write after it")
        if settled and self._tried:
            raise ConfigError(
                "the last commit failed, and may have landed; call commit() again, branch() or reset() first"
            )
        return self._draft

    def _named(self, columns: Sequence[str] | None) -> list[str]:
        found = []
        for name in self.columns if columns is None else [columns] if isinstance(columns, str) else columns:
            own = self[str(name)]
            found += [f"{name}/{each}" for each in own] if isinstance(own, Group) else [name]
        return list(dict.fromkeys(found))

    def _rows(self, key: Any) -> Rows:
        count = len(self)
        if isinstance(key, slice):
            return np.arange(*key.indices(count))
        rows = np.atleast_1d(np.asarray(key))
        if rows.dtype == bool and rows.shape == (count,):
            return np.flatnonzero(rows)
        if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
            raise ConfigError(f"rows are a number, a slice, a list of numbers or a mask, not this {type(key).__name__}")
        if rows.size and not -count <= rows.min() <= rows.max() < count:
            wrong = rows.max() if rows.max() >= count else rows.min()
            raise RowError(f"there is no row {wrong} among {count:,}; to assign past the end, open with strict=False")
        return rows.astype(np.int64) % max(count, 1)


class Selection:
    """Some rows of a table, in an order. `rows` has their numbers."""

    def __init__(self, table: Table, rows: Rows) -> None:
        self._table, self.rows = table, rows

    def stream(self, **keywords: Any) -> Stream:
        """As the table's, of these rows."""
        return self._table.stream(order=self.rows, **keywords)

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.stream())

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return self._table[self.rows[key]]
        found = self._table[key]
        return {name: found[name][self.rows] for name in found} if isinstance(found, Group) else found[self.rows]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Rows:
        return np.array(self.rows, dtype)

    def __repr__(self) -> str:
        return f"<Selection of {len(self):,} rows of {self._table.url}>"
