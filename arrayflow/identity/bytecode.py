"""Reads from a function's bytecode which names it uses, imports and changes."""

from __future__ import annotations

import dis
import functools
import itertools
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
_OUTPUTS = {"out", "output", "dst"}  # the keywords with which NumPy, SciPy and OpenCV write into an array
_STORES = ("STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR")
_ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_MUTATORS = {"add", "append", "clear", "extend", "insert", "pop", "popitem", "remove", "setdefault", "update"}
_MUTATORS |= {"copyto", "fill", "heappop", "heappush", "insort", "reverse", "setitem", "shuffle", "sort"}
_EVALUATORS = {"globals", "eval", "exec", "evaluate", "query", "modules"}  # with numexpr's, pandas' and sys.modules


@dataclass(slots=True)
class Uses:
    """What a function does with names, the functions that it defines included."""

    names: set[str] = field(default_factory=set)  # globals and attributes alike
    globals: set[str] = field(default_factory=set)
    bare: set[str] = field(default_factory=set)  # used as a value, and not only to get an attribute of it
    exposed: set[str] = field(default_factory=set)  # used in any other way than to read an item, as in `cfg["gain"]`
    stored: set[str] = field(default_factory=set)  # the globals, attributes and closure variables that it assigns
    filled: set[str] = field(default_factory=set)  # those to whose items it assigns, as to a cache
    grown: set[str] = field(default_factory=set)  # those on which it calls `append` or the like
    strings: set[str] = field(default_factory=set)
    imports: list[tuple[str, int, tuple[str, ...]]] = field(default_factory=list)  # module, level and names
    mutates: bool = False  # whether it may change a list, dict, set or array
    augments: bool = False  # whether it has an operator such as +=, which may change an array too

    def add(self, other: Uses) -> Uses:
        """Take in the names that another function uses and changes."""
        self.names |= other.names
        self.exposed |= other.exposed
        self.filled |= other.filled
        self.grown |= other.grown
        self.stored |= other.stored
        self.mutates |= other.mutates
        self.augments |= other.augments
        return self

    @property
    def evaluates(self) -> bool:
        """Whether it may reach a global through a string."""
        return not _EVALUATORS.isdisjoint(self.names)


@functools.lru_cache(maxsize=4096)
def uses_of(function: CodeType) -> Uses:
    uses, imported = Uses(), dict[str, str]()
    for code in nested_codes(function):
        uses.names.update(code.co_names)
        uses.strings.update(each for each in code.co_consts if isinstance(each, str))
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        keywords = (name for each in code.co_consts if type(each) is tuple for name in each if type(name) is str)
        uses.mutates |= not _OUTPUTS.isdisjoint(keywords)
        # An expression such as `a.b[i]` starts where its first name does.
        roots = {_start(step): step.argval for step in reversed(steps) if step.opname in _NAME_LOADS}
        for number, (step, following) in enumerate(itertools.pairwise(steps)):
            kind, name = step.opname, step.argval
            if kind in ("LOAD_GLOBAL", "LOAD_NAME"):
                uses.globals.add(name)
            if kind in _STORES or (kind == "STORE_DEREF" and name in function.co_freevars):
                uses.stored.add(name)
            if kind in _ITEM_STORES or (kind in _ATTRIBUTE_LOADS and name in _MUTATORS):
                uses.mutates = True
                is_fill = kind in _ITEM_STORES or name in ("setdefault", "update")
                (uses.filled if is_fill else uses.grown).add(roots.get(_start(step), ""))
            uses.augments |= kind == "BINARY_OP" and step.argrepr.endswith("=")
            if kind == "IMPORT_NAME":
                uses.imports.append((name, steps[number - 2].argval, steps[number - 1].argval or ()))
            # From Python 3.13, one instruction may load two local names.
            first, *rest = name if isinstance(name, tuple) and "FAST" in kind else [name]
            if kind.startswith("STORE_") and steps[number - 1].opname.startswith("IMPORT_"):
                imported[first] = steps[number - 1].argval.partition(".")[0]
            if "LOAD_" in kind and "CONST" not in kind and kind != "LOAD_CLOSURE":
                loaded = [first, *rest] if kind.startswith("LOAD_") else rest
                is_indexed = [each.opname for each in steps[number + 1 : number + 3]] == ["LOAD_CONST", "BINARY_SUBSCR"]
                uses.exposed.update(each for each in loaded[: len(loaded) - is_indexed] if isinstance(each, str))
                is_owner = following.opname in (*_ATTRIBUTE_LOADS, "STORE_ATTR") and following.argval != "__dict__"
                uses.bare.update(each for each in loaded[: len(loaded) - is_owner] if isinstance(each, str))
    uses.bare |= {name for alias, name in imported.items() if alias in uses.bare}
    return uses


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)


def names_in(text: str) -> set[str]:
    """The names in a string, if it is Python code. pandas marks a variable with `@`."""
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        return {name for code in nested_codes(compile(text.replace("@", ""), "", "exec")) for name in code.co_names}
    return set()
