"""The arrays of NumPy, JAX and PyTorch, as NumPy's. A type that NumPy lacks is held as unsigned integers of its size.

A framework is only ever looked up among the modules that the user has imported.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.masked import unmasked
from arrayflow.checkpoint.trees import Path, named
from arrayflow.errors import ConfigError, require
from arrayflow.geometry import Box, Index
from arrayflow.geometry.axes import is_sequence, whole_numbers

_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
EXTRA_TYPES = {"bfloat16": "uint16", **{f"float8_{name}": "uint8" for name in _FLOAT8}}
_USUAL_TYPES = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


@dataclass(frozen=True)
class Shard:
    """One host's part of a larger array, as a leaf of the tree for `save`, or of `like=` for `restore`.

    Args:
        data: The values of the part. In `like=` it may be None, or anything with the shape and dtype to expect.
        index: Where the part lies in the whole array: a slice with no step for each axis, or for the first axes.
        global_shape: The shape of the whole array.

    Example:
        >>> from arrayflow.checkpoint import Shard, restore, save
        >>> parts = [Shard(np.array([1, 2]), slice(0, 2), [4]), Shard(np.array([3, 4]), slice(2, 4), [4])]
        >>> saves = [save("run", {"w": parts[rank]}, step=1, rank=rank, world=2) for rank in range(2)]
        >>> for pending in saves:
        ...     pending.result()
        >>> restore("run", like={"w": Shard(None, slice(1, 3), [4])})["w"].data
        array([2, 3])
    """

    data: Any
    index: Any
    global_shape: Sequence[int]

    @property
    def shape(self) -> Index:
        """The shape of the whole array, as a tuple of integers."""
        given = self.global_shape
        return whole_numbers("global_shape", given if is_sequence(given) else [given], 0)


def box_of(index: Any, shape: Index, path: Path) -> Box:
    if isinstance(index, Box):
        index = tuple(map(slice, index.start, index.stop))
    items = list(index) if isinstance(index, tuple | list) else [index]
    at = next((n for n, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [slice(None)] * (len(shape) - len(items[:at] + items[at + 1 :]))
    try:
        spans = [range(n)[item] for n, item in zip(shape, items, strict=True)]
        if all(span.step == 1 for span in spans):
            return Box((span.start for span in spans), (span.stop for span in spans))
    except (TypeError, ValueError, AttributeError, IndexError):
        pass
    raise ConfigError(
        f"the Shard of {named(path)} has the index {index!r}; give a slice with no step for each axis of {shape}"
    )


def is_jax(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def type_name(value: Any) -> str:
    dtype = value.dtype
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def bits_type(name: str) -> np.dtype[Any]:
    return np.dtype(EXTRA_TYPES.get(name, name))


def check_array(value: Any, path: Path) -> None:
    problem = None
    if not (
        isinstance(value, np.ndarray | np.generic)
        or is_torch(value)
        or (is_jax(value) and hasattr(value, "addressable_shards"))
    ):
        problem = (
            f"a {type(value).__name__}, and nothing is pickled; turn it into dicts, lists, arrays and plain values"
        )
    elif isinstance(value, np.ma.MaskedArray):
        problem = "a masked array; save its data and its mask apart"
    elif type_name(value) not in {*_USUAL_TYPES, *EXTRA_TYPES}:
        way_out = "save jax.random.key_data of it" if type_name(value).startswith("key") else "convert it to numbers"
        problem = f"of dtype {type_name(value)}; {way_out}"
    elif is_torch(value):
        check_local(value, path)
        if value.is_meta or str(value.layout) != "torch.strided":
            problem = "a sparse or meta tensor; give a dense one with values"
    if problem:
        raise ConfigError(f"{named(path)} is {problem}")


def check_local(tensor: Any, path: Path) -> None:
    if hasattr(tensor, "device_mesh"):
        raise ConfigError(f"{named(path)} is a DTensor; give its to_local() in a checkpoint.Shard")


def on_host(value: Any) -> tuple[NDArray[Any], bool]:
    """Its bits, and whether the user can still change those."""
    name = type_name(value)
    if is_torch(value):
        tensor = value.detach().resolve_conj().resolve_neg().cpu()
        if name in EXTRA_TYPES:
            tensor = tensor.view(getattr(sys.modules["torch"], "int16" if name == "bfloat16" else "uint8"))
        values, is_shared = tensor.numpy(), value.device.type == "cpu"
    else:
        # A JAX array on a CPU may be the very memory of the NumPy array that `device_put` was given.
        values, is_shared = unmasked(value), not is_jax(value) or any(d.platform == "cpu" for d in value.devices())
    return values.view(bits_type(name)) if name in EXTRA_TYPES else values, is_shared


def as_numpy(bits: NDArray[Any], name: str) -> NDArray[Any]:
    if name not in EXTRA_TYPES:
        return bits
    return np.asarray(bits.view(getattr(require("ml_dtypes", "checkpoint", f"A NumPy array of {name}"), name)))


def as_given(bits: NDArray[Any], name: str, like: Any) -> Any:
    """In the framework of `like`, and on its device."""
    if not is_torch(like):
        return (
            sys.modules["jax"].device_put(as_numpy(bits, name), like.sharding) if is_jax(like) else as_numpy(bits, name)
        )
    torch = sys.modules["torch"]
    tensor = torch.from_numpy(bits.view(np.int16) if name == "bfloat16" else bits).view(like.dtype)
    return tensor if like.is_meta else tensor.to(like.device)
