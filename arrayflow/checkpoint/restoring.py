"""Reads a step: first all that is wanted is checked and listed, then it is read, and then the tree is put together."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from arrayflow.checkpoint import leaves, trees
from arrayflow.checkpoint.folder import WHOLE, Folder, Record
from arrayflow.checkpoint.parameters import Parameter
from arrayflow.checkpoint.trees import Node, Path, named
from arrayflow.errors import ConfigError, CorruptDataError, NotFoundError, suggest
from arrayflow.geometry import Box
from arrayflow.stores import Store
from arrayflow.stores.concurrency import cores, for_each

Later = Callable[[], Any]


def restore(folder: Folder, step: int | None, select: Any, like: Any) -> Any:
    record = _record(folder, step)
    try:
        tree = folder.index(record)["tree"]
        reading = _Reading(folder.home(record.step, record.save), _chosen(tree, select))
        build = reading.plan(tree, like, ())
        reading.read()
    except CorruptDataError as error:
        if folder.record(record.step) != record:
            raise NotFoundError(
                f"step {record.step} of {folder.store.url} was pruned while it was read; restore a later one"
            ) from None
        raise CorruptDataError(f"step {record.step} is damaged: {error}; restore another step") from error
    return build()


class _Reading:
    def __init__(self, home: Store, chosen: set[Path] | None) -> None:
        self._home, self._chosen = home, chosen
        self._wanted: dict[tuple[Path, Box], Parameter] = {}
        self._values: dict[tuple[Path, Box], NDArray[Any]] = {}

    def plan(self, node: Node, like: Any, path: Path) -> Later:
        kind, branch = trees.kind_of(node), trees.branch_of(like)
        is_array = isinstance(like, leaves.Shard) or (hasattr(like, "shape") and not isinstance(like, type))
        is_branch = kind in trees.BRANCHES
        if like is not None and (is_branch != bool(branch) or (branch and (branch[0] == "dict") != (kind == "dict"))):
            raise ConfigError(
                f"{named(path)} is a {type(like).__name__} in like=, but was saved as {kind}; make them match"
            )
        if is_branch:
            return self._branch(node, like, path)
        if not is_array and not isinstance(like, int | float | complex | str | bytes | None):
            raise ConfigError(
                f"{named(path)} is a {type(like).__name__} in like=; give an array, a Shard or a ShapeDtypeStruct"
            )
        if kind == "array":
            return self._array(Parameter(self._home, node[kind]), like if is_array else None, path)
        if is_array and like.shape:
            raise ConfigError(f"{named(path)} is an array in like=, but was saved as a plain value; make them match")
        return lambda: trees.value_of(node)

    def read(self) -> None:
        def read(key: tuple[Path, Box]) -> None:
            try:
                self._values[key] = self._wanted[key].read(key[1])
            except CorruptDataError as error:
                raise CorruptDataError(f"in {named(key[0])}, {error}") from error

        for_each(read, self._wanted, max(cores(), min(self._home.read_concurrency, 8)))

    def _branch(self, node: Node, like: Any, path: Path) -> Later:
        kind, stored = trees.kind_of(node), trees.children(node)
        given = (trees.branch_of(like) or (kind, dict.fromkeys(stored)))[1]
        if kind != "dict" and len(given) != len(stored):
            raise ConfigError(
                f"{named(path)} has {len(given)} items in like=, but was saved with {len(stored)}; make them match"
            )
        parts: dict[Any, Later] = {}
        for key, each in given.items():
            if self._chosen is None or (*path, key) in self._chosen:
                if key not in stored:
                    raise ConfigError(
                        f"the checkpoint has no {named((*path, key))}; {suggest(key, list(map(str, stored))[:50])}"
                    )
                parts[key] = self.plan(stored[key], each, (*path, key))

        def build() -> Any:
            if kind == "dict":
                return (OrderedDict if isinstance(like, OrderedDict) else dict)(
                    (key, part()) for key, part in parts.items()
                )
            items = [parts[n]() if n in parts else None for n in given]
            if hasattr(like, "_fields"):
                return type(like)(*items)
            return tuple(items) if (isinstance(like, tuple) if like is not None else kind == "tuple") else items

        return build

    def _array(self, parameter: Parameter, like: Any, path: Path) -> Later:
        shape, name = parameter.shape, parameter.entry["dtype"]
        model = like.data if isinstance(like, leaves.Shard) else like
        expected = (
            shape if like is None else tuple(like.shape),
            leaves.type_name(model) if hasattr(model, "dtype") else name,
        )
        if expected != (shape, name):
            raise ConfigError(
                f"{named(path)} was saved with shape {shape} and dtype {name}, but like= has shape {expected[0]} and "
                f"dtype {expected[1]}; restore it as it was saved, and convert it then"
            )
        if leaves.is_torch(model):
            leaves.check_local(model, path)

        if leaves.is_jax(model) and sys.modules["jax"].dtypes.canonicalize_dtype(model.dtype) != model.dtype:
            raise ConfigError(
                f"JAX would narrow {named(path)} from {name}; set jax_enable_x64, or restore it with NumPy"
            )

        def want(index: Any) -> tuple[Path, Box]:
            self._wanted[key := (path, leaves.box_of(index, shape, path))] = parameter
            return key

        if isinstance(like, leaves.Shard):
            key = want(like.index)
            if tuple(getattr(model, "shape", key[1].shape)) != key[1].shape:
                raise ConfigError(
                    f"the Shard of {named(path)} has data of shape {tuple(model.shape)}, "
                    f"but its index takes {key[1].shape}"
                )
            return lambda: leaves.Shard(leaves.as_given(self._values[key], name, model), like.index, like.global_shape)
        if leaves.is_jax(like):
            jax = sys.modules["jax"]
            if like.sharding is not None:
                for index in like.sharding.addressable_devices_indices_map(shape).values():
                    want(index)
                return lambda: jax.make_array_from_callback(
                    shape, like.sharding, lambda index: leaves.as_numpy(self._values[want(index)], name)
                )
        key = want(...)
        if parameter.entry["scalar"] and not (leaves.is_jax(like) or leaves.is_torch(like)):
            return lambda: leaves.as_numpy(self._values[key], name)[()]
        return lambda: leaves.as_given(self._values[key], name, like)


def _record(folder: Folder, step: int | None) -> Record:
    for each in reversed(folder.listed()) if step is None else [step]:
        if (record := folder.record(each)).state == WHOLE:
            return record
    found = ", ".join(map(str, folder.published()[-20:]))
    way_out = f"choose from {found}" if found else "check the path, or see checkpoint.steps before restoring"
    raise NotFoundError(f"{folder.store.url} has no {'checkpoint' if step is None else f'step {step}'}; {way_out}")


def _chosen(tree: Node, select: Any) -> set[Path] | None:
    """The paths of the selected leaves, and of the branches above them."""
    if select is None:
        return None
    lineages = {path: [path[:n] for n in range(len(path) + 1)] for path, _ in trees.leaves(tree)}
    chosen: set[Path] = set()
    for each in select if isinstance(select, list | set) else [select]:
        if callable(each):
            found = list(filter(each, lineages))
        elif isinstance(each, str):
            found = [path for path, own in lineages.items() if any("/".join(map(str, at)) == each for at in own[1:])]
        else:
            found = [path for path, own in lineages.items() if (each if isinstance(each, tuple) else (each,)) in own]
        if not found:
            names = dict.fromkeys("/".join(map(str, at)) for own in lineages.values() for at in own[1:3])
            raise ConfigError(f"select={each!r} matches nothing in the checkpoint; {suggest(each, list(names)[:50])}")
        chosen.update(at for path in found for at in lineages[path])
    return chosen
