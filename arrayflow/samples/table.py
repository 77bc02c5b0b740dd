"""The table that users hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from arrayflow import integrations
from arrayflow.errors import ConfigError, RowError
from arrayflow.geometry.axes import is_whole
from arrayflow.identity.objects import Summarised
from arrayflow.samples.columns import Column, Group
from arrayflow.samples.committing import land
from arrayflow.samples.draft import Draft
from arrayflow.samples.history import Commit, Diff, History
from arrayflow.samples.index import END
from arrayflow.samples.schema import flattened, parse_schema
from arrayflow.samples.streaming import Stream
from arrayflow.samples.tracks import Rows

Row = dict[str, Any]


class Table(Summarised):
    """One version of a table, with this handle's changes since. Get one from `samples.create` or `samples.open`.

    `table["name"]` is a `Column`, and `table[7]` is a row as a dict. A slice, a list of row numbers or a mask gives a
    `Selection`. Only one thread at a time may change a table.

    Example:
        >>> table = af.samples.create("notes", {"note": "text"})
        >>> table.extend([{"note": "a"}, {"note": "b"}])
        >>> version = table.commit("two notes")
        >>> table[0] = {"note": "a mistake"}
        >>> table.reset()
        >>> table[0], table["note"][:]
        ({'note': 'a'}, ['a', 'b'])
        >>> [commit.message for commit in table.log()]
        ['two notes', 'create']
    """

    def __init__(self, history: History, at: Commit, branch: str | None, writable: bool, strict: bool) -> None:
        self._history, self._branch, self._writable, self._strict = history, branch, writable, strict
        self._move_to(at)

    @property
    def url(self) -> str:
        """Where the table is stored."""
        return self._history.objects.store.url

    @property
    def version(self) -> str:
        """The version at which this handle was opened, or that it last committed."""
        return self._draft.base.version

    @property
    def columns(self) -> dict[str, str]:
        """A dict from each column's name to its kind."""
        return {name: field.kind for name, field in self._draft.fields.items()}

    def append(self, row: Mapping[str, Any]) -> None:
        """Add a row at the end. If any of its samples does not fit its column, nothing is added.

        Args:
            row: A dict from column name to sample. The columns that it leaves out stay empty. A column of the kind
                image, mask, audio, video or dicom also takes a file, as its bytes or as a local path.

        Example:
            >>> table = af.samples.create("cells", {"image": "image", "note": "text"})
            >>> table.append({"image": np.ones((2, 3), "uint8")})
            >>> table["image"][0].shape, table["note"][0]
            ((2, 3), None)
        """
        self._changing().put(len(self), flattened(row))

    def extend(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Add several rows at the end. If one is refused, the rows before it stay.

        Args:
            rows: An iterable of rows, each as for `append`.

        Example:
            >>> table = af.samples.create("cells", {"image": "image"})
            >>> table.extend({"image": np.ones((n, n), "uint8")} for n in (2, 3, 4))
            >>> len(table)
            3
        """
        for row in rows:
            self.append(row)

    def add_column(self, name: str, kind: str | Mapping[str, Any] = "generic") -> None:
        """Add a column, whose cells are empty until they are assigned.

        Args:
            name: The name of the new column.
            kind: Its kind, or a dict of its settings, as for `samples.create`.

        Example:
            >>> table = af.samples.create("cells", {"image": "image"})
            >>> table.add_column("label", "class_label")
            >>> table.columns
            {'image': 'image', 'label': 'class_label'}
        """
        self._changing().add(name, parse_schema({name: kind})[name])

    def drop_column(self, name: str) -> None:
        """Remove a column. Earlier versions of the table keep it.

        Args:
            name: The name of the column.

        Example:
            >>> table = af.samples.create("cells", {"image": "image", "note": "text"})
            >>> table.drop_column("note")
            >>> table.columns
            {'image': 'image'}
        """
        self._changing().drop(name)

    def compact(self) -> None:
        """Gather the samples that edits and small commits have scattered into full chunks. Then call `commit`."""
        draft = self._changing()
        draft.is_changed = True
        for track in (track for tracks in draft.tracks.values() for track in tracks.values()):
            track.compact()

    def commit(self, message: str = "") -> str:
        """Publish this handle's changes, with one conditional write.

        If others have committed meanwhile, the handle gets their changes too, and its new rows come after theirs.

        Args:
            message: A description of the changes, which `log` shows.

        Returns:
            The new version, which `samples.open` and `diff` take.

        Raises:
            ConflictError: Another commit has changed a cell or a column that this handle changed too.

        Example:
            >>> table = af.samples.create("notes", {"note": "text"})
            >>> table.append({"note": "a"})
            >>> len(af.samples.open("notes"))
            0
            >>> version = table.commit("first note")
            >>> len(af.samples.open("notes"))
            1
        """
        draft = self._changing(settled=False)
        assert self._branch is not None
        self._move_to(
            land(self._history, self._branch, draft.base, draft.frozen(str(message)), draft.is_sparse, self._tried)
        )
        return self.version

    def reset(self) -> None:
        """Drop the changes that are not committed, and move to the latest version of the branch."""
        self._move_to(self._history.head(self._branch)[0] if self._branch else self._draft.base)

    def branch(self, name: str) -> None:
        """Start a branch at this version. This handle commits to the new branch from now on.

        Args:
            name: The name of the branch: up to 100 lower-case letters, digits, ".", "_" and "-".

        Raises:
            ExistsError: The table already has a branch of that name.

        Example:
            >>> table = af.samples.create("notes", {"note": "text"})
            >>> table.branch("trial")
            >>> table.append({"note": "a"})
            >>> version = table.commit()
            >>> len(af.samples.open("notes")), len(af.samples.open("notes", branch="trial"))
            (0, 1)
        """
        self._check_mode()
        self._history.start_branch(name, self._draft.base)
        self._branch, self._tried = name, set[str]()

    def branches(self) -> list[str]:
        """Return the names of the table's branches."""
        return self._history.branches()

    def log(self) -> list[Commit]:
        """Return the commits from this version back to the first."""
        return list(self._history.ancestors(self._draft.base))

    def diff(self, old: str, new: str | None = None) -> Diff:
        """Compare two committed versions of the table.

        Args:
            old: A version, or the name of a branch.
            new: Another version or branch; by default this handle's version.

        Returns:
            A `Diff` with the row counts, the columns that were added or dropped, and the cells that were assigned.

        Example:
            >>> table = af.samples.create("notes", {"note": "text"})
            >>> table.extend([{"note": "a"}, {"note": "b"}])
            >>> first = table.commit()
            >>> table["note"][1] = "c"
            >>> second = table.commit()
            >>> table.diff(first, second).edited
            {'note': [range(1, 2)]}
        """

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
        """Iterate over the rows as they are now, while threads fetch and decode the next ones.

        Args:
            shuffle: Whether to shuffle the rows. The order is fixed by the seed, the table's version, `buffer`, and the
                numbers of ranks and workers.
            seed: The seed of the shuffle. Give each epoch its own.
            rank, world: This process's number, counted from 0, and how many processes share the rows. Each rank gets
                rows of its own, and their counts differ by at most one.
            columns: The names of the columns or groups to read; by default all.
            batch: Yield this many rows at once. A column's samples are stacked if they have one shape, and are a list
                otherwise.
            drop_last: Whether to leave out the last rows, so that all ranks have equally many batches, all full.
            start: Skip this many of this rank's rows without reading them, to resume an epoch.
            order: The rows to take, in order: row numbers, a slice, a mask, or the result of `filter`.
            buffer: About the most memory for fetched samples. Half of it is shuffled at a time.

        Returns:
            A `Stream` of dicts by column name, one for each row or batch.

        Example:
            >>> table = af.samples.create("digits", {"label": "class_label"})
            >>> table.extend({"label": n} for n in range(5))
            >>> [batch["label"].tolist() for batch in table.stream(batch=2)]
            [[0, 1], [2, 3], [4]]
            >>> sorted(int(row["label"]) for row in table.stream(shuffle=True, seed=1))
            [0, 1, 2, 3, 4]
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
        """Find the rows that meet a condition. This reads through the table at once.

        Args:
            keep: Gets each row as a dict, and returns whether to keep it.
            columns: The columns that `keep` needs, so that no others are read; by default all.

        Returns:
            A `Selection` of those rows, with all their columns.

        Example:
            >>> table = af.samples.create("digits", {"label": "class_label"})
            >>> table.extend({"label": n} for n in (7, 2, 9))
            >>> table.filter(lambda row: row["label"] > 5, columns=["label"]).rows
            array([0, 2])
        """
        kept = (number for number, row in enumerate(self.stream(columns=columns)) if keep(row))
        return Selection(self, np.fromiter(kept, np.int64))

    def map(self, fn: Callable[..., Any], target: Any, **keywords: Any) -> Any:
        """Apply a function to each row of this version, and write the results, in order, into another table.

        Args:
            fn: Gets a row as a dict. It returns a row, a list of rows, or None to leave the row out.
            target: The path or URL of the table to write, or an empty Table.
            **keywords: `columns` names the columns to read. `schema` gives the kinds of the results, which are
                otherwise those of the source's columns, or generic. `block` is the number of rows in a task. `kwargs`,
                `setup`, `depends_on`, `resources`, `version`, `memory`, `scratch`, `overwrite`, `durable` and
                `storage_options` are as for `af.plan.map_blocks`.

        Returns:
            A plan, whose `output` is the new table. Nothing is written until it runs.

        Raises:
            ConfigError: This handle has changes that are not committed.

        Example:
            >>> table = af.samples.create("notes", {"note": "text"})
            >>> table.extend([{"note": "a"}, {"note": "b"}])
            >>> version = table.commit()
            >>> plan = table.map(lambda row: {"note": row["note"].upper()}, "capitals")
            >>> report = plan.run()
            >>> plan.output["note"][:]
            ['A', 'B']
        """
        return integrations.load("map rows").map_rows(self, fn, target, **keywords)

    def _summary(self) -> list[Any] | None:
        return None if self._draft.is_changed else [self.url, self.version]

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
    """Some rows of a table, in a given order. Get one from `Table.filter`, or by indexing a table with several rows.

    `selection["name"]` is a list of that column's samples, and `selection[0]` is the first selected row.

    Attributes:
        rows: The numbers of the rows in the table, as a NumPy array.

    Example:
        >>> table = af.samples.create("notes", {"note": "text"})
        >>> table.extend({"note": note} for note in "abc")
        >>> selection = table[[2, 0]]
        >>> selection["note"], selection[0]
        (['c', 'a'], {'note': 'c'})
    """

    def __init__(self, table: Table, rows: Rows) -> None:
        self._table, self.rows = table, rows

    def stream(self, **keywords: Any) -> Stream:
        """Iterate over the selected rows, as `Table.stream` does over all rows.

        Args:
            **keywords: Those of `Table.stream`, except `order`.

        Returns:
            A `Stream` of dicts by column name, one for each row or batch.

        Example:
            >>> table = af.samples.create("digits", {"label": "class_label"})
            >>> table.extend({"label": n} for n in range(6))
            >>> [batch["label"].tolist() for batch in table[::2].stream(batch=2)]
            [[0, 2], [4]]
        """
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
