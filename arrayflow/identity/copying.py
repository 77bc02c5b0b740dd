"""Keeps what a function captures from changing under a run.

A run calls the user's own objects, so that their side effects are seen. A `Guard` notices when someone else changes
them, and the run then goes on with a copy that was made at its start.
"""

from __future__ import annotations

import copy
import functools
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from arrayflow.identity import objects
from arrayflow.identity.bytecode import Uses
from arrayflow.identity.objects import Tracked, is_a, is_flat, is_plain
from arrayflow.identity.packages import is_installed_module
from arrayflow.identity.survey import Parts, Survey
from arrayflow.identity.walk import ModuleCopy, cell_value, is_wrapper

MOST_COPIED_BYTES = 256 * 2**20
"""If a value holds more in arrays than this, its arrays and other packages' objects are not copied."""

_MOST_GUARDED = 512
_GONE = object()
_OF_CLASS = types.MappingProxyType  # `vars` of a class makes a new one each time, and classes are never copied
_STRUCTURES = (list, tuple, dict, set, bytearray, functools.partial, types.MethodType)


class Guard:
    """Watches the variables, attributes and small containers that the function reads and does not itself change."""

    def __init__(self, walks: Sequence[Parts] = (), uses: Uses | None = None, *, only_variables: bool = False) -> None:
        """`uses` says what the function itself changes."""
        uses = uses or Uses()
        bindings = [each for walk in walks for each in walk.bindings if each.name not in uses.stored]
        self._places = [(each.holder, each.name, each.value) for each in bindings if each.holder is not None]
        self._places += itertools.islice(_items(walks, uses), 0 if only_variables else _MOST_GUARDED)

    def shared_with(self, other: Guard) -> Guard:
        """The guard of just those places that both watch. Nobody else can reach the rest of a copy."""
        holders, made = {id(holder) for holder, _, _ in other._places}, Guard()
        made._places = [place for place in self._places if id(place[0]) in holders or type(place[0]) is _OF_CLASS]
        return made

    def changed(self) -> str | None:
        """The name of something that no longer has its value, if there is any."""
        return next((str(key) for holder, key, value in self._places if _held(holder, key) is not value), None)


def copied(values: Sequence[Any], surveys: Sequence[Survey], *, code: bool, data: bool) -> list[Any]:
    """Deep copies of what the surveys have seen. They share locks, classes and whatever else cannot be copied.

    Args:
        code: whether to copy the user's functions and modules, with the globals that they use.
        data: whether to copy arrays, and the objects of other packages.
    """
    hidden = {id(each) for survey in surveys for each in survey.hidden}
    seen = [each for survey in surveys for each, _ in survey.known.values()]
    memo: dict[int, Any] = {id(each): each for each in seen if id(each) in hidden or not _is_copied(each, data)}
    for each in seen:  # This is far quicker than `deepcopy` for a large mapping.
        if type(each) in (list, dict) and is_flat(each) and (type(each) is list or is_flat(each.values())):
            memo[id(each)] = each.copy()

    def duplicate(original: Any) -> Any:
        try:
            return copy.deepcopy(original, memo)
        except Exception:
            return original

    if code:
        _copy_code(surveys, memo, duplicate)
    return list(map(duplicate, values))


def is_small(*surveys: Survey) -> bool:
    """Whether the arrays that they have seen may be copied."""
    seen = {id(each): each for survey in surveys for each, _ in survey.known.values()}.values()
    sizes = [each.nbytes for each in seen if issubclass(type(each), np.ndarray)]
    sizes += [each.numel() * each.element_size() for each in seen if is_a(each, "torch.Tensor")]
    return int(sum(sizes)) <= MOST_COPIED_BYTES


def _is_copied(value: Any, data: bool) -> bool:
    kind = type(value)
    if kind in _STRUCTURES or kind.__module__ == "collections" or objects.is_plain_instance(value):
        return True
    is_shared = kind is object or issubclass(kind, (type, types.ModuleType, Tracked, np.memmap)) or is_wrapper(value)
    # A copy's `__del__` could close or delete what the original still uses.
    return data and not (is_shared or objects.is_machinery(value) or hasattr(kind, "__del__"))


def _copy_code(surveys: Sequence[Survey], memo: dict[int, Any], duplicate: Callable[[Any], Any]) -> None:
    """All the new functions and modules exist before any is filled, since they may refer to each other."""
    modules: dict[int, ModuleCopy] = {}
    cells: dict[int, types.CellType] = {}
    functions = {id(each): each for survey in surveys for each in survey.functions}.values()
    bindings = [each for survey in surveys for each in survey.bindings]

    def module_for(namespace: dict[str, Any]) -> ModuleCopy:
        if id(namespace) not in modules:
            modules[id(namespace)] = ModuleCopy(str(namespace.get("__name__")))
            vars(modules[id(namespace)]).update(namespace, __used__=[])
        return modules[id(namespace)]

    known = (each for survey in surveys for each, _ in survey.known.values())
    for module in (*known, *(each.value for each in bindings)):
        if issubclass(type(module), types.ModuleType):
            memo[id(module)] = module if is_installed_module(module) else module_for(vars(module))
    for old in functions:
        closure = tuple(cells.setdefault(id(cell), types.CellType()) for cell in old.__closure__ or ())
        memo[id(old)] = types.FunctionType(old.__code__, vars(module_for(old.__globals__)), old.__name__, None, closure)
    for each in bindings:
        if id(each.holder) in cells:
            cells[id(each.holder)].cell_contents = duplicate(each.value)
        elif each.holder is not None:
            setattr(module := module_for(each.holder), each.name, duplicate(each.value))
            module.__used__.append(each.name)
    for old in functions:
        for name in ("__defaults__", "__kwdefaults__", "__dict__", "__qualname__", "__module__"):
            setattr(memo[id(old)], name, duplicate(getattr(old, name)))


def _items(walks: Sequence[Parts], uses: Uses) -> Iterator[tuple[Any, Any, Any]]:
    for walk in walks:
        for holder in () if "setattr" in uses.names else walk.attributes:
            own = (name for name in holder if name not in uses.stored and not name.startswith("__"))
            yield from ((holder, name, holder[name]) for name in list(own))
        only_read = {id(each.value) for each in walk.bindings if each.uses and each.name not in uses.exposed}
        only_read -= {id(each.value) for each in walk.bindings if not each.uses or each.name in uses.exposed}
        assigned = {id(each.value) for each in walk.bindings if each.name in uses.stored}  # as by `|=`
        for holder in walk.containers:
            if id(holder) in assigned or (uses.mutates and id(holder) not in only_read):
                continue
            pairs = enumerate(holder) if type(holder) is list else holder.items()
            first = list(itertools.islice(pairs, _MOST_GUARDED))
            yield from ((holder, key, value) for key, value in first if is_plain(value) and key not in uses.stored)


def _held(holder: Any, key: Any) -> Any:
    if type(holder) is types.CellType:
        return cell_value(holder)
    with suppress(LookupError):
        return holder[key]
    return _GONE
