"""Opens a Zarr or N5 group, or a group of a NetCDF or HDF5 file, as a dataset. Only metadata is read."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import Any

from arrayflow.array import consolidation
from arrayflow.array.files import FileVolume, explained
from arrayflow.array.levels import if_readable
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.datasets.dataset import Dataset, Variable, described
from arrayflow.errors import ConfigError, ConflictError, NotFoundError
from arrayflow.formats.attributes import read_attributes
from arrayflow.formats.documents import read_document
from arrayflow.formats.files import Choice, netcdf
from arrayflow.formats.layout import PRIVATE
from arrayflow.formats.nodes import METADATA_KEYS, Node, read_node
from arrayflow.formats.spec import ZARR_FORMATS
from arrayflow.formats.zarr import fills
from arrayflow.stores import Store
from arrayflow.stores.concurrency import each_result
from arrayflow.stores.reading import ObjectFile

MOST_VARIABLES = 2000
JOURNAL = f"{PRIVATE}/append.json"
"""In the array of a dimension's coordinate."""


def open_dataset(store: Store, path: str | None = None, *, whole: bool = True) -> Dataset:
    """`path` is that of a group inside the file at `store`. Unless `whole`, an append may be half committed."""
    if path is not None:
        return in_file(store, path)
    group = read_node(store)
    if group is None or not group.is_group:
        raise NotFoundError(f"there is no group at {store.url}; check the path")
    checked_count(store.url, names := _members(store, group.format))
    nodes = each_result(lambda name: read_node(store.child(name), group.format), names, store.read_concurrency)
    members = {name: node for name, node in zip(names, nodes, strict=True) if node}
    variables = {name: _stored(store.child(name), node) for name, node in members.items() if not node.is_group}
    for name, variable in variables.items():
        if whole and variable.dims == (name,):
            _check_committed(store, name)
    groups = tuple(name for name in members if name not in variables)
    return described(store.url, variables, _attributes(group), format=group.format, groups=groups)


def variable_of(view: View, stored: Mapping[str, Any], name: str | None = None) -> Variable:
    """An array with its stored attributes. An axis with no name is named after the variable."""
    attrs, view = fills.from_zarr(view.volume.spec, stored), view.move_to((0,) * view.box.ndim)
    dims = [dim or f"{name + '_' if name else ''}dim_{axis}" for axis, dim in enumerate(view.frame.dims)]
    return Variable(replace(view, frame=replace(view.frame, dims=tuple(dims))), attrs)


def open_variable(store: Store) -> Variable:
    node = read_node(store, *ZARR_FORMATS)
    if node is None or node.is_group:
        raise NotFoundError(f"there is no array at {store.url}; restore it")
    return _stored(store, node)


def _stored(store: Store, node: Node) -> Variable:
    return variable_of(
        View.of(StoredVolume(store, node.layout(store.url), writable=False)), _attributes(node), store.name
    )


def _attributes(node: Node) -> dict[str, Any]:
    return read_attributes(node.attributes if node.format == "zarr2" else node.document, node.format)


def _members(store: Store, format: str) -> list[str]:
    names: list[str] = []
    with if_readable():
        names = [name for name in store.names() if name not in METADATA_KEYS and name != PRIVATE]
    # A web server lists nothing.
    listed = consolidation.listed(store, format) if not names and format in ZARR_FORMATS else []
    return names or [name for name in listed if name not in ("", ".", "..")]


def _check_committed(store: Store, dim: str) -> None:
    journal = None
    with if_readable():
        journal = read_document(store.child(dim), JOURNAL)
    if journal and journal.get("commit"):
        raise ConflictError(f"an append along {dim} to {store.url} is half committed; wait for it, or run it again")


def in_file(store: Store, path: str) -> Dataset:
    with explained(store):
        found = netcdf.contents(ObjectFile(store), path)
    checked_count(store.url, found.variables)
    variables = {}
    for name in found.variables:
        volume = FileVolume(store, "netcdf", Choice(f"{path}/{name}".lstrip("/")))
        variables[name] = variable_of(View.of(volume), volume.attributes, name)
    return described(store.locate(path), variables, found.attributes, format="netcdf", groups=tuple(found.groups))


def checked_count(url: str, names: Sized) -> None:
    if len(names) > MOST_VARIABLES:
        raise ConfigError(f"{url} has over {MOST_VARIABLES:,} members; open its arrays one by one")
