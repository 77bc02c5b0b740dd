"""Works out where each of many files lies, from its coordinates or from the order of the files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.coding import Coding
from arrayflow.datasets.links import coordinates_of, grid_variables
from arrayflow.datasets.many.headers import Header
from arrayflow.datasets.many.recoding import common, timing
from arrayflow.errors import ConfigError, suggest

Span = tuple[int, int]


@dataclass
class Axis:
    """A dimension along which the files follow each other."""

    size: int
    spans: dict[Header, Span]  # of the files that have it
    is_new: bool = False  # whether no file has the dimension, so that each is one index of it
    is_time: bool = False


@dataclass
class Placing:
    folder: str
    headers: Sequence[Header]
    axes: dict[str, Axis] = field(default_factory=dict)

    def pair(self, first: Header, second: Header) -> str:
        return f"{self.folder}/{first.name} and {second.name}"

    def overlap(self, first: Header, second: Header, what: str) -> ConfigError:
        return ConfigError(
            f"{self.pair(first, second)} overlap in {what}; leave one out, or cut it where the other starts"
        )

    def mismatch(self, first: Header, second: Header, what: str) -> ConfigError:
        return ConfigError(
            f"the grids of {self.pair(first, second)} do not match: {what}; leave one out, regrid it, or choose "
            "others with variables="
        )


def place(folder: str, headers: Sequence[Header], concat_dim: str | None, keeps_order: bool) -> Placing:
    """With `keeps_order`, files follow each other along `concat_dim` as they are listed, whatever its coordinate."""
    placing = Placing(folder, headers)
    sizes: dict[str, dict[Header, int]] = {}
    for header in headers:
        for entry in header.entries.values():
            for dim, size in zip(entry.dims, entry.shape, strict=True):
                sizes.setdefault(dim, {})[header] = size
    runs = {dim: _runs(placing, dim, own) for dim, own in sizes.items()}
    varying = [dim for dim, own in runs.items() if own and len(own) > 1]
    concat_dim = concat_dim or (None if varying else _scalar_time(headers, folder))
    for dim in (dim for dim in sizes if dim != concat_dim):
        if runs[dim] is None and len(set(sizes[dim].values())) > 1:
            first, other = (
                next(iter(sizes[dim])),
                next(h for h, n in sizes[dim].items() if n != next(iter(sizes[dim].values()))),
            )
            what = f"{dim} is {sizes[dim][first]} and {sizes[dim][other]} long (concat_dim={dim!r} joins them)"
            raise placing.mismatch(first, other, what)
        if dim in varying:
            own = runs[dim] or []
            if concat_dim:
                raise placing.mismatch(own[0][1][0], own[1][1][0], f"they have other values of {dim}")
            placing.axes[dim] = _by_coordinate(placing, dim, own, is_alone=len(varying) == 1)
    if concat_dim:
        placing.axes[concat_dim] = _concatenated(placing, concat_dim, sizes, keeps_order)
    return placing


def data_variables(header: Header) -> list[str]:
    """Those that are neither coordinates nor a description of the grid, the largest first."""
    others = coordinates_of(header.entries, header.attrs) | grid_variables(header.entries)
    names = [name for name in header.entries if name not in others]
    return sorted(
        names, key=lambda name: (-len(header.entries[name].shape), -np.prod(header.entries[name].shape, dtype=float))
    )


Run = tuple[NDArray[Any], list[Header]]
"""Values of a coordinate, and the files that have just those."""


def _runs(placing: Placing, dim: str, files: dict[Header, int]) -> list[Run] | None:
    """None if the dimension has no coordinate."""
    headers = [each for each in files if dim in each.values and each.entries[dim].dims in ((dim,), ())]
    if not headers:
        return None
    if len(headers) < len(files):
        raise placing.mismatch(
            headers[0], next(each for each in files if each not in headers), f"only one has a coordinate {dim}"
        )
    values, attrs = common(headers, dim, placing.folder)
    coding, found = Coding.of(values[0].dtype, attrs, dim), dict[object, Run]()
    for header, stored in zip(headers, values, strict=True):
        key = tuple(stored.ravel().tolist()) if stored.dtype.hasobject else stored.tobytes()
        if key not in found:
            found[key] = (coding.decode(stored) if coding.is_packed else stored).ravel(), []
        found[key][1].append(header)
    first, *others = found.values()
    if (
        first[0].dtype.kind == "f"
        and not timing(headers[0], dim)
        and all(_is_close(first[0], each) for each, _ in others)
    ):
        return [(first[0], headers)]
    return [first, *others]


def _is_close(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Whether they differ only as one grid does in single and in double precision."""
    if first.shape != second.shape or not first.size:
        return False
    spacing = np.abs(np.diff(first)).min(initial=np.inf)
    return bool(np.abs(first - second).max() <= min(2.5e-7 * np.abs(first).max(), spacing / 100))


def _by_coordinate(placing: Placing, dim: str, runs: list[Run], is_alone: bool) -> Axis:
    is_time, everything = bool(timing(runs[0][1][0], dim)), np.concatenate([values for values, _ in runs])
    if everything.dtype.kind in "SUT":  # Names have no order but that of their files.
        order = {value: at for at, value in enumerate(dict.fromkeys(everything.tolist()))}
        size, indices = len(order), np.array([order[value] for value in everything.tolist()])
    else:
        distinct, indices = np.unique(everything, return_inverse=True)
        is_falling = next((values[1] < values[0] for values, _ in runs if len(values) > 1), False)
        size, indices = len(distinct), len(distinct) - 1 - indices if is_falling else indices
    spans, places = dict[Header, Span](), np.split(indices, np.cumsum([len(values) for values, _ in runs])[:-1])
    for (values, headers), own in zip(runs, places, strict=True):
        steps = np.diff(own)
        if (values != values).any() or (steps <= 0).any():
            raise ConfigError(
                f"the values of {dim} in {placing.folder}/{headers[0].name} are missing, repeated or not in the order "
                f"of those in {next(each[0].name for _, each in runs if each is not headers)}; mend them, or join a "
                f"list of the files as it is with concat_dim={dim!r}"
            )
        if (steps > 1).any():
            between = own[np.argmax(steps > 1)] + 1
            other = next(each[0] for (_, each), theirs in zip(runs, places, strict=True) if between in theirs)
            if is_time and is_alone:
                raise placing.overlap(headers[0], other, dim)
            raise placing.mismatch(headers[0], other, f"their values of {dim} differ, and overlap")
        spans |= dict.fromkeys(headers, (int(own[0]), int(own[-1]) + 1) if len(own) else (0, 0))
    return Axis(size, spans, is_time=is_time)


def _concatenated(placing: Placing, dim: str, sizes: dict[str, dict[Header, int]], keeps_order: bool) -> Axis:
    is_new = dim not in sizes
    if is_new and (near := suggest(dim, sizes)).startswith("did") and dim.lower() in map(str.lower, sizes):
        raise ConfigError(f"concat_dim={dim!r} would be a new dimension; {near}")
    lengths = dict.fromkeys(placing.headers, 1) if is_new else sizes[dim]
    if is_new and (other := next((each for each in lengths if dim in each.entries and each.entries[dim].dims), None)):
        raise ConfigError(f"concat_dim={dim!r} is a variable along {other.entries[dim].dims}; give that dimension")
    runs = _runs(placing, dim, lengths)
    is_time = bool(runs and timing(runs[0][1][0], dim))
    # A counter that starts again in each file is no overlap, if other times tell the steps apart.
    is_counter = bool(runs) and _has_other_times(list(lengths), dim, placing.folder)
    if runs and not keeps_order and not is_counter:
        axis = _by_coordinate(placing, dim, runs, is_alone=True)
        return Axis(axis.size, axis.spans, is_new, is_time)
    values = {header: own for own, headers in runs or () for header in headers}
    spans, ends, seen = {}, dict[object, int](), dict[object, Header]()
    for header, length in lengths.items():
        kind = next(iter(data_variables(header)), None)  # Files of other variables lie beside these.
        spans[header] = ends.get(kind, 0), ends.get(kind, 0) + length
        ends[kind] = spans[header][1]
        for value in values[header].tolist() if runs and not is_counter else ():
            if seen.setdefault((kind, value), header) is not header:
                raise placing.overlap(seen[kind, value], header, dim)
    return Axis(max(ends.values()), spans, is_new, is_time)


def _has_other_times(headers: list[Header], dim: str, folder: str) -> bool:
    """Whether the dimension's coordinate repeats while some other times along it do not."""

    def repeats(name: str) -> bool:
        values = np.concatenate([each.ravel() for each in common(headers, name, folder).values])
        return len(np.unique(values)) < len(values)

    first = headers[0]
    others = [
        name for name, entry in first.entries.items() if name != dim and entry.dims == (dim,) and timing(first, name)
    ]
    others = [name for name in others if all(name in each.values for each in headers)]
    return bool(others) and repeats(dim) and not all(map(repeats, others))


def _scalar_time(headers: Sequence[Header], folder: str) -> str | None:
    """The time that each file has one value of, as when it was saved from `isel(time=i)`."""
    first, found = headers[0], []
    for name in sorted(coordinates_of(first.entries, first.attrs)):
        if timing(first, name) and all(name in each.values and not each.values[name].ndim for each in headers):
            found += [name] * (len({each.item() for each in common(headers, name, folder).values}) > 1)
    return "time" if "time" in found else found[0] if len(found) == 1 else None
