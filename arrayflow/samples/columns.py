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
    """One column of a table, from `table["name"]`.

    `column[7]` is a sample, or None if the cell is empty, and `column[7, :64]` is a part of that sample. A slice, a
    list of row numbers or a mask gives a list of samples. Assigning to one row, or to a part of it, edits the table.

    Example:
        >>> table = af.samples.create("cells", {"image": "image"})
        >>> table.append({"image": np.zeros((2, 3), "uint8")})
        >>> column = table["image"]
        >>> column[0, 1] = 7
        >>> column[0].tolist()
        [[0, 0, 0], [7, 7, 7]]
    """

    def __init__(self, table: Table, name: str) -> None:
        self._table, self.name = table, name

    @property
    def kind(self) -> str:
        """The kind of sample that the column holds, such as "image" or "text"."""
        return self._field.kind

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The dtype of the samples. If the column was created without one, this is None until its first sample."""
        return None if self._field.dtype is None else np.dtype(self._field.dtype)

    @property
    def class_names(self) -> tuple[str, ...]:
        """The names of the classes of a "class_label" column, in the order of their numbers. It may be empty."""
        return self._field.class_names

    def shape(self, rows: Any = slice(None)) -> Any:
        """Look up the shapes of samples, which are stored apart so that the samples need not be read.

        Args:
            rows: A row number, a slice, a list of row numbers or a mask; by default all rows.

        Returns:
            A tuple for one row, or a list of tuples for several. An empty cell gives None.

        Example:
            >>> table = af.samples.create("cells", {"image": "image"})
            >>> table.extend({"image": np.ones((n, 5), "uint8")} for n in (2, 3))
            >>> table["image"].shape(), table["image"].shape(1)
            ([(2, 5), (3, 5)], (3, 5))
        """

        def decode(sample: Sample | None) -> Any:
            return sample and tuple(self._table._draft.codec.decode(sample, "int64").tolist())

        return (
            self._each(rows, SHAPES, decode)
            if SHAPES in self._field.tracks
            else self._each(rows, DATA, lambda each: each and ())
        )

    def thumbnail(self, rows: Any) -> Any:
        """Read small versions of pictures, which are stored apart if the column was created with `thumbnails`.

        Args:
            rows: A row number, a slice, a list of row numbers or a mask.

        Returns:
            A NumPy array for one row, or a list of them for several. An empty cell gives None.

        Raises:
            ConfigError: The column has no thumbnails.

        Example:
            >>> table = af.samples.create("cells", {"image": {"kind": "image", "thumbnails": 16}})
            >>> table.append({"image": np.ones((64, 32), "uint8")})
            >>> table["image"].thumbnail(0).shape
            (16, 8)
        """
        if THUMBNAILS not in self._field.tracks:
            raise ConfigError(f"the column {self.name!r} has no thumbnails; create it with 'thumbnails': 64")
        return self._each(rows, THUMBNAILS, lambda sample: self._table._draft.codec.decode(sample, self._field.dtype))

    def file(self, rows: Any) -> Any:
        """Read back the files that samples were given as, without decoding them.

        Args:
            rows: A row number, a slice, a list of row numbers or a mask.

        Returns:
            The file's bytes for one row, or a list for several. A sample that was not given as a file gives None.

        Example:
            >>> from PIL import Image
            >>> Image.new("L", (4, 4)).save("cell.png")
            >>> table = af.samples.create("cells", {"image": "image"})
            >>> table.append({"image": "cell.png"})
            >>> table["image"].file(0)[1:4]
            b'PNG'
        """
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
        """Read frames of a video that is stored in a chunk, by ranges. The sample's checksum cannot verify those."""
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
    """The columns whose names have one prefix, such as "meta/"."""

    def __init__(self, table: Table, prefix: str) -> None:
        self._table, self._prefix = table, prefix

    def __getitem__(self, name: str) -> Any:
        return self._table[f"{self._prefix}{name}"]

    def __iter__(self) -> Iterator[str]:
        return (name.removeprefix(self._prefix) for name in self._table.columns if name.startswith(self._prefix))

    def __repr__(self) -> str:
        return f"<Group {self._prefix!r} of {', '.join(self)}>"
