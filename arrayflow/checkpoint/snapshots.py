"""One host's copy of its tree."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.checkpoint import leaves, trees
from arrayflow.checkpoint.trees import Path
from arrayflow.errors import ConfigError
from arrayflow.formats.spec import MAX_AXES
from arrayflow.geometry import Box
from arrayflow.stores.concurrency import cores, for_each

_COPY_BYTES = 2**25  # that one thread takes at a time


class Snapshot:
    """The constructor checks and describes the tree. Its arrays are copied only by `take`."""

    def __init__(self, tree: Any) -> None:
        self.place = 0, 1  # the rank and world, unless the user gives them
        self.pieces: dict[Path, dict[Box, Any]] = {}
        self.tree = trees.encode(tree, self._described)

    def take(self) -> None:
        for value in (value for own in self.pieces.values() for value in own.values() if leaves.is_jax(value)):
            value.copy_to_host_async()
        copies: list[tuple[NDArray[Any], NDArray[Any]]] = []
        for own in self.pieces.values():
            for box, value in own.items():
                values, is_shared = leaves.on_host(value)
                own[box] = np.empty(values.shape, values.dtype.newbyteorder("=")) if is_shared else values
                if is_shared:
                    count = min(-(-values.nbytes // _COPY_BYTES), len(values)) if values.ndim else 0
                    parts = (np.array_split(each, count) if count > 1 else [each] for each in (own[box], values))
                    copies += zip(*parts, strict=True)
        for_each(lambda pair: np.copyto(*pair), copies, min(cores(), 8))

    def values(self, path: Path, box: Box) -> NDArray[Any]:
        if not box.size:
            return np.empty(box.shape)
        held, values = next(piece for piece in self.pieces[path].items() if piece[0].contains(box))
        return np.asarray(values[box.within(held)])

    def _described(self, path: Path, leaf: Any) -> dict[str, Any]:
        value = leaf.data if isinstance(leaf, leaves.Shard) else leaf
        leaves.check_array(value, path)
        shape = tuple(map(int, leaf.shape))
        if len(shape) > MAX_AXES:
            raise ConfigError(f"{trees.named(path)} has {len(shape)} axes, over the limit of {MAX_AXES}; reshape it")
        if isinstance(leaf, leaves.Shard):
            box = leaves.box_of(leaf.index, shape, path)
            if box.shape != tuple(value.shape):
                raise ConfigError(
                    f"the Shard of {trees.named(path)} has data of shape {tuple(value.shape)}, but its index takes "
                    f"{box.shape} of {shape}; make them match"
                )
            own = {box: value}
        elif leaves.is_jax(value):
            if not value.is_fully_addressable:
                self.place = sys.modules["jax"].process_index(), sys.modules["jax"].process_count()
            shards = (shard for shard in value.addressable_shards if shard.replica_id == 0)
            own = {leaves.box_of(shard.index, shape, path): shard.data for shard in shards}
        else:
            own = {Box.of(shape): value}
        self.pieces[path] = own
        facts = {"shape": shape, "dtype": leaves.type_name(value), "scalar": isinstance(leaf, np.generic)}
        return facts | {"boxes": [(box.start, box.stop) for box in own]}
