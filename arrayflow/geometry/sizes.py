"""Byte counts as people write and read them."""

from __future__ import annotations

import math
import numbers
import re

from arrayflow.errors import ConfigError

_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE)


def parse_bytes(name: str, value: object) -> int:
    """A number of bytes, or text such as "512MiB" or "2 GB"."""
    size = 0.0
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = float(value)
    elif isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        power = "kmgtp".index(match[2].lower()) + 1 if match[2] else 0
        size = float(match[1]) * (1024 if match[3] else 1000) ** power
    if not 1 <= size < math.inf:
        raise ConfigError(f"{name}={value!r} is not a size; give a number of bytes or text such as '512MiB'")
    return int(size)


def format_bytes(size: float) -> str:
    """The size to one decimal, rounded up, so that a budget named in an error is enough."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if size < 1024 or unit == "PiB":
            break
        size /= 1024
    return f"{math.ceil(size * 10) / 10:g} {unit}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape)) or "scalar"
