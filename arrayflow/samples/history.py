"""Commits, which never change, and branches, each of which is one small object that names its latest."""

from __future__ import annotations

import datetime
import json
import re
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from arrayflow.array.access_log import Stamp
from arrayflow.array.commit import commit, require_conditions
from arrayflow.array.io_context import IOContext
from arrayflow.errors import ConfigError, ConflictError, CorruptDataError, ExistsError, NotFoundError, suggest
from arrayflow.formats.documents import LIMIT, Document, read_document
from arrayflow.formats.layout import parsing
from arrayflow.samples.index import Index, Page
from arrayflow.samples.objects import Objects
from arrayflow.samples.schema import Field
from arrayflow.stores import ABSENT, Version

VERSION = 1
MAIN, MARKER = "main", "samples.json"

Spans = list[tuple[int, int]]

_BRANCH = re.compile(r"[a-z0-9][a-z0-9._-]{0,99}")


@dataclass(frozen=True, slots=True, eq=False)
class Stored:
    """A column in one version."""

    field: Field
    indexes: Mapping[str, Index]  # by track
    size: int = 0  # about, in bytes

    @classmethod
    def empty(cls, field: Field) -> Stored:
        return cls(field, dict.fromkeys(field.tracks, Index()))


@dataclass(frozen=True, slots=True, eq=False)
class Commit:
    """One version of a table, as `Table.log` lists it.

    Attributes:
        version: Its id, which `samples.open` and `Table.diff` take.
        parent: The version before it, or None for the first.
        message: The message that was given to `Table.commit`.
        rows: How many rows the table has in this version.
        time: When it was made, in UTC, as ISO 8601 text.

    Example:
        >>> table = af.samples.create("notes", {"note": "text"})
        >>> table.append({"note": "a"})
        >>> version = table.commit("first note")
        >>> latest = table.log()[0]
        >>> latest.message, latest.rows, latest.version == version
        ('first note', 1, True)
    """

    parent: str | None
    message: str
    rows: int
    _columns: Mapping[str, Stored] = field(repr=False)
    _sizes: tuple[int, int] = field(repr=False)  # the least and the most of a chunk
    _edits: Mapping[str, Spans] = field(default_factory=dict, repr=False)  # of its parent's rows, by the column's id
    _made: str = field(default="", repr=False)  # stands for its content, if a plan wrote it
    version: str = field(default_factory=lambda: uuid.uuid4().hex)
    time: str = field(default_factory=lambda: datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"))


@dataclass(frozen=True, slots=True)
class Diff:
    """What changed from one version of a table to another, from `Table.diff`.

    Attributes:
        rows: The number of rows in the old version and in the new one.
        added: The names of the columns that only the new version has.
        dropped: The names of the columns that only the old version has.
        edited: By column name, the ranges of rows that were assigned. It covers only the columns and rows that both
            versions have.

    Example:
        >>> table = af.samples.create("notes", {"note": "text"})
        >>> first = table.version
        >>> table.add_column("score")
        >>> table.append({"note": "a", "score": 0.5})
        >>> table.diff(first, table.commit())
        Diff(rows=(0, 1), added=['score'], dropped=[], edited={})
    """

    rows: tuple[int, int]
    added: list[str]
    dropped: list[str]
    edited: dict[str, list[range]]


@dataclass(frozen=True, slots=True)
class History:
    objects: Objects

    def check_writable(self) -> None:
        self.objects.store.check_writable()
        require_conditions(self.objects.store, "a table of samples", "write it to another store")

    def begin(self, schema: Mapping[str, Field], sizes: tuple[int, int]) -> Commit:
        first = Commit(None, "create", 0, {name: Stored.empty(each) for name, each in schema.items()}, sizes)
        self.objects.put(MARKER, json.dumps({"version": VERSION}).encode())
        self.start_branch(MAIN, first := self.write(first))
        return first

    def head(self, branch: str) -> tuple[Commit, Version]:
        store = self.objects.store
        if not (entry := store.get(_branch_key(branch), slice(LIMIT))).version:
            if branch == MAIN or not (names := self.branches()):
                raise NotFoundError(f"there is no table of samples at {store.url}; check the path, or run its plan")
            raise NotFoundError(f"{store.url} has no branch {branch!r}; {suggest(branch, names)}")
        with parsing(store.locate(_branch_key(branch))):
            version = _checked(json.loads(entry.data), store.url)["head"]
        return self.commit(version), entry.version

    def branches(self) -> list[str]:
        return [name.removesuffix(".json") for name in self.objects.store.names("branches") if name.endswith(".json")]

    def move(self, branch: str, expected: Version, to: Commit) -> None:
        """The one conditional write. Raises ConflictError if the branch has moved."""
        data = json.dumps({"version": VERSION, "head": to.version}).encode()
        commit(self.objects.store, _branch_key(branch), data, IOContext(threads=1), pinned=Stamp(expected))

    def start_branch(self, branch: str, at: Commit) -> None:
        try:
            self.move(branch, ABSENT, at)
        except ConflictError:
            raise ExistsError(
                f"{self.objects.store.url} has the branch {branch!r} already; open it with branch="
            ) from None

    def commit(self, version: str) -> Commit:
        store, key = self.objects.store, f"commits/{version}.json"
        if not re.fullmatch(r"[0-9a-f]{32}", str(version)) or (document := read_document(store, key)) is None:
            raise NotFoundError(f"{store.url} has no version {version!r}; see its log(), or name a branch with branch=")
        with parsing(store.locate(key)):
            columns = {name: _column(each) for name, each in _checked(document, store.url)["columns"].items()}
            parent, message, rows, time = (document[name] for name in ("parent", "message", "rows", "time"))
            sizes = tuple(document["chunk_size"])
            return Commit(parent, message, rows, columns, sizes, document["edits"], document["made"], version, time)

    def write(self, new: Commit) -> Commit:
        """Store it with its indexes. It counts once a branch names it."""
        columns = {
            name: replace(each, indexes={track: index.stored(self.objects) for track, index in each.indexes.items()})
            for name, each in new._columns.items()
        }
        described = {
            name: asdict(each.field) | {"size": each.size, "indexes": {t: i.entry for t, i in each.indexes.items()}}
            for name, each in columns.items()
        }
        document = {"version": VERSION, **{name: getattr(new, name) for name in ("parent", "message", "time", "rows")}}
        document |= {"chunk_size": new._sizes, "columns": described, "edits": new._edits, "made": new._made}
        if len(data := json.dumps(document, separators=(",", ":")).encode()) > LIMIT:
            raise ConfigError("the commit is over the limit of 64 MiB; commit fewer scattered edits at a time")
        self.objects.put(f"commits/{new.version}.json", data)
        return replace(new, _columns=columns)

    def ancestors(self, last: Commit) -> Iterator[Commit]:
        """From that one back to the first."""
        yield last
        while last.parent:
            yield (last := self.commit(last.parent))

    def diff(self, old: Commit, new: Commit) -> Diff:
        lines: list[dict[str, Commit]] = [{}, {}]
        walks = self.ancestors(old), self.ancestors(new)
        while not (shared := lines[0].keys() & lines[1].keys()):  # In turns, so that a long past is not read.
            if not any(steps := [next(walk, None) for walk in walks]):
                raise ConflictError(f"{self.objects.store.url} has been replaced since it was opened; open it again")
            for line, each in zip(lines, steps, strict=True):
                line |= {each.version: each} if each else {}
        fork = next(each for each in lines[0].values() if each.version in shared)
        since = [each for line in lines for each in list(line.values())[: list(line).index(fork.version)]]
        before, after = ({each.field.id: name for name, each in side._columns.items()} for side in (old, new))
        both, edited = min(old.rows, new.rows), {}
        for id in (id for id in after if id in before):
            spans = [(fork.rows, both), *(span for each in since for span in each._edits.get(id, ()))]
            if found := united([(start, min(stop, both)) for start, stop in spans]):
                edited[after[id]] = [range(*span) for span in found]
        added, dropped = (
            [name for id, name in a.items() if id not in b] for a, b in ((after, before), (before, after))
        )
        return Diff((old.rows, new.rows), added, dropped, edited)


def united(spans: Spans) -> Spans:
    found: Spans = []
    for start, stop in sorted((start, stop) for start, stop in spans if start < stop):
        if found and start <= found[-1][1]:
            found[-1] = found[-1][0], max(stop, found[-1][1])
        else:
            found.append((start, stop))
    return found


def _branch_key(branch: str) -> str:
    if not isinstance(branch, str) or not _BRANCH.fullmatch(branch):
        raise ConfigError(f"{branch!r} cannot name a branch; use small letters and digits, with '.', '_' or '-' inside")
    return f"branches/{branch}.json"


def _checked(document: Document, url: str) -> Document:
    if document["version"] != VERSION:
        raise CorruptDataError(f"a newer arrayflow has written to {url}; upgrade arrayflow")
    return document


def _column(entry: dict[str, Any]) -> Stored:
    indexes = {track: Index(tuple(Page(*page) for page in pages)) for track, pages in entry.pop("indexes").items()}
    size, entry["class_names"] = entry.pop("size"), tuple(entry["class_names"])
    return Stored(Field(**entry), indexes, size)
