"""Hashes a value together with everything that it leads to.

The user's own code is followed through its constants, defaults, closure, globals and helpers. Code from an installed
package counts by its name, the package's version and the text of its module, and arrayflow's own by its name.
Other objects count by what pickle would store of them.

The hashes are stored in receipts. A change here must keep those of the values that were hashed soundly before.
"""

from __future__ import annotations

import functools
import gc
import importlib.util
import marshal
import sys
import types
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, TypeGuard

import numpy as np

from arrayflow.identity import objects, packages
from arrayflow.identity.arrays import array_checksum, tensor_checksum
from arrayflow.identity.bytecode import Uses, names_in, uses_of
from arrayflow.identity.encoding import checksum, digest, encode
from arrayflow.identity.names import hashed_module, public_name
from arrayflow.identity.objects import PLAIN, Tracked, is_a
from arrayflow.identity.packages import is_installed, is_installed_module
from arrayflow.identity.sources import is_in_set_order

Namespace = Mapping[str, Any]
Checksums = dict[int, tuple[object, str]]
"""Those of arrays, by their ids. Several walks over one function share them."""

_SIMPLE = frozenset({type(None), bool, float, complex, str})
_CLASS_NOISE = {"__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__", "_abc_impl"}
# pydantic derives these from a model's fields, and they hold addresses.
_CLASS_NOISE |= {
    f"__pydantic_{name}__"
    for name in ("core_schema", "validator", "serializer", "setattr_handlers", "parent_namespace")
}
_MANY, _MOST_LISTS = 1024, 8
_long_lists: dict[str, list[str]] = {}  # the hashes of their items, by `_content`
# These wrap a function, and their other attributes are caches or options.
CACHING_WRAPPERS = ("functools._lru_cache_wrapper", "numba.")
_THIN_WRAPPERS = (*CACHING_WRAPPERS, "numpy.", "jax", "torch._dynamo.")


class Bound:
    """A value, with the variable or attribute that holds it."""

    __slots__ = ("holder", "module", "name", "uses", "value")

    def __init__(self, holder: Any, module: str, name: str, value: Any, uses: Uses | None = None) -> None:
        """`holder` is a namespace or a closure's cell. `uses` is of the function that names it, if one does."""
        self.holder, self.module, self.name, self.value, self.uses = holder, module, name, value, uses


class Hashed(str):
    """A hash that has been worked out already."""


class ModuleCopy(types.ModuleType):
    """A user's module as it was at one time. It is pickled by value, with the names in `__used__`."""

    def __reduce__(self) -> tuple[object, ...]:
        return ModuleCopy, (self.__name__,), {name: vars(self)[name] for name in ("__used__", *self.__used__)}


class Walk:
    """Subclasses leave parts out of the hash, or take notes on the way."""

    keeps_namesakes = True
    """Whether a global counts when the function only uses an attribute of the same name, such as `log` and `np.log`."""
    knows_public_names = True
    """Whether arrayflow's own public functions count by their names alone."""

    def __init__(self, checksums: Checksums | None = None) -> None:
        self.checksums: Checksums = {} if checksums is None else checksums
        self.known: dict[int, tuple[Any, str]] = {}  # The value is kept so that its id is not given to another.
        self.namespaces: dict[int, Namespace] = {}  # of the user's modules that have been reached
        self._attribute_dicts: dict[int, object] = {}
        if main := sys.modules.get("__main__"):
            self.namespaces[id(vars(main))] = vars(main)

    def visit(self, value: Any) -> str:
        kind = type(value)
        if kind in _SIMPLE or (kind is int and value.bit_length() < 14_000):  # The same as below, but quicker.
            return checksum(f"({kind.__name__!r}, {repr(value)!r})".encode(errors="surrogatepass"))
        if kind is Hashed:
            return str(value)
        if kind is Bound:
            return self._bound(value)
        if issubclass(kind, PLAIN):
            return self._plain(value)
        if id(value) not in self.known:
            self.known[id(value)] = (value, "cycle")
            try:
                self.known[id(value)] = (value, self._hash(value))
            except RecursionError:
                raise
            except Exception:  # A proxy may raise for any attribute.
                self._cannot_see(value)
                self.known[id(value)] = (value, digest(kind.__name__))
        return self.known[id(value)][1]

    def _all(self, values: Iterable[Any]) -> list[str]:
        items = list(values)
        if len(items) < _MANY or (content := _content(items)) is None:
            return list(map(self.visit, items))
        # A run looks at a large mapping several times, and hashing its items one by one is slow.
        if (found := _long_lists.get(content)) is None:
            if len(_long_lists) >= _MOST_LISTS:
                _long_lists.clear()
            found = _long_lists[content] = list(map(Walk().visit, items))
        return found

    def _hash(self, value: Any) -> str:
        return digest("module" if type(value) is ModuleCopy else type(value).__name__, self._parts(value))

    def _plain(self, value: Any) -> str:
        kind = type(value)
        if kind is int:  # It is too long for Python to write in decimal.
            return digest("int", hex(value))
        if is_installed(kind.__module__):
            return digest(kind.__name__, encode(value) if isinstance(value, np.generic) else repr(value))
        if isinstance(value, Enum) and not any(is_own_code(getattr(m, "fget", m)) for m in vars(kind).values()):
            return digest(kind.__name__, repr(value))
        if id(value) not in self.known:
            self.known[id(value)] = (value, "cycle")
            base: Any = next(each for each in kind.__mro__ if issubclass(each, PLAIN) and is_installed(each.__module__))
            state = [kind, base.__repr__(value), getattr(value, "__dict__", None)]
            self.known[id(value)] = (value, digest(kind.__name__, self._all(state)))
        return self.known[id(value)][1]

    def _parts(self, value: Any) -> object:
        kind = type(value)
        if kind in (bytes, bytearray):
            return checksum(value)
        if kind in (list, tuple):
            return self._sequence(value)
        if kind in (dict, types.MappingProxyType):
            return self._dict(value)
        if kind in (set, frozenset):
            return sorted(self._all(value))
        if kind is np.ndarray:
            content = self._all(value.flat) if value.dtype.hasobject else self._checksum(value)
            return str(value.dtype), value.shape, content
        if issubclass(kind, Tracked):
            return self._tracked(value)
        if kind is types.CodeType:
            return self._code(value)
        if kind is types.FunctionType:
            return self._function(value)
        if issubclass(kind, types.ModuleType):
            return self._origin(value.__name__) if is_installed_module(value) else self._module(value)
        if issubclass(kind, type):
            if is_installed(value.__module__):
                return self._origin(value.__module__), value.__qualname__
            metaclass = [] if is_installed(kind.__module__) else [kind]
            return self._all([value.__bases__, self._members(value), *metaclass])
        return self._instance(value)

    def _sequence(self, items: Iterable[Any]) -> object:
        return self._all(items)

    def _dict(self, items: Mapping[Any, Any]) -> object:
        keys = list(items)
        if id(items) not in self._attribute_dicts and self._ignores_order(keys):
            keys.sort(key=repr)
        return self._all(keys), self._all([items[key] for key in keys])

    def _ignores_order(self, keys: list[Any]) -> bool:
        return is_in_set_order(tuple(keys), self.namespaces.values())

    def _attributes(self, items: Any) -> Any:
        """Marks a dict of names, whose order never comes from a set."""
        if type(items) is dict:
            self._attribute_dicts[id(items)] = items
        return items

    def _checksum(self, array: Any) -> str:
        if id(array) not in self.checksums:
            found = array_checksum(array) if isinstance(array, np.ndarray) else tensor_checksum(array)
            self.checksums[id(array)] = array, found
        return self.checksums[id(array)][1]

    def _tracked(self, array: Tracked) -> object:
        return array._hashed(portable=False)

    def _origin(self, module: str) -> object:
        return packages.origin(hashed_module(module))

    def _code(self, code: types.CodeType) -> object:
        shape = code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_names
        return checksum(code.co_code + code.co_exceptiontable), shape, self._all(code.co_consts)

    def _members(self, kind: type) -> dict[str, Any]:
        members = {name: member for name, member in vars(kind).items() if name not in _CLASS_NOISE}
        for name in [name for name in members if not name.startswith("__")]:
            members[name] = Bound(None, kind.__module__, f"{kind.__qualname__}.{name}", members[name])
        return self._attributes(members)  # type: ignore[no-any-return]

    def _bound(self, bound: Bound) -> str:
        """A module that is used only as in `config.GAIN` counts by the attributes that are named, and not whole."""
        if _is_own_module(bound.value) and bound.uses and bound.name not in bound.uses.bare:
            return digest("module", bound.value.__name__)
        return self.visit(bound.value)

    def _module(self, module: types.ModuleType) -> object:
        names = sorted(name for name in vars(module) if not name.startswith("__") or name == "__getattr__")
        return module.__name__, names, self._all([self._in(vars(module), name) for name in names])

    def _in(self, namespace: Namespace, name: str, uses: Uses | None = None) -> Bound:
        self.namespaces[id(namespace)] = namespace
        return Bound(namespace, str(namespace.get("__name__")), name, namespace[name], uses)

    def _function(self, function: types.FunctionType) -> object:
        # Its globals say where it was written. A decorator may have given it the name of another function.
        namespace, code = function.__globals__, function.__code__
        cells = list(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if is_installed(namespace.get("__name__")):
            return self._installed_function(function, [cell_value(cell) for _, cell in cells])
        self.namespaces[id(namespace)] = namespace
        uses = uses_of(code)
        closure = [Bound(cell, "", name, cell_value(cell), uses) for name, cell in cells]
        names = uses.names if self.keeps_namesakes else uses.globals
        used = {name: self._in(namespace, name, uses) for name in sorted(names) if name in namespace}
        held = [each.value for each in (*used.values(), *closure)]
        texts = {each for each in (*held, *(function.__defaults__ or ())) if type(each) is str}
        used |= self._by_name(function, uses, sorted((uses.strings | texts) - {function.__doc__}))
        # `helpers.smooth(x)` uses an attribute of one of the user's modules.
        holders, seen = [*used.values(), *closure], set()
        for module in (holder.value for holder in holders):
            if _is_own_module(module) and module not in seen:
                seen.add(module)
                own = [name for name in sorted({*uses.names, "__getattr__"}) if name in vars(module)]
                found = {f"{module.__name__}.{name}": self._in(vars(module), name, uses) for name in own}
                used |= found
                holders += found.values()
        settings = [function.__defaults__, *map(self._attributes, (function.__kwdefaults__, vars(function)))]
        return self._all([code, *settings, closure, self._attributes(used)])

    def _installed_function(self, function: types.FunctionType, closure: list[object]) -> object:
        if self.knows_public_names and (name := public_name(function)):
            return name
        origin = self._origin(function.__globals__["__name__"])
        return origin, function.__qualname__, self._all([function.__code__, closure])

    def _by_name(self, function: types.FunctionType, uses: Uses, texts: list[str]) -> dict[str, Bound]:
        """What the function reaches through an import of its own, or through a string."""
        namespace, found, imports = function.__globals__, {}, list(uses.imports)
        if uses.evaluates:
            names = {name for text in texts for name in names_in(text)}
            found = {name: self._in(namespace, name) for name in sorted(names - uses.globals) if name in namespace}
            builtins = uses.globals - set(namespace)
            if ("globals" in builtins and not found) or ({"eval", "exec"} & builtins and not names):
                self._cannot_see("the names that it looks up as it runs")
        if "__subclasses__" in uses.names:
            self._cannot_see("the subclasses that it looks up as it runs")
        if is_dynamic := not uses.names.isdisjoint(("import_module", "__import__")):
            imports += [(text, 0, ("__name__",)) for text in texts if all(map(str.isidentifier, text.split(".")))]
        for name, level, members in imports:
            try:
                name = importlib.util.resolve_name("." * level + name, namespace.get("__package__"))
                if packages.is_own_package(name):
                    module = __import__(name, fromlist=members)
                    alias = "" if members else module.__name__
                    found[f"import {name}"] = Bound(None, "", alias, module, None if is_dynamic else uses)
                else:
                    self._imports(name)
            except (Exception, SystemExit):
                self._cannot_see(f"the module {name}, which cannot be imported here")
        if is_dynamic and imports == uses.imports:
            self._cannot_see("the modules that it imports as it runs")
        return found

    def _instance(self, value: Any) -> object:
        kind = type(value)
        if kind is types.MethodType:
            return self._all([value.__func__, value.__self__])
        if kind is np.ufunc:  # One from np.frompyfunc shows its function only to the collector.
            return value.__name__, self._all(part for part in gc.get_referents(value) if callable(part))
        if issubclass(kind, property):
            return self.visit(value.fget)
        if issubclass(kind, functools.cached_property):
            return self.visit(value.func)
        if issubclass(kind, staticmethod | classmethod):
            return self.visit(value.__func__)
        if self._is_wrapper(value):
            return self._all([kind, value.__wrapped__])
        return self._object(value)

    def _is_wrapper(self, value: object) -> bool:
        return is_wrapper(value) and objects.type_name(value).startswith(_THIN_WRAPPERS)

    def _object(self, value: Any) -> object:
        kind = type(value)
        if is_a(value, "torch.Tensor"):
            facts = str(value.dtype), tuple(value.shape), value.device.type, self._checksum(value)
            return facts, self._all([kind, self._attributes(vars(value))])
        if value is getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None):
            return "shared"  # Each process seeds it anew. SciPy's distributions hold it, though only `rvs` uses it.
        if (held := objects.contents(value)) is not None:
            return self._all(held)
        is_handle = objects.is_handle(value)
        if not is_handle and objects.is_machinery(value):
            return kind.__qualname__
        parts = (issubclass(kind, np.ndarray) and self._array_parts(value)) or objects.pickled_parts(value)
        if is_handle or (parts is None and not objects.is_pure_python(value)):
            self._cannot_see(value, objects.paths_in(value) if parts else set())
        attributes = self._attributes(getattr(value, "__dict__", None))
        if parts is None:
            slots = [] if is_handle else objects.slots_of(value)
            return self._all([kind, None if is_handle else attributes, getattr(value, "__name__", None), *slots])
        # The user's class may keep attributes from pickle, which count all the same where the function runs unpickled.
        more = [attributes] if attributes and not is_installed(kind.__module__) and _lacks(parts, attributes) else []
        if isinstance(parts, str):
            return (getattr(value, "__module__", None), parts, *self._all([kind, *more] if more else []))
        for state in parts[2:3]:
            list(map(self._attributes, state if type(state) is tuple else [state]))
        return self._all([kind, *parts, *more])

    def _array_parts(self, array: Any) -> list[Any] | None:
        """What pickle would store of a memory map, a masked array or the like, without the copy that pickle makes."""
        is_masked = isinstance(array, np.ma.MaskedArray)
        base: Any = np.ma.MaskedArray if is_masked else np.ndarray
        if array.dtype.hasobject or type(array).__reduce__ is not base.__reduce__:
            return None
        is_fortran, planes = array.flags.fnc, [array, *([np.ma.getmaskarray(array)] if is_masked else [])]
        hashes = [Hashed(digest("bytes", self._checksum(each.T if is_fortran else each))) for each in planes]
        state = 1, array.shape, array.dtype, is_fortran, *hashes, *([array._fill_value] if is_masked else [])
        return [*array[None][:0].__reduce__()[:2], state]

    def _imports(self, module: str) -> None:
        """Called for an installed module that a function imports as it runs."""

    def _cannot_see(self, what: object, paths: set[str] | None = None) -> None:
        """Called with an object that hides its state, or with the words for something else that is hidden."""


def _content(items: list[Any]) -> str | None:
    """A checksum that is quick to take, for Python's numbers and strings, or for NumPy's numbers of one type."""
    first, *others = kinds = set(map(type, items))
    if kinds <= {*_SIMPLE, int}:
        return checksum(marshal.dumps(items, 2))
    is_numpy = not others and first.__module__ == "numpy" and issubclass(first, np.number)
    return digest(first.__name__, array_checksum(np.array(items))) if is_numpy and first is not np.timedelta64 else None


def is_wrapper(value: object) -> bool:
    return callable(value) and "__wrapped__" in getattr(value, "__dict__", ())


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _is_own_module(value: object) -> TypeGuard[types.ModuleType]:
    return issubclass(type(value), types.ModuleType) and not is_installed_module(value)  # type: ignore[arg-type]


def is_own_code(value: object) -> bool:
    return type(value) is types.FunctionType and not is_installed(value.__globals__.get("__name__"))


def _lacks(parts: list[Any] | str, attributes: Namespace) -> bool:
    states = [each for state in parts[2:3] for each in (state if type(state) is tuple else [state])]
    return not any(
        isinstance(state, dict) and all(state.get(name, state) is each for name, each in attributes.items())
        for state in states
    )
