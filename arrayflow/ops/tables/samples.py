"""A table of samples as a plan's target. Tasks write chunks that nothing names yet, and one commit then names them all.

So a task that runs twice leaves some chunks unused, and no row twice.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from arrayflow.array.access_log import Stamp
from arrayflow.array.commit import edit_document
from arrayflow.array.creating import erase, is_file
from arrayflow.errors import ConfigError, ConflictError, ExistsError, NotFoundError
from arrayflow.formats.documents import read_document
from arrayflow.formats.layout import MARK, PRIVATE
from arrayflow.geometry import Box
from arrayflow.identity.encoding import checksum, digest
from arrayflow.runtime.stage import TaskIO
from arrayflow.runtime.table import TableTarget
from arrayflow.samples import Table
from arrayflow.samples.draft import Draft
from arrayflow.samples.history import MAIN, MARKER, Commit, History, Stored
from arrayflow.samples.index import END, NO_RUNS, ROW, Index
from arrayflow.samples.objects import Objects
from arrayflow.samples.schema import Field, check_names
from arrayflow.stores import Store, retry

SIZES = (4_000_000, 8_000_000)


@dataclass(frozen=True, slots=True, eq=False)
class SamplesTarget(TableTarget):
    schema: Mapping[str, Field] = field(default_factory=dict)  # of an empty table that the user made for the plan
    sizes: tuple[int, int] = SIZES

    @classmethod
    def of(cls, store: Store, domain: Box, overwrite: bool) -> SamplesTarget:
        (history := History(Objects(store))).check_writable()
        own = cls(store, domain, overwrite)
        with suppress(NotFoundError):
            if own.obstacle() is None:
                line = reversed(list(history.ancestors(history.head(MAIN)[0])))
                *_, first = itertools.takewhile(lambda each: not each._made, line)
                return replace(
                    own, schema={name: each.field for name, each in first._columns.items()}, sizes=first._sizes
                )
        return own

    def keys(self) -> Iterable[str]:
        """A task's chunks have new names, so only its receipt knows them."""
        return [MARKER]

    @property
    def description(self) -> str:
        return "a table of samples"

    def read(self) -> Table:
        history = History(Objects(self.store))
        return Table(history, history.head(MAIN)[0], MAIN, writable=False, strict=True)

    def obstacle(self) -> str | None:
        names = set(self.store.names()) - {PRIVATE}
        if is_file(self.store):
            return "a file"
        if (mark := read_document(self.store, MARK)) is not None:
            return None if mark.get("samples") else "an array, or another kind of table"
        with suppress(NotFoundError):
            if MARKER in names and not History(Objects(self.store)).head(MAIN)[0].rows:
                return None
        return "data that no arrayflow plan created" if names else None

    def prepare(self) -> None:
        if self.check():
            erase(self.store)
        edit_document(self.store, MARK, lambda mark: mark.update(version=1, samples=True))
        if MAIN not in (history := History(Objects(self.store))).branches():
            with suppress(ExistsError):
                history.begin({}, SIZES)

    def write(
        self, rows: Iterable[tuple[str, Mapping[str, Any]]], new: Callable[[str, Any], Field], name: str, io: TaskIO
    ) -> None:
        """Store rows, each with what errors call it, and list them in that scratch. `new` describes a new column."""
        objects = self._objects(io)
        draft = Draft(
            Commit(None, "", 0, {n: Stored.empty(each) for n, each in self.schema.items()}, self.sizes), objects
        )
        for called, row in rows:
            io.ctx.check()
            for column, value in row.items():
                if column not in draft.fields and value is not None:
                    draft.add(column, new(column, value))
            draft.put(draft.rows, {column: value for column, value in row.items() if value is not None}, called)
        made, arrays = draft.frozen(), {}
        for number, stored in enumerate(made._columns.values()):
            for track, index in stored.indexes.items():
                arrays[f"{number} {track}"] = np.concatenate([NO_RUNS, *index.between(0, END, objects)])
        columns = {column: [asdict(each.field), each.size] for column, each in made._columns.items()}
        io.save(name, arrays | {"facts": np.frombuffer(json.dumps([made.rows, columns]).encode(), np.uint8)})

    def publish(self, names: Iterable[str], message: str, io: TaskIO) -> None:
        """Make the rows of those scratch objects the table's next version."""
        history = History(Objects(self.store))
        rows, columns = self._gathered(names, history.objects, io)
        made = digest(
            rows, [(name, [index.entry for index in each.indexes.values()]) for name, each in columns.items()]
        )
        io.figures["rows"] = rows
        self._objects(io)
        for _ in retry.attempts():
            head, expected = history.head(MAIN)
            last = next((each for each in history.ancestors(head) if each._made), None)
            if last and last._made == made:
                return
            if (head.rows or last) and not head._made and not self.overwrite:
                raise ConflictError(
                    f"{self.store.url} has commits that no plan made, and new rows would replace theirs; choose "
                    "another target, or pass overwrite=True, which keeps them as an earlier version"
                )
            edits = {each.field.id: [(0, head.rows)] for each in columns.values()}
            with suppress(ConflictError):
                history.move(
                    MAIN, expected, history.write(Commit(head.version, message, rows, columns, self.sizes, edits, made))
                )
                return
        raise ConflictError(f"other writers kept committing to {self.store.url}; run the plan again when they are done")

    def _gathered(self, names: Iterable[str], objects: Objects, io: TaskIO) -> tuple[int, dict[str, Stored]]:
        rows, fields, sizes, runs = 0, dict(self.schema), dict[str, int](), dict[tuple[str, str], list[Any]]()
        for name in names:
            arrays = io.load(name)
            count, described = json.loads(arrays["facts"].tobytes())
            for number, (column, (facts, size)) in enumerate(described.items()):
                own = Field(**facts | {"class_names": tuple(facts["class_names"]), "id": digest(column)[:16]})
                if (both := fields.get(column, own).united(own)) is None:
                    raise ConfigError(
                        f"column {column!r}, from row {rows}: it is {own.kind} {own.dtype} of rank {own.ndim}, unlike "
                        "the rows before; return one dtype and rank, or give them in schema="
                    )
                fields[column], sizes[column] = both, sizes.get(column, 0) + size
                for track in own.tracks:
                    runs.setdefault((column, track), []).append(
                        arrays[f"{number} {track}"] + rows * np.eye(5, dtype=int)[ROW]
                    )
            rows += count
        check_names(list(fields))

        def index(column: str, track: str) -> Index:
            return Index().changed(np.concatenate([NO_RUNS, *runs.pop((column, track), ())]), objects).stored(objects)

        return rows, {
            n: Stored(each, {t: index(n, t) for t in each.tracks}, sizes.get(n, 0)) for n, each in fields.items()
        }

    def _objects(self, io: TaskIO) -> Objects:
        """Whose writes go into the receipt, which also vouches for the table's being there."""
        marker = self.store.get(MARKER)
        io.ctx.wrote(self.identity, {MARKER: Stamp(marker.version, checksum(marker.data))})
        return Objects(self.store, ctx=io.ctx)
