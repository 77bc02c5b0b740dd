"""Many NetCDF files as one dataset, combined by their coordinates as `xr.open_mfdataset` would."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

from arrayflow.datasets import links
from arrayflow.datasets.dataset import Dataset, described
from arrayflow.datasets.many.combining import Combiner
from arrayflow.datasets.many.headers import Header, Headers
from arrayflow.datasets.many.placing import data_variables, place
from arrayflow.datasets.opening import checked_count, in_file, open_dataset
from arrayflow.errors import ConfigError, GroupError, warn
from arrayflow.formats.conventions import OF_THE_END
from arrayflow.formats.documents import Document
from arrayflow.formats.files.series import FileSet, find_files, in_subfolders, is_pattern
from arrayflow.stores import Location, Store

MOST_FILES = 200_000


def is_file_list(value: object) -> TypeGuard[Sequence[Location]]:
    return (
        isinstance(value, list | tuple) and bool(value) and all(isinstance(each, str | os.PathLike) for each in value)
    )


def listed(stores: Sequence[Store]) -> FileSet:
    """The files of a list, which may have globs in it, as names in the folder that holds them all."""
    stores = [each for store in stores for each in _matches(store)]
    folder = stores[0].parent()
    for store in stores:
        while folder and not folder.holds(store):
            folder = folder.parent()
        if folder is None:
            raise ConfigError(f"{stores[0].url} and {store.url} lie in different stores; copy the files into one")
    assert folder is not None
    names = [store.url.removeprefix(folder.url).lstrip("/") for store in stores]
    return FileSet(folder.locate("<listed files>"), folder, names, is_listed=True)


def _matches(store: Store) -> list[Store]:
    files = find_files(store) if is_pattern(store) else None
    return [files.folder.child(name) for name in files.names] if files else [store]


def open_group(
    error: GroupError, concat_dim: Any = None, variables: Any = None, dropped: Collection[str] = ()
) -> Dataset:
    """The dataset that `af.open` found in place of an array. The other arguments count for many files only."""
    if isinstance(error.args[1], FileSet):
        return open_files(error.args[1], concat_dim, variables, dropped)
    return open_dataset(*error.args[1:])


def open_files(files: FileSet, concat_dim: Any = None, variables: Any = None, dropped: Collection[str] = ()) -> Dataset:
    """Only metadata and coordinates are read, and those only of files that are new or have changed.

    Args:
        variables: those that are wanted. The others need not fit together.
        dropped: those that are not.
    """
    if concat_dim is not None and not (isinstance(concat_dim, str) and concat_dim):
        raise ConfigError(f"concat_dim={concat_dim!r} must be the name of one dimension")
    if len(files.names) > MOST_FILES:
        raise ConfigError(f"{files.url} has over {MOST_FILES:,} files; append them in parts")
    if files.is_folder and (deeper := next(in_subfolders(files.folder), None)):
        warn(f"the files in the folders under {files.url}, such as {deeper}, are left out; to take all, add /**/*.nc")
    if len(files.names) == 1 and concat_dim is None:
        return replace(in_file(files.folder.child(files.names[0]), files.path), url=files.url, is_many=True)
    if len(set(files.names)) < len(files.names):
        twice = next(name for at, name in enumerate(files.names) if name in files.names[:at])
        raise ConfigError(f"{files.folder.locate(twice)} is listed twice, so it overlaps itself; leave one out")
    cache = Headers(files.folder, files.path)
    try:
        return _combined(files, cache, _chosen(cache.of(files.names), variables, dropped, files.url), concat_dim)
    finally:
        cache.save()


def _chosen(headers: list[Header], variables: Any, dropped: Collection[str], url: str) -> list[Header]:
    """With only the variables that are wanted, and without the files that have none."""
    if variables is None and not dropped:
        return headers
    known = dict.fromkeys(name for header in headers for name in header.entries)
    wanted, chosen = links.checked_names(variables, known, url) if variables is not None else None, []
    for header in headers:
        entries = header.entries
        kept = (
            set(entries)
            if wanted is None
            else links.with_companions(wanted, entries, links.coordinates_of(entries, header.attrs))
        )
        if wanted is None or kept.intersection(wanted):
            entries = {name: entry for name, entry in entries.items() if name in kept and name not in dropped}
            chosen.append(
                replace(header, entries=entries, values={k: v for k, v in header.values.items() if k in entries})
            )
    return chosen


def _combined(files: FileSet, cache: Headers, headers: list[Header], concat_dim: str | None) -> Dataset:
    placing = place(files.folder.url, headers, concat_dim, files.is_listed)
    headers = sorted(headers, key=lambda each: [axis.spans.get(each, (0, 0)) for axis in placing.axes.values()])
    holders: dict[str, list[Header]] = {}
    for header in headers:
        for name in header.entries:
            holders.setdefault(name, []).append(header)
    checked_count(files.url, holders)
    entries = {name: own[0].entries[name] for name, own in holders.items()}
    attrs = _attributes(headers, files.url)
    # Most files have the same variables, so each kind of file is looked at once.
    kinds = {tuple(each.entries): each for each in reversed(headers)}
    mains = {kind: next(iter(data_variables(each)), None) for kind, each in kinds.items()}
    coordinates = frozenset().union(*(links.coordinates_of(each.entries, each.attrs) for each in kinds.values()))
    bounded = {own: name for name, entry in entries.items() for own in links.named_by(entry.attrs, *links.BOUNDS)}
    combiner = Combiner(
        placing,
        cache,
        files.url,
        files.path,
        coordinates,
        links.grid_variables(entries),
        bounded,
        {each: mains[tuple(each.entries)] for each in headers},
    )
    # The data go first, since what is wrong with them says the most.
    made = {
        name: combiner.variable(name, holders[name])
        for name in sorted(holders, key=lambda name: name not in mains.values())
    }
    variables = {name: made[name] for name in holders}
    groups = tuple(dict.fromkeys(group for each in headers for group in each.groups))
    found = described(files.url, variables, attrs, format="netcdf", groups=groups, is_many=True)
    return replace(found, coordinates=found.coordinates | coordinates)


def _attributes(headers: list[Header], url: str) -> Document:
    """Those of the first file, as in xarray, but for those that would say that the dataset ends where that does."""
    first, last = headers[0].attrs, headers[-1].attrs
    found = first | {name: last[name] for name in OF_THE_END if name in first and name in last}
    extents = [name for name in first if name.startswith(("geospatial_", "spatial:bbox", "spatial:shape"))]
    stale = [name for name in extents if str(first[name]) != str(last.get(name))]
    stale += [name for name in ("time_coverage_duration",) if name in first and len(headers) > 1]
    if stale:
        warn(f"the attributes {', '.join(stale)} are true of only one file of {url}, and are left out")
    return {name: value for name, value in found.items() if name not in stale}
