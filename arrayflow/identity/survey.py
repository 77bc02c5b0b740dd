"""A walk that lists what a function captures: names, packages, stored arrays, and objects that hide their state."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from arrayflow.identity import objects, packages
from arrayflow.identity.bytecode import Uses, uses_of
from arrayflow.identity.encoding import digest
from arrayflow.identity.objects import Tracked
from arrayflow.identity.packages import is_installed, is_installed_module, is_standard, package_of
from arrayflow.identity.walk import CACHING_WRAPPERS, Bound, Checksums, Walk

_OPTIONS = ("targetoptions", "otypes", "excluded", "signature")  # of Numba's functions and of np.vectorize
_FIXED = types.ModuleType | types.FunctionType | np.ufunc | np.generic | type | Tracked
_STATELESS = {"arrayflow", "numpy", "scipy", "skimage"}  # Other packages have settings that we know nothing of.
_STATEFUL = {"hash", "id", "logging", "print", "random", "sys"}
_DATA = {list, tuple, dict, np.ndarray}
_HOLDS_DATA = {"xarray.core.variable.Variable": "_data", "xarray.core.indexing.MemoryCachedArray": "array"}


class Opaque(NamedTuple):
    """Something that may change a function's result without our seeing it."""

    description: str
    paths: frozenset[str] = frozenset()  # If it is a handle of stored data, one of these may say where that lies.


class Part(NamedTuple):
    """A name that a function uses, or the code of one function."""

    module: str  # empty for a variable of a closure
    name: str
    is_code: bool = False

    def __str__(self) -> str:
        name = self.name if self.module in ("", "__main__", "None") else f"{self.module}.{self.name}"
        return f"the code of {name}" if self.is_code else f"the value of {name}"


class Parts(Walk):
    """A walk that also keeps the hash of each part."""

    keeps_namesakes = False

    def __init__(self, checksums: Checksums | None = None) -> None:
        super().__init__(checksums)
        self.parts: dict[Part, str] = {}
        self.bindings: list[Bound] = []
        self.functions: list[types.FunctionType] = []  # the user's
        self.uses = Uses()  # of all of those together
        self.name = ""  # the variable that is being walked
        self.containers: list[Any] = []  # the user's own lists and dicts
        self.attributes: list[Mapping[str, Any]] = []  # of the user's classes and plain objects
        self._library = ""  # the package whose object is being walked

    def _hash(self, value: Any) -> str:
        kind, outer = type(value), self._library
        if not is_standard(kind.__module__) and is_installed(kind.__module__) and not issubclass(kind, type):
            self._library = package_of(kind.__module__)
        if not self._library and kind in (list, dict):
            self.containers.append(value)
        elif not is_installed(value.__module__) if issubclass(kind, type) else objects.is_plain_instance(value):
            self.attributes.append(vars(value))
        try:
            return super()._hash(value)
        finally:
            self._library = outer

    def _bound(self, bound: Bound) -> str:
        outer, self.name = self.name, bound.name
        found, self.name = super()._bound(bound), outer
        self.bindings.append(bound)
        value = bound.value
        # A helper has parts of its own, and a package has its version.
        if issubclass(type(value), types.ModuleType | types.FunctionType | np.ufunc) or objects.type_name(
            value
        ).startswith(CACHING_WRAPPERS):
            self._add(Part(bound.module, bound.name), digest(getattr(value, "__name__", None)))
        else:
            self._add(Part(bound.module, bound.name), found)
        return found

    def _function(self, function: types.FunctionType) -> object:
        found, module = super()._function(function), function.__globals__.get("__name__")
        if not is_installed(module):
            self.functions.append(function)
            self.uses.add(uses_of(function.__code__))
            code = self._all([function.__code__, function.__defaults__, function.__kwdefaults__])
            self._add(Part(str(module), function.__code__.co_qualname, is_code=True), digest(code))
        return found

    def _add(self, part: Part, found: str) -> None:
        """Two closures may each have a variable of one name, and two lambdas have one name."""
        if self.parts.setdefault(part, found) != found:
            self.parts[part] = digest(self.parts[part], found)


class Survey(Parts):
    """Its hash leaves out where stored arrays lie, so it stays the same when they are moved."""

    def __init__(self, checksums: Checksums | None = None) -> None:
        super().__init__(checksums)
        self.arrays: list[Tracked] = []
        self.opaque: list[Opaque] = []
        self.context: dict[str, str] = {}
        """Whatever else may change a result, by name. It is kept apart since released fingerprints lack it."""
        self.hidden: list[object] = []  # the objects that we cannot see into
        self.caches: list[tuple[Any, str]] = []  # the wrappers that keep results or compiled code, with their hashes
        self.lazy_data: list[tuple[object, str, object]] = []  # xarray's attributes that lead to one of the arrays
        self.methods: list[object] = []  # compiled functions, which may be bound to an object
        self._is_library_code = False

    @property
    def may_cache(self) -> bool:
        """Whether one call may keep something for a later one: in an `lru_cache`, a dict, a global or an attribute."""
        names = {"self", *(each.name for each in self.bindings)}
        has_lru = any(hasattr(wrapper, "cache_clear") for wrapper, _ in self.caches)
        stores = any(uses_of(each.__code__).stored for each in self.functions if not each.__name__.endswith("init__"))
        return has_lru or stores or not names.isdisjoint(self.uses.filled)

    def is_tied_to_process(self, uses: Uses, given: Iterable[object] = ()) -> bool:
        """Whether a call may change something in this process, or depend on a state that a new one would not have.

        `uses` are those of all the code that is called, and `given` the values that it gets as keywords.
        """
        values: list[Any] = [*(each.value for each in self.bindings), *given]
        kinds = {type(each) for each in values if not _is_fixed(each)}
        may_edit = bool(kinds or self.containers[1:]) and (uses.mutates or uses.augments)
        has_objects = bool(self.opaque or self.attributes or kinds - _DATA) or not all(map(_is_fixed, self.methods))
        used = {name.removeprefix("package ") for name in self.context if name.startswith("package ")}
        # A script may have put a function of its own in place of a package's.
        modules = [each for each in values if issubclass(type(each), types.ModuleType) and is_installed_module(each)]
        found = (vars(module).get(name) for module in modules for name in uses.names)
        is_patched = any(
            type(each) is types.FunctionType and not is_installed(each.__globals__.get("__name__")) for each in found
        )
        return bool(has_objects or may_edit or is_patched or uses.stored or uses.names & _STATEFUL or used - _STATELESS)

    @property
    def is_builtin(self) -> bool:
        """Whether it met only Python's own containers and NumPy's arrays, for which every walk gives one hash."""
        return {type(value) for value, _ in self.known.values()} <= {list, tuple, dict, set, np.ndarray}

    @property
    def is_data(self) -> bool:
        """Whether it met nothing but numbers, text, arrays and ufuncs, in lists and tuples or at most one dict."""
        kinds = [type(value) for value, _ in self.known.values()]
        return kinds.count(dict) <= 1 and set(kinds) <= {list, tuple, dict, bytes, np.ndarray, np.ufunc}

    def _hash(self, value: Any) -> str:
        kind, arrays = type(value), len(self.arrays)
        found = super()._hash(value)
        if len(self.arrays) > arrays and (name := _HOLDS_DATA.get(objects.type_name(value))):
            self.lazy_data.append((value, name, getattr(value, name)))
        if self._is_wrapper(value):
            self.caches.append((value, found))
            if any(options := [getattr(value, name, None) for name in _OPTIONS]):
                self._note(f"the options of {getattr(value, '__name__', self.name)}", Walk().visit(options))
        elif kind is property and value.fset:
            self._note(f"the setter of {self.name}", self.visit(value.fset))
        elif kind is np.ufunc:
            is_scipys = getattr(sys.modules.get("scipy.special"), "__dict__", {}).get(value.__name__) is value
            self._note_package("scipy" if is_scipys else "numpy")
        elif issubclass(kind, types.BuiltinFunctionType) or "cython" in kind.__name__:
            self.methods += [value] * issubclass(kind, types.BuiltinFunctionType)
            self._note_compiled(getattr(value, "__module__", None))
        return found

    def _dict(self, items: Mapping[Any, Any]) -> object:
        if self._library == "xarray" and "source" in items:  # The encoding of a dataset says where it was opened.
            items = self._attributes({**items, "source": None})
        return super()._dict(items)

    def _tracked(self, array: Tracked) -> object:
        self.arrays.append(array)
        return len(self.arrays), array._hashed(portable=True)

    def _origin(self, module: str) -> object:
        self._note_package(package_of(module))
        return super()._origin(module)

    def _bound(self, bound: Bound) -> str:
        module = bound.value
        if issubclass(type(module), types.ModuleType) and bound.uses:
            self._note_compiled(module.__name__)
            if module is sys and "argv" in bound.uses.names:
                self._note("sys.argv", digest(sys.argv[1:]))
            if is_installed_module(module) and not is_standard(module.__name__):
                self._note_settings(module, bound.uses.names)
        return super()._bound(bound)

    def _installed_function(self, function: types.FunctionType, closure: list[object]) -> object:
        """What a package's public function holds is the package's own business, and counts by its version."""
        outer = self._is_library_code, self._library
        self._is_library_code, self._library = is_public(function), package_of(function.__globals__["__name__"])
        if not self._is_library_code and (defaults := [function.__defaults__, function.__kwdefaults__]) != [None] * 2:
            self._note(f"the defaults of {function.__qualname__}", self.visit(defaults))
        found = super()._installed_function(function, closure)
        self._is_library_code, self._library = outer
        return found

    def _imports(self, module: str) -> None:
        if not is_standard(module):
            self.context.setdefault(f"package {package_of(module)}", packages.installed_version(package_of(module)))

    def _cannot_see(self, what: object, paths: set[str] | None = None) -> None:
        self.hidden.append(what)
        if not self._is_library_code:
            place = f" in `{self.name}`" if self.name else ""
            text = what if type(what) is str else f"the {objects.type_name(what)}{place}"
            self.opaque.append(Opaque(text, frozenset(paths or ())))

    def _note(self, name: str, value: str) -> None:
        if self.context.setdefault(name, value) != value:
            self.context[name] = digest(self.context[name], value)

    def _note_package(self, package: str) -> None:
        if not is_standard(package):
            self.context[f"package {package}"] = packages.imported_version(package)

    def _note_compiled(self, module: str | None) -> None:
        path = str(getattr(sys.modules.get(module or ""), "__file__", None) or ".py")
        if is_installed(module):
            self._note_package(package_of(module))
        elif not path.endswith(".py"):
            self._note(f"the compiled module {module}", packages.file_checksum(path))

    def _note_settings(self, module: types.ModuleType, names: Iterable[str]) -> None:
        """A program may have set a number or a flag of an installed module."""
        for name in sorted(names):
            if objects.is_plain(value := vars(module).get(name)) and value is not None:
                self._note(str(Part(module.__name__, name)), self.visit(value))


def _is_fixed(value: Any) -> bool:
    """Whether no call can change it. A method such as a list's `append` changes the object that it is bound to."""
    if issubclass(type(value), types.BuiltinFunctionType):
        return value.__self__ is None or issubclass(type(value.__self__), types.ModuleType)
    return objects.is_plain(value) or issubclass(type(value), _FIXED)


def is_public(value: Any) -> bool:
    """Whether an installed package has this very object under the name that the object goes by."""
    module = getattr(value, "__module__", None)
    found = sys.modules[str(module)] if is_installed(module) else None
    for name in str(getattr(value, "__qualname__", "<none>")).split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is value or getattr(found, "__wrapped__", None) is value
