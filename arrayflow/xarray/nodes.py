"""Whatever is at a URL, as a dataset or a tree of them."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from arrayflow.api.array import Array, view_of
from arrayflow.api.opening import open
from arrayflow.api.plan import Plan, only_step, renewed, result_view
from arrayflow.array.inheriting import view_attributes
from arrayflow.array.levels import level_paths, open_level
from arrayflow.array.opening import without_prefix
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.datasets.dataset import Dataset, described
from arrayflow.datasets.labelled import UNNAMED
from arrayflow.datasets.many import is_file_list, listed, open_files, open_group
from arrayflow.datasets.opening import open_dataset, variable_of
from arrayflow.errors import ConfigError, GroupError, NotFoundError
from arrayflow.formats.attributes import read_attributes
from arrayflow.formats.files.series import FileSet
from arrayflow.formats.nodes import read_node
from arrayflow.formats.spec import ZARR_FORMATS
from arrayflow.runtime.bundle import Bundle
from arrayflow.stores import Store, open_store
from arrayflow.stores.readonly import ReadOnlyStore
from arrayflow.stores.sources import is_stored, source_store

_DEEPEST = 32

StorageOptions = Mapping[str, Any] | None


def open_node(
    source: Any, group: str | None, options: StorageOptions, dropped: Collection[str], **choice: Any
) -> Dataset:
    """`choice` has `level`, `series` and `concat_dim`."""
    concat_dim = choice.pop("concat_dim")
    if isinstance(source, Plan):
        if isinstance(step := only_step(renewed(source)), Bundle):
            return step.output.before_the_run()
        return _alone(result_view(source, "the source of open_dataset"))
    if is_file_list(source):
        files = listed([open_store(each, options=options) for each in source])
        return open_files(replace(files, path=(group or "").strip("/")), concat_dim, dropped=dropped).checked()
    if isinstance(source, Array):
        return _alone(view_of(source))
    place = _place(source, group, options)
    try:
        array = open(place, storage_options=options, **choice)
    except GroupError as error:
        if choice["level"] and error.args[1].url == source_store(place, options=options).url:
            raise NotFoundError(
                f"{error.args[1].url} is no pyramid, so it has no level {choice['level']}; leave level out"
            ) from None
        return open_group(error, concat_dim, dropped=dropped).checked()
    return _alone(view_of(array))


def open_tree(source: Any, group: str | None, options: StorageOptions) -> dict[str, Dataset]:
    url = _place(source, group, options)
    try:
        array = open(url, storage_options=options)
    except GroupError as error:
        if isinstance(error.args[1], FileSet):
            return {"/": open_group(error).checked()}
        store, path = error.args[1:]
        # For a pyramid of datasets, the error is about its first level.
        return dict(_walk(source_store(url, options=options) if path is None else store, path, "/"))
    volume = view_of(array).volume
    if isinstance(volume, StoredVolume):
        store = source_store(without_prefix(url)[0], options=options)
        if store.url != volume.url:
            return dict(_walk(store, None, "/"))
    return {"/": _alone(view_of(array))}


def _walk(store: Store, path: str | None, name: str) -> Iterator[tuple[str, Dataset]]:
    if name.count("/") > _DEEPEST:
        raise ConfigError(f"{store.url} lies over {_DEEPEST} groups deep; open a group further in")
    node = read_node(store) if path is None else None
    levels = level_paths(store, node) if node else []
    try:
        opened = {level: open_level(store, node, level) for level in levels if node}
    except GroupError:
        opened = {}
    if node and opened:
        attrs = read_attributes(node.attributes if node.format == "zarr2" else node.document, node.format)
        yield name, described(store.url, {}, attrs)
        for level, each in opened.items():
            yield f"{name}{level}", _alone(View.of(each.volume()))
        groups = ["labels"] if node.format in ZARR_FORMATS and read_node(store.child("labels"), node.format) else []
    else:
        yield name, (dataset := open_dataset(store, path).checked())
        groups = list(dataset.groups)
    for group in groups:
        place, inner = (store.child(group), None) if path is None else (store, f"{path}/{group}".lstrip("/"))
        yield from _walk(place, inner, f"{name}{group}/")


def _alone(view: View) -> Dataset:
    variable = variable_of(view, view_attributes(view)[0])
    return Dataset(view.volume.url, {UNNAMED: variable}, frozenset(), {}, format="array")


def _place(source: Any, group: str | None, options: StorageOptions) -> Any:
    """What `af.open` takes for that group of the source."""
    if not is_stored(source):
        raise ConfigError(
            "engine='arrayflow' opens a path, a URL, a list of them, a plan, a zarr-python store or group, an Icechunk "
            f"session or kerchunk references, not {type(source).__name__}"
        )
    if not (group := (group or "").strip("/")):
        return source
    store = source_store(without_prefix(source)[0], options=options)
    is_path = isinstance(source, str | os.PathLike) and not isinstance(store, ReadOnlyStore)
    return f"{str(source).rstrip('/')}/{group}" if is_path else store.child(group)
