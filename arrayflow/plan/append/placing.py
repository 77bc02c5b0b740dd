"""Whether new steps fit a dataset, where they go, and what its coordinate and other times are afterwards."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.inheriting import warn_of_lost
from arrayflow.datasets.dataset import MOST_HELD, Dataset, Variable
from arrayflow.datasets.labelled import in_memory
from arrayflow.datasets.links import BOUNDS, named_in
from arrayflow.datasets.times import encode_times, holds_times
from arrayflow.errors import ConfigError
from arrayflow.formats.conventions import OF_THE_END, PACKING, numbers
from arrayflow.formats.documents import Document


def check_alike(old: Dataset, new: Dataset, dim: str) -> None:
    if dim not in old.variables or old.variables[dim].dims != (dim,):
        raise ConfigError(f"{old.url} has no coordinate along {dim!r}; append along another, or choose a new target")
    ours, theirs = ({name for name, each in dataset.variables.items() if dim in each.dims} for dataset in (new, old))
    if theirs - ours:
        raise ConfigError(f"{old.url} has {_names(theirs - ours)} along {dim}, but the source has not; append them too")
    if ours - theirs:
        raise ConfigError(f"{old.url} has no {_names(ours - theirs)} along {dim}; choose the others with variables=")
    for name in sorted(ours):
        stored, given = old.variables[name], new.variables[name]
        if stored.sizes | {dim: 0} != given.sizes | {dim: 0}:
            raise ConfigError(
                f"{name} is {stored.sizes} in {old.url}, but {given.sizes} in the source; make them match"
            )
        units = [each.all_attrs.get("units") for each in (stored, given)]
        if stored.is_time != given.is_time or (not stored.is_time and all(units) and units[0] != units[1]):
            raise ConfigError(f"{name} is in {units[0]!r} in {old.url}, but in {units[1]!r} in the source; convert it")
    for name in (old.coordinates & new.coordinates) - ours:
        stored, given = old.variables[name], new.variables[name]
        if stored.sizes == given.sizes and stored.view.box.size > MOST_HELD:
            continue
        if stored.sizes != given.sizes or not _is_same(_values(old, name), _like(old, new, name)):
            raise ConfigError(
                f"the source has other values of {name} than {old.url}; reindex it to those, or drop that coordinate"
            )


def position(old: Dataset, new: Dataset, dim: str) -> int:
    """The index of the first new step. The steps are a run of those that are there, or follow them, or both."""
    had, given = _values(old, dim), _like(old, new, dim)
    if np.any(given != given) or len(np.unique(given)) < len(given):
        raise ConfigError(f"the source has a missing or repeated value of {dim}; give each step its own")
    if not had.size or not given.size:
        return len(had)
    if had.dtype.kind != given.dtype.kind or getattr(had[0], "calendar", "") != getattr(given[0], "calendar", ""):
        raise ConfigError(f"{dim} is like {had[0]!r} in {old.url}, but like {given[0]!r} in the source; convert it")
    start = int(next(iter(np.flatnonzero(had == given[0])), len(had)))
    shared = min(len(had) - start, len(given))
    if not _is_same(had[start : start + shared], given[:shared]) or np.isin(given[shared:], had).any():
        raise ConfigError(
            f"the source's {dim} from {given[0]} on is neither new to {old.url} nor a run of its steps; "
            "append the steps in order, or copy both into a new dataset"
        )
    joined = np.concatenate([had, given[shared:]])
    is_ordered = not old.variables[dim].is_text and (len(had) > 1 or old.variables[dim].is_time)
    orders = [order for order in (np.greater, np.less)[: len(had)] if is_ordered and order(had[1:], had[:-1]).all()]
    if orders and not any(order(joined[1:], joined[:-1]).all() for order in orders):
        raise ConfigError(
            f"{old.url} is sorted by {dim} up to {had[-1]}, and the source's {given[shared]} to {given[-1]} would "
            "break that; append the steps in order, or copy both into a new dataset"
        )
    return start


def check_same_steps(old: Dataset, new: Dataset, dim: str, start: int) -> None:
    """Refuse to replace steps that other times show to be other steps, as when `dim` counts from 0 in each file."""
    count, bounds = min(old.sizes[dim] - start, new.sizes[dim]), named_in(old.variables, *BOUNDS)
    for name, stored in old.variables.items():
        is_coordinate = (
            name in {*old.coordinates, *new.coordinates, *bounds} or stored.attrs.get("standard_name") == "time"
        )
        if (
            count
            and is_coordinate
            and name != dim
            and dim in stored.dims
            and stored.is_time
            and stored.view.box.size <= MOST_HELD
        ):
            axis = stored.dims.index(dim)
            had, given = (
                _values(old, name).take(range(start, start + count), axis),
                _like(old, new, name).take(range(count), axis),
            )
            if not _is_same(had, given):
                raise ConfigError(
                    f"{old.url} has the source's first {dim} already, but with another {name}, so another step would "
                    f"be lost; give each step its own {dim}, or copy all the files at once with concat_dim={dim!r}"
                )


def new_extents(old: Dataset, new: Dataset, dim: str, start: int) -> dict[str, Document]:
    """The attributes that the new steps outdate, by path, with their new values. None stands for one that has to go."""
    found: dict[str, Document] = {"": {}}
    if start + new.sizes[dim] > old.sizes[dim] > 0 and old.is_time(dim):
        found[""] = {name: new.attrs.get(name) for name in OF_THE_END if name in old.attrs}
        found[""] |= {name: None for name in ("time_coverage_duration",) if name in old.attrs}
    for name, stored in old.variables.items():
        had = numbers(stored.attrs.get("actual_range")) if dim in stored.dims else []
        if had and old.sizes[dim]:
            given = [] if stored.is_time else numbers(new.variables[name].attrs.get("actual_range"))
            if (both := [min(had + given), max(had + given)] if given else None) != had:
                found[name] = {"actual_range": both}
    warn_of_lost([name for changes in found.values() for name, value in changes.items() if value is None], old.url)
    return {path: changes for path, changes in found.items() if changes}


def extended(old: Dataset, new: Dataset, names: Iterable[str], dim: str, start: int) -> dict[str, Variable]:
    """Those variables with the new steps. Times that their units cannot count exactly all get finer ones."""
    found, is_recoded = {}, False
    for name in names:
        stored, given = old.variables[name], _like(old, new, name)
        attrs, axis, url = dict(stored.attrs), stored.dims.index(dim), stored.view.volume.url
        if not holds_times(given) or stored.view.dtype.kind in "mM":
            values = _spliced(stored.read(), stored.coding.encode(given, url), axis, start)
        else:
            wanted = {**stored.all_attrs, "dtype": stored.view.dtype}
            values, own = encode_times(given, wanted, url)
            if (own["units"], values.dtype) == (wanted["units"], stored.view.dtype):
                values = _spliced(stored.read(), values, axis, start)
            else:
                values, own = encode_times(_spliced(_values(old, name), given, axis, start), wanted, url)
                attrs, is_recoded = {key: value for key, value in attrs.items() if key not in PACKING} | own, True
        found[name] = values, attrs
    for name, (_, attrs) in found.items():
        # Bounds can no longer go by the units of what they bound.
        attrs.update(
            {key: value for key, value in old.variables[name].implied.items() if is_recoded and key not in attrs}
        )
    return {name: Variable.holding(old.variables[name].dims, *each) for name, each in found.items()}


def _values(dataset: Dataset, name: str) -> NDArray[Any]:
    variable = dataset.variables[name]
    if variable.is_time and variable.view.box.size:
        return np.asarray(in_memory(dataset, [name]).variables[name].values)
    return variable.coding.decode(variable.read())


def _like(old: Dataset, new: Dataset, name: str) -> NDArray[Any]:
    """The source's values as they would be read back from the target, so that a second append finds them there."""
    stored = old.variables[name]
    values = _values(new, name).transpose([new.variables[name].dims.index(dim) for dim in stored.dims])
    if stored.is_time:
        return values
    return stored.coding.decode(stored.coding.encode(values, stored.view.volume.url))


def _spliced(old: NDArray[Any], new: NDArray[Any], axis: int, start: int) -> NDArray[Any]:
    before, _, after = np.split(old, [start, start + new.shape[axis]], axis)
    return np.concatenate([part for part in (before, new, after) if part.size or part is new], axis)


def _is_same(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return first.shape == second.shape and bool(np.all((first == second) | (first != first) & (second != second)))


def _names(names: set[str]) -> str:
    return ", ".join(sorted(names)[:10])
