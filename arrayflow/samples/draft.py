"""A table's changes since its last commit. A row is added whole or not at all."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from arrayflow.errors import ConfigError, suggest
from arrayflow.samples.chunks import Sample
from arrayflow.samples.encoding import TILED, Codec
from arrayflow.samples.history import Commit, Stored, united
from arrayflow.samples.objects import Objects
from arrayflow.samples.schema import DATA, Field, check_names
from arrayflow.samples.tracks import Track


class Draft:
    def __init__(self, base: Commit, objects: Objects) -> None:
        self.base, self.rows, self.codec = base, base.rows, Codec(objects, base._sizes[1])
        self.fields: dict[str, Field] = {}
        self.tracks: dict[str, dict[str, Track]] = {}
        self._sizes: dict[str, int] = {}
        self._edited: dict[str, set[int]] = {}
        self.is_sparse = False  # whether rows were assigned past the end, so that a rebase cannot renumber them
        for name, column in base._columns.items():
            self._adopt(name, column)
        self.is_changed = False

    def add(self, name: str, field: Field) -> None:
        if name in self.fields:
            raise ConfigError(f"there is a column {name!r} already; choose another name, or drop it first")
        check_names([*self.fields, name])
        self._adopt(name, Stored.empty(field))

    def drop(self, name: str) -> None:
        self.check(name)
        for table in (self.fields, self.tracks, self._sizes, self._edited):
            del table[name]
        self.is_changed = True

    def check(self, name: str) -> None:
        if name not in self.fields:
            raise ConfigError(f"the table has no column {name!r}; {suggest(name, list(self.fields)[:50])}")

    def put(self, row: int, values: Mapping[str, Any], called: str | None = None) -> None:
        """Set cells of one row, where None empties a cell. `called` is a name for the row in error messages."""
        encoded: dict[str, tuple[dict[str, Sample], Field]] = {}
        for name, value in values.items():
            try:
                self.check(name)
                encoded[name] = (
                    ({}, self.fields[name]) if value is None else self.codec.encode(value, self.fields[name])
                )
            except ConfigError as error:
                raise ConfigError(f"column {name!r}, {called or f'row {row}'}: {error}") from error.__cause__
        cells = [(track, encoded[name][0].get(kind)) for name in values for kind, track in self.tracks[name].items()]
        for track, sample in cells:
            track.make_room(sample)
        for track, sample in cells:
            track.put(row, sample)
        for name, (samples, self.fields[name]) in encoded.items():
            if row < self.base.rows and row not in self._edited[name]:
                self._edited[name].add(row)
                before = self.base._columns.get(name)
                self._sizes[name] -= (
                    before.size // self.base.rows if before and before.field.id == self.fields[name].id else 0
                )
            if data := samples.get(DATA):
                itemsize = np.dtype(self.fields[name].dtype).itemsize
                self._sizes[name] += math.prod(data.shape) * itemsize if data.encoding == TILED else len(data.data)
        self.rows, self.is_changed = max(self.rows, row + 1), True

    def frozen(self, message: str = "") -> Commit:
        """Write all waiting samples into chunks, and return the draft as a commit that is not published yet."""
        columns = {}
        for name, tracks in self.tracks.items():
            for track in tracks.values():
                track.flush()
            columns[name] = Stored(
                self.fields[name], {kind: each.index for kind, each in tracks.items()}, self._sizes[name]
            )
        edits = {
            self.fields[name].id: united([(row, row + 1) for row in rows])
            for name, rows in self._edited.items()
            if rows
        }
        return Commit(self.base.version, message, self.rows, columns, self.base._sizes, edits)

    def _adopt(self, name: str, column: Stored) -> None:
        self.fields[name], self._sizes[name], self._edited[name] = column.field, column.size, set()
        self.tracks[name] = {
            kind: Track(index, self.codec.objects, self.base._sizes) for kind, index in column.indexes.items()
        }
        self.is_changed = True
