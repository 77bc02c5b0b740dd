"""Lists the operations without importing them, so that `arrayflow --help` does not wait for NumPy."""

from __future__ import annotations

import ast
import functools
import importlib.metadata
import keyword
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from arrayflow.syntax import despite_threads

ENTRY_POINT_GROUP = "arrayflow.operations"
NOT_OPERATIONS = frozenset({"job_schema", "load", "store", "together"})
"""The functions of `af.plan` that are neither steps of a job file nor commands."""

_PACKAGE = Path(__file__).parent


class Plugin(NamedTuple):
    """An operation that another package offers."""

    name: str
    package: str
    entry_point: importlib.metadata.EntryPoint
    problem: str | None
    """The message that says why its name cannot be used, if it cannot."""


def plugins() -> dict[str, Plugin]:
    """The entries in the group `arrayflow.operations` of all installed packages, by name."""
    by_name: dict[str, list[importlib.metadata.EntryPoint]] = {}
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        by_name.setdefault(entry_point.name, []).append(entry_point)
    found = {}
    for name, entry_points in sorted(by_name.items()):
        packages = " and ".join(sorted(each.dist.name if each.dist else each.module for each in entry_points))
        reason = _name_problem(name, len(entry_points))
        problem = reason and f"the operation {name!r} of {packages} cannot be used: {reason}"
        found[name] = Plugin(name, packages, entry_points[0], problem)
    return found


def _name_problem(name: str, offers: int) -> str | None:
    if not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
        return "its name must be a public Python name, such as my_filter; rename the entry point"
    # The modules of `arrayflow.plan` are attributes of it too.
    modules = {module.name for module in pkgutil.iter_modules([str(_PACKAGE / "plan")])}
    if name in {*dict(_exports()), *NOT_OPERATIONS, *modules}:
        return f"af.plan.{name} is arrayflow's own; rename the entry point"
    return "each of them offers that name; uninstall all but one" if offers > 1 else None


def built_in() -> dict[str, str]:
    """The module of each of arrayflow's own operations, by name."""
    return {name: module for name, module in sorted(_exports()) if name not in NOT_OPERATIONS}


def summary(module: str, function: str) -> str:
    """The first line of the docstring of a function in one of arrayflow's modules."""
    for node in _statements(module):
        if isinstance(node, ast.FunctionDef) and node.name == function and (text := ast.get_docstring(node)):
            return text.partition("\n")[0]
    return ""


def _exports() -> Iterator[tuple[str, str]]:
    for node in _statements("arrayflow.plan"):
        if isinstance(node, ast.ImportFrom) and node.module:
            yield from ((alias.name, node.module) for alias in node.names if alias.asname == alias.name)


@functools.cache
def _statements(module: str) -> list[ast.stmt]:
    path = _PACKAGE.joinpath(*module.split(".")[1:])
    try:
        source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes()
    except OSError:  # Installed without its source. The commands still work, but are not listed.
        return []
    return despite_threads(lambda: ast.parse(source)).body
