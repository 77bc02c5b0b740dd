"""The kinds of column, and what each lets in."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.casting import cast
from arrayflow.array.masked import unmasked
from arrayflow.array.specs import check_keywords, checked_dtype
from arrayflow.errors import ConfigError, suggest
from arrayflow.formats.spec import MAX_AXES
from arrayflow.geometry.axes import whole_numbers

MOST_COLUMNS, _LONGEST_NAME = 10_000, 1000
DATA, SHAPES, THUMBNAILS = "data", "shapes", "thumbnails"


class Kind(NamedTuple):
    types: str  # NumPy's letters
    ranks: range
    dtype: str | None = None  # If there is one, any numbers are taken that it holds exactly.


KINDS = {
    "generic": Kind("biufc", range(MAX_AXES + 1)),
    "image": Kind("biuf", range(2, 4)),
    "class_label": Kind("iu", range(2), "int64"),
    "bbox": Kind("iuf", range(1, 3), "float64"),
    "mask": Kind("biu", range(2, 5)),
    "text": Kind("", range(1)),
    "audio": Kind("iuf", range(1, 3)),
    "video": Kind("u", range(4, 5)),
    "dicom": Kind("iuf", range(2, 5)),
}


@dataclass(frozen=True, slots=True)
class Field:
    """A column's description. Its first sample settles the dtype, and a generic column's rank."""

    kind: str
    dtype: str | None = None
    ndim: int | None = None
    thumbnails: int = 0
    class_names: tuple[str, ...] = ()
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:16])  # tells it from an earlier column of its name

    HASHED_AS = (
        "Field(kind={kind}, dtype={dtype}, ndim={ndim}, thumbnails={thumbnails}, class_names={class_names}, id={id})"
    )

    @property
    def base(self) -> str:
        return self.kind.removeprefix("sequence[").removesuffix("]")

    @property
    def tracks(self) -> tuple[str, ...]:
        """The names of the column's tracks: one for its samples, and hidden ones for shapes and thumbnails."""
        return DATA, *[SHAPES] * (self.kind != "text"), *[THUMBNAILS] * bool(self.thumbnails)

    def admitted(self, value: Any) -> tuple[NDArray[Any], Field]:
        """Check a sample. Returns it as it will be stored, and the field with any dtype or rank that it settles."""
        if self.class_names and (
            isinstance(value, str) or (isinstance(value, list | tuple) and value and isinstance(value[0], str))
        ):
            value = np.reshape(list(map(self._class, np.ravel(value).tolist())), np.shape(value))
        try:
            values = unmasked(value)
            is_huge = isinstance(value, list | tuple) and values.dtype.kind == "f" and (values >= 2**63).any()
            if is_huge and all(isinstance(each, int) for each in np.array(value, object).flat):
                values = np.array(value, np.uint64)  # NumPy takes a mix of small and huge integers for floats.
        except (ValueError, TypeError, OverflowError) as error:
            raise ConfigError(f"it is no array ({error}); a ragged list needs a sequence column") from None
        if np.ma.is_masked(value):
            raise ConfigError("it has masked values; choose their value with filled()")
        kind, is_loose = KINDS[self.base], not hasattr(value, "dtype")
        wanted = np.dtype(self.dtype or values.dtype.name) if values.dtype.kind in "biufc" else values.dtype
        if values.dtype != wanted and (kind.dtype or is_loose or np.can_cast(values.dtype, wanted)):
            self._check_type(values.dtype if values.size or not is_loose else wanted)
            values = cast(values, wanted, "the column")
        after = self.after(values.dtype, values.shape)
        if self.class_names and values.size and not 0 <= values.min() <= values.max() < len(self.class_names):
            raise ConfigError(f"the class {values} is not among the {len(self.class_names)} class_names")
        return values, after

    def after(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Field:
        self._check_type(dtype)
        if self.dtype not in (None, dtype.name):
            raise ConfigError(f"its dtype is {dtype}, but the column's is {self.dtype}; convert it with astype()")
        ranks = KINDS[self.base].ranks if self.ndim is None else [self.ndim]
        if len(shape) not in ranks:
            raise ConfigError(
                f"its shape {shape} has rank {len(shape)}, but the column takes {' or '.join(map(str, ranks))}"
            )
        if self.base == "bbox" and (shape[-1] % 2 or not shape[-1]):
            raise ConfigError(f"its shape is {shape}, but a box has two numbers for each axis")
        ndim = len(shape) if self.base == "generic" else self.ndim
        return self if self.dtype and ndim == self.ndim else replace(self, dtype=dtype.name, ndim=ndim)

    def united(self, other: Field) -> Field | None:
        """Merge two writers' descriptions of one column. None if they settled its dtype or rank differently."""
        ours, theirs = (
            replace(a, dtype=a.dtype or b.dtype, ndim=b.ndim if a.ndim is None else a.ndim, id=self.id)
            for a, b in ((self, other), (other, self))
        )
        return ours if ours == theirs else None

    def _check_type(self, dtype: np.dtype[Any]) -> None:
        if dtype.kind not in KINDS[self.base].types:
            raise ConfigError(f"its dtype {dtype} does not suit the kind {self.base}; convert it, or use another kind")

    def _class(self, name: str) -> int:
        if name not in self.class_names:
            raise ConfigError(f"{name!r} is not among the class_names; {suggest(name, self.class_names[:50])}")
        return self.class_names.index(name)


def parse_schema(columns: Mapping[str, Any]) -> dict[str, Field]:
    if not isinstance(columns, Mapping):
        raise ConfigError("columns is a dict of names and kinds, such as {'image': 'image'}")
    check_names(list(columns))
    return {name: _parse_field(name, given) for name, given in columns.items()}


def check_names(names: list[str]) -> None:
    if len(names) > MOST_COLUMNS:
        raise ConfigError(f"a table has at most {MOST_COLUMNS:,} columns; put related values in one array")
    for name in names:
        if not isinstance(name, str) or "" in name.split("/") or len(name) > _LONGEST_NAME or name.count("/") > 32:
            raise ConfigError(f"{str(name)[:50]!r} cannot name a column; give short text, with '/' between groups")
    groups = {name[:at] for name in names for at, sign in enumerate(name) if sign == "/"}
    for name in groups.intersection(names):
        raise ConfigError(f"{name!r} would be both a column and a group; rename one")


def flattened(row: Any, prefix: str = "") -> dict[str, Any]:
    """The row with each nested dict, which stands for a group, turned into names such as "group/column"."""
    if not isinstance(row, Mapping) or prefix.count("/") > 32:
        raise ConfigError(f"a row is a dict by column name, not this {type(row).__name__}")
    found: dict[str, Any] = {}
    for name, value in row.items():
        found |= flattened(value, f"{prefix}{name}/") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return found


def _parse_field(name: str, given: Any) -> Field:
    settings = dict(given) if isinstance(given, Mapping) else {"kind": given}
    check_keywords(f"the column {name!r}", settings, ["kind", "dtype", "ndim", "thumbnails", "class_names"])
    plain = Field(str(settings.get("kind", "generic")))
    if plain.base not in KINDS or plain.kind not in (plain.base, f"sequence[{plain.base}]"):
        raise ConfigError(
            f"the column {name!r} has the unknown kind {plain.kind!r}; "
            f"{suggest(plain.kind, [*KINDS, 'sequence[image]'])}"
        )
    dtype, ndim = settings.get("dtype", KINDS[plain.base].dtype), settings.get("ndim")
    if isinstance(settings.get("class_names"), str):
        raise ConfigError(f"the class_names of the column {name!r} are one text; give a list")
    side, classes = settings.get("thumbnails") or 0, tuple(map(str, settings.get("class_names", ())))
    if dtype is not None and checked_dtype(dtype).kind not in KINDS[plain.base].types:
        raise ConfigError(f"the column {name!r} is {plain.kind}, which cannot be {dtype}; choose another dtype or kind")
    if (side and plain.kind not in ("image", "mask", "dicom")) or (classes and plain.base != "class_label"):
        raise ConfigError(
            f"the column {name!r} is {plain.kind}; thumbnails are for pictures, and class_names for labels"
        )
    return replace(
        plain,
        dtype=None if dtype is None else checked_dtype(dtype).name,
        ndim=None if ndim is None else whole_numbers("ndim", [ndim], 0)[0],
        thumbnails=64 if side is True else whole_numbers("thumbnails", [side], 0)[0],
        class_names=classes,
    )
