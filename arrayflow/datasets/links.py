"""The CF attributes by which one variable names others: its coordinates, their bounds, its grid mapping and so on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from arrayflow.errors import ConfigError, suggest

BOUNDS = ("bounds", "climatology")
GRID_MAPPING, MEASURES = "grid_mapping", "cell_measures"
LINKS = ("coordinates", *BOUNDS, GRID_MAPPING, MEASURES, "formula_terms", "ancillary_variables")


class Linked(Protocol):
    @property
    def dims(self) -> tuple[str, ...]: ...

    @property
    def attrs(self) -> Mapping[str, Any]: ...


def named_by(attrs: Mapping[str, Any], *keys: str) -> list[str]:
    """The variables that those attributes name. A word with a colon is a grid mapping, or else only a role."""
    found = []
    for key in keys:
        words = text.replace(":", ": ").split() if isinstance(text := attrs.get(key), str) else []
        if key == GRID_MAPPING:
            found += [word[:-1] for word in words if word.endswith(":")] or words
        else:
            found += [word for word in words if not word.endswith(":")]
    return found


def named_in(variables: Mapping[str, Linked], *keys: str) -> set[str]:
    """The variables that any of them names by those attributes."""
    return {name for each in variables.values() for name in named_by(each.attrs, *keys)}.intersection(variables)


def coordinates_of(variables: Mapping[str, Linked], attrs: Mapping[str, Any]) -> frozenset[str]:
    listed = {*named_by(attrs, "coordinates"), *named_in(variables, "coordinates")}
    return frozenset(name for name, each in variables.items() if name in listed or each.dims[:1] == (name,))


def grid_variables(variables: Mapping[str, Linked]) -> set[str]:
    """Those that describe the cells, and are no data: bounds, grid mappings, and the cells' areas and volumes."""
    mappings = {name for name, each in variables.items() if {"grid_mapping_name", "crs_wkt"} & each.attrs.keys()}
    return named_in(variables, *BOUNDS, GRID_MAPPING, MEASURES) | mappings


def checked_names(names: object, known: Iterable[str], url: str) -> list[str]:
    """What `variables=` names."""
    wanted = [names] if isinstance(names, str) else list(names) if isinstance(names, Iterable) else []
    if not wanted:
        raise ConfigError(f"variables={names!r} names none; give a list of names, or leave it out for all")
    for name in wanted:
        if not isinstance(name, str) or name not in known:
            raise ConfigError(f"{url} has no variable {name!r}; {suggest(name, known)}")
    return wanted


def with_companions(wanted: Iterable[str], variables: Mapping[str, Linked], coordinates: frozenset[str]) -> set[str]:
    """Those variables, the coordinates on their dimensions, and whatever the attributes of all these name."""
    kept = set(wanted).intersection(variables)
    dims = {dim for name in kept for dim in variables[name].dims}
    new = kept | {name for name in coordinates if dims.issuperset(variables[name].dims)}
    while new:
        kept |= new
        linked = {other for name in new for other in (*named_by(variables[name].attrs, *LINKS), *variables[name].dims)}
        new = linked.intersection(variables) - kept
    return kept
