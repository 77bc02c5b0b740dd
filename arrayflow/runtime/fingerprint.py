"""A fingerprint of a function that changes with what it computes, and is the same in a new process.

The user's own code is followed through its constants, defaults, closure, globals and helpers. Code from an
installed package counts by its name, the package's version and the text of its module.
"""

from __future__ import annotations

import functools
import gc
import os
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from arrayflow.array.handle import Array, view_of
from arrayflow.errors import PlanError
from arrayflow.identity.encoding import checksum, digest

_PLAIN = (type(None), type(...), bool, int, float, complex, str, range, slice, np.generic, np.dtype, PurePath)
# Their state says what is happening now, not what will be computed.
_MACHINERY = {"threading", "_thread", "queue", "multiprocessing", "concurrent", "logging", "_io", "distributed"}
_CLASS_NOISE = {"__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__", "_abc_impl"}


def fingerprint(value: object) -> str:
    return _Walk().visit(value)


def checked_fingerprint(value: object, arrays: list[Array] | None = None) -> str:
    """`arrays` gets those that the value holds."""
    try:
        return _Walk(arrays).visit(value)
    except RecursionError:
        raise PlanError("the function holds objects too deeply nested to fingerprint; pass version=") from None


def is_installed(module: str | None) -> bool:
    """Whether a module is part of Python, arrayflow or an installed package, rather than the user's own."""
    name = module or "__main__"
    if name == "__main__" or name not in sys.modules:
        return False
    path = getattr(sys.modules[name], "__file__", None) or next(iter(getattr(sys.modules[name], "__path__", ())), None)
    if path is None or name.partition(".")[0] == "arrayflow":
        return True
    return path.startswith(sysconfig.get_path("stdlib") + os.sep) or not {"site-packages", "dist-packages"}.isdisjoint(
        PurePath(path).parts
    )


class _Walk:
    def __init__(self, arrays: list[Array] | None = None) -> None:
        self._arrays = [] if arrays is None else arrays
        # The value is kept so that its id is not given to another.
        self._known: dict[int, tuple[object, str]] = {}

    def visit(self, value: Any) -> str:
        if isinstance(value, _PLAIN):
            return digest(type(value).__name__, repr(value))
        if id(value) not in self._known:
            self._known[id(value)] = (value, "cycle")
            self._known[id(value)] = (value, digest(type(value).__name__, self._parts(value)))
        return self._known[id(value)][1]

    def _all(self, values: Iterable[Any]) -> list[str]:
        return [self.visit(value) for value in values]

    def _parts(self, value: Any) -> object:
        kind = type(value)
        if kind in (bytes, bytearray):
            return checksum(value)
        if kind in (list, tuple):
            return self._all(value)
        if kind in (dict, types.MappingProxyType):
            return self._all(value), self._all(value.values())
        if kind in (set, frozenset):
            return sorted(self._all(value))
        if kind is np.ndarray:
            content = self._all(value.flat) if value.dtype.hasobject else checksum(value.tobytes())
            return str(value.dtype), value.shape, content
        if isinstance(value, Array):
            self._arrays.append(value)
            volume = view_of(value).volume
            computed = [each.meaning() for each in view_of(value).volumes if each.is_computed]
            return volume.identity, view_of(value).placement, *computed
        if isinstance(value, types.CodeType):
            shape = value.co_argcount, value.co_kwonlyargcount, value.co_varnames, value.co_names
            return checksum(value.co_code + value.co_exceptiontable), shape, self._all(value.co_consts)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.ModuleType):
            return _origin(value.__name__) if is_installed(value.__name__) else value.__name__
        if isinstance(value, type):
            if is_installed(value.__module__):
                return _origin(value.__module__), value.__qualname__
            return self._all([value.__bases__, {k: v for k, v in vars(value).items() if k not in _CLASS_NOISE}])
        return self._instance(value)

    def _function(self, function: types.FunctionType) -> object:
        # Its globals say where it was written. A decorator may have given it the name of another function.
        module = function.__globals__.get("__name__")
        closure = [_contents(cell) for cell in function.__closure__ or ()]
        if is_installed(module):
            return _origin(str(module)), function.__qualname__, self._all([function.__code__, closure])
        names = sorted(set(_names(function.__code__)))
        used = {name: function.__globals__[name] for name in names if name in function.__globals__}
        # `helpers.smooth(x)` uses an attribute of one of the user's modules.
        holders, seen = [*used.values(), *closure], set()
        for holder in holders:
            if isinstance(holder, types.ModuleType) and not is_installed(holder.__name__) and holder not in seen:
                seen.add(holder)
                found = {f"{holder.__name__}.{name}": vars(holder)[name] for name in names if name in vars(holder)}
                used |= found
                holders += found.values()
        settings = [function.__defaults__, function.__kwdefaults__, vars(function)]
        return self._all([function.__code__, *settings, closure, used])

    def _instance(self, value: Any) -> object:
        kind = type(value)
        if isinstance(value, types.MethodType):
            return self._all([value.__func__, value.__self__])
        if isinstance(value, np.ufunc):  # One from np.frompyfunc shows its function only to the collector.
            return value.__name__, self._all(part for part in gc.get_referents(value) if callable(part))
        if isinstance(value, property):
            return self.visit(value.fget)
        if isinstance(value, functools.cached_property):
            return self.visit(value.func)
        if isinstance(value, staticmethod | classmethod):
            return self.visit(value.__func__)
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):  # lru_cache, Numba and the like
            return self._all([kind, value.__wrapped__])
        if kind.__module__.partition(".")[0] in _MACHINERY:
            return kind.__qualname__
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:
            return self._all([kind, getattr(value, "__dict__", None), getattr(value, "__name__", None)])
        if isinstance(reduced, str):
            return getattr(value, "__module__", None), reduced
        return self._all([kind, *(list(part) if isinstance(part, Iterator) else part for part in reduced)])


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


@functools.cache
def _origin(module: str) -> tuple[str, str, str]:
    package = module.partition(".")[0]
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    if package == "arrayflow" or package in sys.stdlib_module_names:
        return module, "", ""
    text = checksum(Path(path).read_bytes()) if path.endswith(".py") and os.path.isfile(path) else ""
    return module, str(getattr(sys.modules.get(package), "__version__", "")), text
