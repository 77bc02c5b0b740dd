"""The hash of bytes, and the text that stands for a value when it is hashed.

These hashes are stored in receipts and claims, so the text is a stored format: see docs/formats.md. A change to it
makes finished work run again. It looks like `repr`, but does not follow the names of our classes and fields, or
NumPy's print options.
"""

from __future__ import annotations

import functools
import string
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from arrayflow.stores import Buffer

Aliases = Mapping[str, str]
"""Strings to hash in place of others, such as an input's position in place of its URL."""

_LITERALS = frozenset({type(None), bool, int, float, complex, bytes, range})
_FIRST_SCIENTIFIC = {2: 1e3, 4: 1e6}  # by the size of a NumPy float; 1e16 for the larger ones


class Named:
    """A tuple whose items have names, so that `status` can say which one changed. The names are not hashed."""

    def __init__(self, /, **items: object) -> None:
        self.items = items


def checksum(data: Buffer) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def checksum_of_parts(parts: Iterable[Buffer]) -> str:
    """The checksum of the parts laid end to end."""
    state = xxhash.xxh3_128()
    for part in parts:
        state.update(part)
    return state.hexdigest()


def digest(*parts: object, aliases: Aliases | None = None) -> str:
    """The checksum of the encoding of the tuple `parts`."""
    return checksum(encode(parts, aliases).encode(errors="surrogatepass"))


def encode(value: Any, aliases: Aliases | None = None) -> str:
    """The text that is hashed for a value.

    A class of ours gives its text as the template `HASHED_AS`, in which `{name}` is the encoding of that attribute.
    To rename a field, change only what is between the braces.
    """
    kind = type(value)
    if kind in _LITERALS:
        return repr(value)
    if kind is str:
        return repr(aliases.get(value, value) if aliases else value)
    if kind is tuple:
        return f"({', '.join([encode(item, aliases) for item in value])}{',' * (len(value) == 1)})"
    if kind is list and not aliases and len(value) > 8 and set(map(type, value)) == {str}:
        return repr(value)  # The same as below, but quicker.
    if kind is list:
        return f"[{', '.join([encode(item, aliases) for item in value])}]"
    if kind is dict:
        return "{" + ", ".join(f"{encode(k, aliases)}: {encode(v, aliases)}" for k, v in value.items()) + "}"
    if kind is Named:
        return encode(tuple(value.items.values()), aliases)
    if hasattr(kind, "HASHED_AS"):
        fields = _fields(value.HASHED_AS)
        return "".join([text + (name and encode(getattr(value, name), aliases)) for text, name in fields])
    if kind.__module__.partition(".")[0] == "arrayflow":
        raise TypeError(f"{kind.__qualname__} has no HASHED_AS, so it cannot be hashed")
    return _foreign(value)


@functools.cache
def _fields(template: str) -> list[tuple[str, str]]:
    return [(text, name or "") for text, name, _, _ in string.Formatter().parse(template)]


def _foreign(value: Any) -> str:
    """NumPy's real numbers and dtypes are spelled out. Other values come from users' data, as a cftime date does."""
    if isinstance(value, np.bool_):
        return f"np.{bool(value)}_"
    if isinstance(value, np.generic) and value.dtype.kind in "iu":
        return f"np.{value.dtype.name}({value.item()})"
    if isinstance(value, np.floating) and value.itemsize <= 8:
        size = abs(float(value))
        if not size or 1e-4 <= size < _FIRST_SCIENTIFIC.get(value.itemsize, 1e16):
            return f"np.{value.dtype.name}({np.format_float_positional(value, trim='0')})"
        return f"np.{value.dtype.name}({np.format_float_scientific(value, trim='-')})"
    if isinstance(value, np.dtype) and value.kind in "biufc":
        return f"dtype('{value.name if value.byteorder in '=|' else value.str}')"
    with np.printoptions(legacy=False):
        return repr(value)
