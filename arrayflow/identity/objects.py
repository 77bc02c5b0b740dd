"""What we know about kinds of objects: which have no bearing on a result, and which hide their state."""

from __future__ import annotations

import copyreg
import io
import os
import struct
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Collection, ItemsView, Iterator, KeysView, ValuesView
from pathlib import PurePath
from typing import Any

import numpy as np

from arrayflow.identity.packages import is_installed, package_of

PLAIN = (type(None), type(...), bool, int, float, complex, str, range, slice, np.generic, np.dtype, PurePath)
"""Values that are known by their text."""

MACHINERY = {"threading", "_thread", "queue", "multiprocessing", "concurrent", "logging", "_io", "distributed"}
"""The packages of locks, loggers and the like. Their state says what is happening now, not what will be computed."""

_MORE_MACHINERY = ("_queue.", "asyncio.", "tqdm.", "rich.", "loguru.", "ipykernel.", "arrayflow.array.cache.")
_HANDLES = (
    "_ctypes.CFuncPtr",
    "cloudvolume.",
    "ctypes.CDLL",
    "distributed.variable.",
    "fsspec.core.OpenFile",
    "fsspec.mapping.",
    "h5netcdf.",
    "h5py.",
    "multiprocessing.managers.",
    "multiprocessing.shared_memory.",
    "netCDF4.",
    "nibabel.arrayproxy.",
    "pyarrow._dataset",
    "tensorstore.TensorStore",
    "tifffile.tifffile.TiffFile",
    "xarray.backends.file_manager.",
    "zarr.abc.store.Store",
)
_COPYING = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__deepcopy__", "__del__"}
_POINTER_BYTES = struct.calcsize("P")


class Tracked(ABC):
    """An array whose values lie in a store. A fingerprint says which array it is, and receipts track its values."""

    __slots__ = ()

    @abstractmethod
    def _hashed(self, portable: bool) -> object:
        """What stands for it in a fingerprint. A `portable` one leaves out where it is stored."""


class Summarised(ABC):
    """An object of ours that says what stands for it in a fingerprint, so that its private fields do not count."""

    @abstractmethod
    def _summary(self) -> list[Any] | None:
        """The values to hash in its place, or None to hash its fields after all."""


def is_plain(value: object) -> bool:
    """Unlike `isinstance`, this asks nothing of the object, which may answer every question with an error."""
    return issubclass(type(value), PLAIN)


def is_flat(items: Collection[Any]) -> bool:
    """Whether they are all Python's or NumPy's own numbers, strings and the like."""
    return all(issubclass(kind, PLAIN) and kind.__module__ in ("builtins", "numpy") for kind in set(map(type, items)))


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def is_a(value: object, *prefixes: str) -> bool:
    """Whether the full name of its class, or of a base, starts with one of these. It imports nothing."""
    return any(f"{kind.__module__}.{kind.__qualname__}".startswith(prefixes) for kind in type(value).__mro__)


def is_handle(value: object) -> bool:
    """Whether it leads to data or code that lies elsewhere, and may change while the object stays the same."""
    if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
        return value not in (sys.stdout, sys.stderr) and (value.closed or value.readable()) and _mode(value)[0] == "r"
    return is_a(value, *_HANDLES)


def is_machinery(value: object) -> bool:
    module = type(value).__module__
    return (
        package_of(module) in MACHINERY or isinstance(value, io.IOBase) or type_name(value).startswith(_MORE_MACHINERY)
    )


def is_pure_python(value: object) -> bool:
    """Whether all of its state is in its attributes, with none in a compiled base class."""
    kind = type(value)
    slots = len(slots_of(value)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ <= object.__basicsize__ + slots * _POINTER_BYTES and not kind.__itemsize__


def is_plain_instance(value: object) -> bool:
    """Whether it is a bag of attributes: a namespace, or of a class of the user's that does no pickling of its own."""
    kind = type(value)
    if type_name(value) in ("types.SimpleNamespace", "argparse.Namespace"):
        return True
    is_own = kind is not object and not any(is_installed(each.__module__) for each in kind.__mro__[:-1])
    return is_own and hasattr(value, "__dict__") and not any(_COPYING & set(vars(each)) for each in kind.__mro__[:-1])


def slots_of(value: object) -> list[object]:
    return [getattr(value, name, None) for name in copyreg._slotnames(type(value))]  # type: ignore[attr-defined]


def paths_in(handle: object) -> set[str]:
    """The texts among a handle's attributes, of which one may say where its data lies."""
    values = getattr(handle, "__dict__", {}).values()
    items = [item for value in values for item in (value if type(value) is tuple else [value])]
    return {str(item) for item in items if isinstance(item, str | os.PathLike)}


def contents(value: Any) -> list[Any] | None:
    """What a holder of values holds, for those that pickle cannot take or that lie among the machinery."""
    if type(value) is memoryview:
        return [np.asarray(value)]
    if isinstance(value, KeysView | ValuesView | ItemsView) and type(value).__module__ == "builtins":
        return list(value)
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, struct.Struct):
        return [value.format]
    if isinstance(value, io.BytesIO | io.StringIO):
        return [None if value.closed else value.getvalue()]
    if is_a(value, "multiprocessing.sharedctypes.Synchronized"):
        return [bytes(value.get_obj())]
    if is_a(value, "concurrent.futures._base.Future") and value.done() and not value.cancelled():
        return [value.exception() or value.result()]
    if is_a(value, "distributed.client.Future"):
        return [value.key]
    return value._summary() if issubclass(type(value), Summarised) else None


def pickled_parts(value: Any) -> list[Any] | str | None:
    """What pickle would store of an object: its parts, or the name that it goes by. None if it cannot be pickled."""
    try:
        reducer: Any = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced
        parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    except Exception:
        return None
    if is_a(value, "xarray.core.") and len(parts) > 2 and type(parts[2]) is tuple and "_close" in parts[2][1]:
        parts[2] = parts[2][0], {**parts[2][1], "_close": None}  # A loaded dataset still holds its file, to close it.
    if is_a(value, "scipy.spatial._ckdtree.cKDTree"):
        parts[2] = parts[2][1:]  # The nodes hold addresses, and follow from the points and their order.
    return parts


def _mode(file: io.IOBase) -> str:
    mode = getattr(file, "mode", "r")
    return mode if isinstance(mode, str) and mode else "r"
