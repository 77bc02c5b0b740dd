"""Hashes of a function that outlast an upgrade of its packages or of Python.

An ordinary plan runs again after an upgrade, since its results may differ. A plan that works in place must not, so it
has to be recognised by these.
"""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

import numpy as np

from arrayflow.identity import objects
from arrayflow.identity.encoding import digest
from arrayflow.identity.objects import Tracked, is_a
from arrayflow.identity.packages import is_installed, is_installed_module, is_standard, package_of
from arrayflow.identity.sources import syntax_hash
from arrayflow.identity.survey import Parts, is_public
from arrayflow.identity.volatile import steadied
from arrayflow.identity.walk import Bound, Checksums, Walk, is_own_code, is_wrapper

Verdict = Literal["same", "unsure", "different"]

PYTHON = sys.implementation.cache_tag


@dataclass(frozen=True, slots=True)
class Lasting:
    """Each pair has the hash by bytecode and the hash by source, which is None if some source is not to be had."""

    python: str
    whole: tuple[str, str | None]  # everything but the versions and the code of installed packages
    code: tuple[str, str | None]  # only the user's code, and the names of the installed functions that it holds
    outline: str  # what is sure to be the same in each process: see `Outline`
    steady: str  # the same without times, ids and the attributes that the code does not name

    @classmethod
    def of(cls, value: object, checksums: Checksums) -> Lasting:
        by_bytecode, by_source = Unversioned(checksums), _BySource(checksums)
        whole, whole_source = by_bytecode.visit(value), by_source.visit(value)
        code, code_source = (digest(sorted(walk.callables)) for walk in (by_bytecode, by_source))
        outlines = Outline(checksums).visit(value), _AsUsed(checksums, by_bytecode.uses.names).visit(value)
        if by_source.lacks_source:
            return cls(PYTHON, (whole, None), (code, None), *outlines)
        return cls(PYTHON, (whole, whole_source), (code, code_source), *outlines)

    def compare(self, earlier: Lasting, upgraded: bool) -> Verdict:
        """`upgraded` says whether any package has another version than it had then."""
        which = int(self.python != earlier.python)
        if None in (self.whole[which], earlier.whole[which]):
            return "unsure"
        if self.whole[which] == earlier.whole[which]:
            return "same"
        if upgraded or which:  # Any captured value may have been computed by what was upgraded.
            return "unsure" if self.code[which] == earlier.code[which] else "different"
        return "unsure" if self.outline == earlier.outline or self.steady == earlier.steady else "different"


class Unversioned(Parts):
    """Installed code counts by its name alone."""

    def __init__(self, checksums: Checksums | None = None, *, is_steady: bool = False) -> None:
        """If it `is_steady`, values that look like a time, an id or a folder of the program are left out."""
        super().__init__(checksums)
        self.callables: set[str] = set()
        self._arrays, self._is_steady = 0, is_steady

    def visit(self, value: Any) -> str:
        files = (each.get("__file__") for each in self.namespaces.values())
        folders = (os.path.dirname(os.path.abspath(file)) for file in files if isinstance(file, str))
        return super().visit(steadied(value, folders) if self._is_steady else value)

    def _object(self, value: Any) -> object:
        return self._all([type(value), value.name]) if issubclass(type(value), Enum) else super()._object(value)

    def _hash(self, value: Any) -> str:
        """A package may move a function to another of its modules, or make it another kind of callable."""
        if issubclass(type(value), types.ModuleType) and is_installed_module(value):
            return digest(package_of(value.__name__))
        if (type(value) is np.ufunc and "vectorized" not in value.__name__) or (callable(value) and is_public(value)):
            if not issubclass(type(value), type):
                self.callables.add(value.__name__)
            return digest(value.__name__)
        return super()._hash(value)

    def _function(self, function: types.FunctionType) -> object:
        module = function.__globals__.get("__name__")
        # A package that is installed for editing counts as the user's code, yet it is upgraded like any other.
        has_version = module != "__main__" and hasattr(sys.modules.get(package_of(module)), "__version__")
        if not is_installed(module) and not has_version:
            self.callables.add(self.visit(function.__code__))
        return super()._function(function)

    def _installed_function(self, function: types.FunctionType, closure: list[object]) -> object:
        return function.__name__, self._all([closure, function.__defaults__, function.__kwdefaults__])

    def _members(self, kind: type) -> dict[str, Any]:
        """What Python and `dataclass` add to a class differs between versions of Python."""
        members = super()._members(kind)
        if issubclass(kind, Enum):
            methods = {
                name: members[name] for name, each in vars(kind).items() if is_own_code(each) and name in members
            }
            return methods | {name: each.value for name, each in kind.__members__.items()}
        for name in [name for name in members if name.startswith("__")]:
            if not is_own_code(members[name]) or members[name].__code__.co_qualname.startswith("__create_fn__"):
                del members[name]
        return members

    def _tracked(self, array: Tracked) -> object:
        self._arrays += 1
        return self._arrays, array._hashed(portable=True)

    def _origin(self, module: str) -> object:
        return package_of(module)

    def _dict(self, items: Any) -> object:
        if "_sklearn_version" in items:
            items = self._attributes({**items, "_sklearn_version": None})
        return super()._dict(items)


class _BySource(Unversioned):
    lacks_source = False

    def _code(self, code: types.CodeType) -> object:
        found = syntax_hash(code)
        self.lacks_source |= found is None
        return found


class Outline(Unversioned):
    """Leaves out what may differ between two processes that run the same program.

    That is the order of dicts and of lists of strings, which may come from sets, and the state of other packages'
    objects, which may hold a time, an address or a random id.
    """

    def _hash(self, value: Any) -> str:
        kind = type(value)
        is_known = kind is np.ufunc or issubclass(kind, np.ndarray | type) or is_a(value, "torch.Tensor")
        is_foreign = is_installed(kind.__module__) and not is_standard(kind.__module__)
        if (is_foreign and not is_known and not self._is_wrapper(value)) or objects.is_handle(value):
            return digest(kind.__name__)
        return super()._hash(value)

    def _sequence(self, items: Iterable[Any]) -> object:
        return sorted(self._all(items)) if all(type(item) is str for item in items) else self._all(items)

    def _ignores_order(self, keys: list[Any]) -> bool:
        return True


class _AsUsed(Outline):
    """Of a plain object, such as the options of a script, only the attributes count that the code names."""

    def __init__(self, checksums: Checksums, names: set[str]) -> None:
        super().__init__(checksums, is_steady=True)
        self._names = names

    def _object(self, value: Any) -> object:
        if not objects.is_plain_instance(value) or not self._names.isdisjoint(
            ("getattr", "vars", "__dict__", "asdict")
        ):
            return super()._object(value)
        return self._all([type(value), {name: each for name, each in vars(value).items() if name in self._names}])


class FirstRelease(Walk):
    """Gives the hashes of arrayflow 0.1.0, by which an in-place plan that it began or finished is recognised."""

    knows_public_names = False

    def _plain(self, value: Any) -> str:
        return super()._plain(value) if type(value) is int else digest(type(value).__name__, repr(value))

    def _ignores_order(self, keys: list[Any]) -> bool:
        return False

    def _module(self, module: types.ModuleType) -> object:
        return module.__name__

    def _by_name(self, *_: Any) -> dict[str, Bound]:
        return {}

    def _is_wrapper(self, value: object) -> bool:
        return is_wrapper(value)

    def _object(self, value: Any) -> object:
        kind = type(value)
        if package_of(kind.__module__) in objects.MACHINERY:
            return kind.__qualname__
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:
            return self._all([kind, getattr(value, "__dict__", None), getattr(value, "__name__", None)])
        if isinstance(reduced, str):
            return getattr(value, "__module__", None), reduced
        return self._all([kind, *(list(part) if isinstance(part, Iterator) else part for part in reduced)])
