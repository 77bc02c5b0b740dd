"""Finds the files of a folder, a glob or a pattern such as t{t}_c{c}.tif, and puts them in order."""

from __future__ import annotations

import fnmatch
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import ConfigError, NotFoundError
from arrayflow.formats.files import HDF5_SUFFIXES, NETCDF_SUFFIXES, SLICE_SUFFIXES, SUFFIXES
from arrayflow.geometry import Dims, Frame
from arrayflow.stores import Store

_WILD = re.compile(r"[*?\[]|\{\w+(?::\w*)?\}")
_FIELD = re.compile(r"\{(\w+)(?::\w*)?\}")
_SIGN = r"(?:(?<![^_= /])-)?"  # After a letter or a digit, a hyphen mostly parts words.
_NUMBER = re.compile(f"({_SIGN}[0-9]+)")
_SIGNED = re.compile("(-?[0-9]+)")
_DEEPEST = 32


@dataclass(frozen=True, slots=True, eq=False)
class FileSet:
    url: str
    folder: Store
    names: list[str]  # the keys in `folder`
    path: str = ""  # inside each file
    is_listed: bool = False  # whether the user gave their order
    is_folder: bool = False
    pattern: str = ""
    fields: dict[str, tuple[int, ...]] = field(default_factory=dict)  # each name's numbers, if the pattern has any


@dataclass(frozen=True, slots=True, eq=False)
class Series:
    folder: Store
    names: NDArray[Any]  # the keys in `folder`, with an axis for each of `dims`
    dims: Dims
    rule: object
    """Decides which file has which index, and stays the same when files are added at the end."""
    doubt: str = ""  # for a warning


def find_files(store: Store) -> FileSet | None:
    """None if `store` is no pattern, and no folder with files that we read. They come in the order of their numbers."""
    if names := _readable(store.names()):
        return FileSet(store.url, store, _sorted(names), is_folder=True)
    folder, parts = store, list[str]()
    while _WILD.search(folder.url) and not folder.names() and (parent := folder.parent()):
        folder, parts = parent, [folder.name, *parts]
    if not parts:
        return None
    last = next((at for at, part in enumerate(parts) if part.lower().endswith(HDF5_SUFFIXES)), len(parts))
    parts, path = parts[: last + 1], "/".join(parts[last + 1 :])
    fields = list(dict.fromkeys(_FIELD.findall("/".join(parts))))
    found: dict[str, dict[str, int]] = {"": {}}
    for part in parts:
        if part == "**":
            found = {inner: known for outer, known in found.items() for inner in _folders(folder, outer)}
            continue
        pattern = _compiled(part)
        found = {
            f"{outer}/{name}".lstrip("/"): known | numbers
            for outer, known in found.items()
            for name in folder.names(outer)
            if not name.startswith(".") and (match := pattern.fullmatch(name))
            if (numbers := {field: int(text) for field, text in match.groupdict().items()}) | known == known | numbers
        }
    if not fields and parts[-1].endswith("*"):
        # The files of some models have no extension.
        names = _readable(list(found)) or [name for name in found if "." not in name[-5:] and folder.head(name).version]
        found = {name: {} for name in names}
    if not found:
        raise NotFoundError(f"no file matches {store.url}; check the pattern, in which a {{name}} is a number")
    numbers_of = {name: tuple(numbers[field] for field in fields) for name, numbers in found.items() if fields}
    return FileSet(store.url, folder, _sorted(list(found)), path, pattern="/".join(parts), fields=numbers_of)


def in_subfolders(folder: Store) -> Iterator[str]:
    """The NetCDF files in the folders under `folder`."""
    paths = (f"{path}/{name}" for path in _folders(folder, "") if path for name in folder.names(path))
    return (path for path in paths if path.lower().endswith(NETCDF_SUFFIXES) and "/." not in path)


def is_pattern(store: Store) -> bool:
    return bool(_WILD.search(store.url)) and not store.head("").version


def as_series(files: FileSet) -> Series:
    """The files as slices of one array."""
    if not files.fields:
        return _in_order(files.folder, files.names)
    return _on_grid(files.folder, files.fields, tuple(dict.fromkeys(_FIELD.findall(files.pattern))), files.pattern)


def _readable(names: list[str]) -> list[str]:
    """The slices among them, or the NetCDF and HDF5 files if those are more."""
    visible = [name for name in names if not name.rpartition("/")[2].startswith(".")]
    slices, nested = (
        [name for name in visible if name.lower().endswith(each)] for each in (SLICE_SUFFIXES, HDF5_SUFFIXES)
    )
    return nested if len(nested) > len(slices) else slices


def _sorted(names: list[str]) -> list[str]:
    def key(name: str) -> tuple[list[Any], str]:
        return [int(piece) if at % 2 else piece for at, piece in enumerate(_NUMBER.split(name))], name

    return sorted(names, key=key)


def _folders(folder: Store, path: str, depth: int = 0) -> Iterator[str]:
    """The folder at `path`, and whatever under it may be one."""
    if depth > _DEEPEST:
        raise ConfigError(
            f"{folder.locate(path)} lies over {_DEEPEST} folders deep; spell the folders out in place of **"
        )
    yield path
    names = folder.names(path)
    for name in () if {"zarr.json", ".zgroup", ".zarray"} & set(names) else names:
        if not name.startswith(".") and not name.lower().endswith((*SUFFIXES, ".zarr", ".n5")):
            yield from _folders(folder, f"{path}/{name}".lstrip("/"), depth + 1)


def _compiled(part: str) -> re.Pattern[str]:
    """An extension matches in any case."""
    stem, dot, extension = part.rpartition(".")
    stem, extension = (stem + dot, extension) if dot and extension.isalnum() else (part, "")
    text, seen, sign = "", set[str](), ""
    for number, piece in enumerate(_FIELD.split(stem)):
        if number % 2:
            if not piece.isidentifier():
                raise ConfigError(f"{{{piece}}} in {part!r} must be the name of an axis, such as {{z}}")
            text += f"(?P={piece})" if piece in seen else f"(?P<{piece}>{sign}[0-9]+)"
            seen.add(piece)
        else:
            sign = _SIGN if piece.endswith(("*", "?")) or (number and not piece) else "-?"
            # A star before a number must not take its first digits.
            text += fnmatch.translate(piece)[:-2].replace(".*)", ".*?)")
    return re.compile(f"{text}(?i:{re.escape(extension)})")


def _in_order(folder: Store, names: list[str]) -> Series:
    pieces = {name: _NUMBER.split(name.rpartition(".")[0] or name) for name in sorted(names)}
    signed = {name: _SIGNED.split(name.rpartition(".")[0] or name) for name in pieces}
    if len({tuple(each[::2]) for each in pieces.values()}) > 1 == len({tuple(each[::2]) for each in signed.values()}):
        pieces = signed  # Only some have a hyphen, so it is a minus.
    if all(len(each) == 1 for each in pieces.values()) or len(names) == 1:
        return Series(folder, np.array(list(pieces), object), (None,), list(pieces))
    usual = Counter(tuple(each[::2]) for each in pieces.values()).most_common(1)[0][0]
    for name in (name for name, each in pieces.items() if tuple(each[::2]) != usual):
        raise ConfigError(f"{folder.locate(name)} is not named like the other slices; leave it out with a glob")
    columns = list(zip(*(map(int, each[1::2]) for each in pieces.values()), strict=True))
    varying = [n for n, column in enumerate(columns) if len(set(column)) > 1] or [len(columns) - 1]
    counting = [n for n in varying if len(set(columns[n])) == len(names)] or varying
    if len(set(columns[counting[0]])) < len(names) and len(varying) > 1:
        raise ConfigError(
            f"several numbers change in names like {folder.locate(min(names))}; say what they count with a pattern, "
            "such as t{t}_z{z}.tif"
        )
    at, first = 2 * counting[0] + 1, next(iter(pieces))
    extension = first[len("".join(pieces[first])) :]
    pattern = "".join([*pieces[first][:at], "{n}", *pieces[first][at + 1 :], extension])
    series = _on_grid(folder, {name: (int(each[at]),) for name, each in pieces.items()}, (None,), pattern)
    if not all(each[at].startswith("-") for each in pieces.values()):
        return series
    doubt = (
        f"the hyphen in names like {folder.locate(first)} is taken for a minus, so {series.names[0]} comes first; to "
        f"be sure, open the pattern {pattern.replace('{n}', '{z}')}, or {pattern.replace('{n}', '-{z}')} if it is none"
    )
    return replace(series, doubt=doubt)


def _on_grid(folder: Store, numbers: dict[str, tuple[int, ...]], dims: Dims, pattern: str) -> Series:
    files: dict[tuple[int, ...], str] = {}
    for name, own in sorted(numbers.items()):
        if files.setdefault(own, name) != name:
            raise ConfigError(f"{folder.locate(files[own])} and {name} have the same number; leave one out with a glob")
    roles = map(Frame(dims, (), (), ()).role, range(len(dims)))
    axes = [_numbering(sorted(set(column)), role) for column, role in zip(zip(*files, strict=True), roles, strict=True)]
    names, before = [], min(files)
    for own in _product(axes):
        if own not in files:
            raise NotFoundError(
                f"{folder.locate(_guessed(files[before], before, own))} is missing after {files[before]}; restore it, "
                "or open each side of the gap with a glob"
            )
        names.append(files[before := own])
    rule = pattern, dims, [(axis.start, axis.step) if isinstance(axis, range) else axis for axis in axes]
    return Series(folder, np.array(names, object).reshape(list(map(len, axes))), dims, rule)


def _numbering(numbers: list[int], role: str) -> Sequence[int]:
    """The numbers that an axis should have. They may go in even steps, and channels by wavelength."""
    if role == "channel" and numbers[0] >= 100:
        return numbers
    step = math.gcd(*(number - numbers[0] for number in numbers)) if len(numbers) > 2 else 1
    return range(numbers[0], numbers[-1] + 1, step)


def _product(axes: list[Sequence[int]]) -> Any:
    """Lazily, since one stray number can make an axis very long."""
    return ((first, *rest) for first in axes[0] for rest in _product(axes[1:])) if axes else iter([()])


def _guessed(name: str, numbers: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    """The name that a file would have, going by its neighbour's."""
    pieces, at = _NUMBER.split(name), len(_NUMBER.split(name))
    for old, new in zip(reversed(numbers), reversed(wanted), strict=True):
        at = next((n for n in reversed(range(1, at, 2)) if int(pieces[n]) == old), at)
        if at < len(pieces) and int(pieces[at]) == old:
            pieces[at] = str(new).zfill(len(pieces[at]) if pieces[at][0] == "0" else 0)
    return "".join(pieces)
