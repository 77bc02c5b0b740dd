"""What indexing a table by a name gives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from arrayflow.array.casting import cast
from arrayflow.array.masked import unmasked
from arrayflow.errors import ConfigError
from arrayflow.geometry.axes import is_whole
from arrayflow.samples import chunks, encoding
from arrayflow.samples.chunks import Sample
from arrayflow.samples.index import FIRST, SERIAL, WRITER, chunk_key
from arrayflow.samples.schema import DATA, SHAPES, THUMBNAILS, Field
from arrayflow.samples.tracks import Rows, fetch

if TYPE_CHECKING:
    from arrayflow.samples.table import Table

_BATCH = 64


class Column:
    """`column[7]` is a sample, or None if the cell is empty, and `column[7, :64]` a part of it. Several are a list."""

    def __init__(self, table: Table, name: str) -> None:
        self._table, self.name = table, name

    @property
    def kind(self) -> str:
        return self._field.kind

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """None until the first sample has settled it."""
        return None if self._field.dtype is None else np.dtype(self._field.dtype)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self._field.class_names

    def shape(self, rows: Any = slice(None)) -> Any:
        """The shape of a sample, or a list of those of several, from a hidden column."""

        def decode(sample: Sample | None) -> Any:
            return sample and tuple(self._table._draft.codec.decode(sample, "int64").tolist())

        return (
            self._each(rows, SHAPES, decode)
            if SHAPES in self._field.tracks
            else self._each(rows, DATA, lambda each: each and ())
        )

    def thumbnail(self, rows: Any) -> Any:
        """From a hidden column, if this one was created with `thumbnails`."""
        if THUMBNAILS not in self._field.tracks:
            raise ConfigError(f"the column {self.name!r} has no thumbnails; create it with 'thumbnails': 64")
        return self._each(rows, THUMBNAILS, lambda sample: self._table._draft.codec.decode(sample, self._field.dtype))

    def file(self, rows: Any) -> Any:
        """The bytes of the file that a sample was given as, or None if it was no file."""
        return self._each(rows, DATA, lambda sample: sample and self._table._draft.codec.file(sample))

    def __getitem__(self, key: Any) -> Any:
        rows, *rest = key if isinstance(key, tuple) else (key,)
        if self.kind == "video" and rest and is_whole(rows) and (found := self._frames(rows, tuple(rest))) is not None:
            return found
        return self._each(
            rows, DATA, lambda sample: self._table._draft.codec.decode(sample, self._field.dtype, tuple(rest))
        )

    def __setitem__(self, key: Any, value: Any) -> None:
        rows, *rest = key if isinstance(key, tuple) else (key,)
        if not is_whole(rows):
            raise ConfigError(f"assign to one row of {self.name!r} at a time")
        if isinstance(value, Mapping):
            raise ConfigError(f"column {self.name!r}, row {rows}: a dict is no sample; give its values columns")
        if rest:
            if not isinstance(whole := self[rows], np.ndarray):
                raise ConfigError(f"column {self.name!r}, row {rows} holds no array; assign a whole sample")
            whole[tuple(rest)] = cast(unmasked(value), whole.dtype, f"column {self.name!r}, row {rows}")
            value = whole
        self._table[rows] = {self.name: value}

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _BATCH):
            yield from self[start : start + _BATCH]

    def __repr__(self) -> str:
        return f"<Column {self.name!r}: {len(self):,} rows of {self.kind} {self._field.dtype or ''}".rstrip() + ">"

    @property
    def _field(self) -> Field:
        self._table._draft.check(self.name)
        return self._table._draft.fields[self.name]

    def _each(self, key: Any, kind: str, convert: Any) -> Any:
        draft, rows = self._table._draft, self._table._rows(key)
        draft.check(self.name)
        track = draft.tracks[self.name][kind]
        stored: Rows = rows[[row not in track.waiting for row in rows.tolist()]] if track.waiting else rows
        found = dict(zip(stored.tolist(), fetch([track.index], stored, draft.codec.objects)[0], strict=True))
        values = [convert(found[row] if row in found else track.waiting[row]) for row in rows.tolist()]
        return values[0] if is_whole(key) else values

    def _frames(self, row: int, key: tuple[Any, ...]) -> Any:
        """Of a video that is in a chunk. A part of a sample cannot be held against its checksum."""
        draft, rows = self._table._draft, self._table._rows(row)
        track, objects = draft.tracks[self.name][DATA], draft.codec.objects
        (run,) = track.index.locate(rows, objects).tolist()
        if rows[0] in track.waiting or not run[WRITER]:
            return None
        entry = objects.header(name := chunk_key(run[WRITER], run[SERIAL]))[run[FIRST]].tolist()
        start, shape = entry[chunks.START], tuple(entry[chunks.SHAPE : chunks.SHAPE + entry[chunks.RANK]])
        sample, size = Sample(entry[chunks.ENCODING], shape, b""), entry[chunks.STOP] - start
        return encoding.frames(
            lambda a, b: objects.read(name, start + a, start + b), size, sample, self._field.dtype, key
        )


class Group:
    """The columns whose names start alike."""

    def __init__(self, table: Table, prefix: str) -> None:
        self._table, self._prefix = table, prefix

    def __getitem__(self, name: str) -> Any:
        return self._table[f"{self._prefix}{name}"]

    def __iter__(self) -> Iterator[str]:
        return (name.removeprefix(self._prefix) for name in self._table.columns if name.startswith(self._prefix))

    def __repr__(self) -> str:
        return f"<Group {self._prefix!r} of {', '.join(self)}>"
