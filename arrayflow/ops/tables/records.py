"""Pages of named columns."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import ConfigError

_PREFIX = "column "


@dataclass(frozen=True, slots=True)
class Records:
    columns: dict[str, NDArray[Any]]
    keys: tuple[str, ...]
    adds: bool = False
    """Whether rows with one key become one, whose other columns are their sums. If not, they stay in their order."""
    refusal: str = ""
    """If set, two rows with one key are an error. This is its message, with {} for the key."""

    @property
    def length(self) -> int:
        return len(self.columns[self.keys[0]])

    @property
    def last(self) -> tuple[Any, ...]:
        return self._key(-1)

    def count_up_to(self, key: tuple[Any, ...]) -> int:
        return bisect.bisect_right(range(self.length), key, key=self._key)

    def cut(self, start: int, stop: int | None = None) -> Records:
        return self.picked(slice(start, stop))

    def picked(self, index: Any) -> Records:
        return replace(self, columns={name: column[index] for name, column in self.columns.items()})

    def join(self, parts: list[Records]) -> Records:
        # One with only the keys and no rows stands for a table whose columns are not known yet.
        parts = [each for each in parts if each.length or len(each.columns) > len(self.keys)] or parts[:1]
        if len(kinds := {each._kinds for each in parts}) > 1:
            one, other, *_ = (", ".join(f"{name} ({dtype})" for name, dtype in each) for each in sorted(kinds))
            raise ConfigError(
                f"the function returned the columns {one} for one block, and {other} for another; return the same "
                "names and dtypes for all"
            )
        columns = {name: np.concatenate([each.columns[name] for each in parts]) for name in parts[0].columns}
        return replace(self, columns=columns)

    def merged(self) -> Records:
        rows = self.picked(np.lexsort([self.columns[name] for name in reversed(self.keys)]))
        if not (self.adds or self.refusal) or not rows.length:
            return rows
        is_new = np.any([rows.columns[name][1:] != rows.columns[name][:-1] for name in self.keys], 0)
        if self.refusal and not is_new.all():
            raise ConfigError(self.refusal.format(*rows._key(int(is_new.argmin()))))
        starts = np.flatnonzero(np.concatenate([[True], is_new]))
        added = {n: c[starts] if n in self.keys else np.add.reduceat(c, starts) for n, c in rows.columns.items()}
        return rows if is_new.all() else replace(self, columns=added)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {_PREFIX + name: column for name, column in self.columns.items()}

    def of(self, arrays: Mapping[str, NDArray[Any]]) -> Records:
        return replace(self, columns={n.removeprefix(_PREFIX): arrays[n] for n in arrays if n.startswith(_PREFIX)})

    def _key(self, row: int) -> tuple[Any, ...]:
        return tuple(self.columns[name][row].item() for name in self.keys)

    @property
    def _kinds(self) -> tuple[tuple[str, str], ...]:
        return tuple((name, "text" if c.dtype.kind == "U" else str(c.dtype)) for name, c in self.columns.items())
