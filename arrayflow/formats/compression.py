"""The compressors that arrayflow writes, and the ways to name them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from arrayflow.errors import ConfigError, suggest
from arrayflow.geometry.axes import is_whole

# Name: the default level, the lowest and the highest.
_LEVELS = {
    "zstd": (1, -7, 22),
    "gzip": (5, 0, 9),
    "blosc": (5, 0, 9),
    "bzip2": (9, 1, 9),
    "xz": (6, 0, 9),
    "jpeg": (75, 0, 100),
    "png": (6, 0, 9),
    "compressed_segmentation": (0, 0, 0),
}
_FOR_ZARR = ("zstd", "gzip", "blosc")
WRITTEN = {
    "zarr3": _FOR_ZARR,
    "zarr2": _FOR_ZARR,
    "n5": (*_FOR_ZARR, "bzip2", "xz"),
    "precomputed": ("gzip", "jpeg", "png", "compressed_segmentation"),
}
_BLOSC = {"cname": ("lz4", "lz4hc", "blosclz", "zstd", "zlib"), "shuffle": ("shuffle", "bitshuffle", "noshuffle")}


@dataclass(frozen=True, slots=True)
class Compression:
    name: str
    level: int
    cname: str = "lz4"
    shuffle: str = "shuffle"

    @classmethod
    def usual(cls, name: str) -> Compression:
        return cls(name, _LEVELS[name][0] if name in _LEVELS else 0)

    def suits(self, format: str) -> bool:
        """Whether a new array of that format can be given this compression."""
        return self.name in WRITTEN[format] and self.cname in _BLOSC["cname"]

    def __str__(self) -> str:
        if self.name not in _LEVELS or not _LEVELS[self.name][2]:
            return self.name
        return f"{self.name}:{self.level}" + (f" ({self.cname}, {self.shuffle})" if self.name == "blosc" else "")


def parse_compression(value: Any) -> Compression | None:
    """None or "none", a name, "name:level", or a dict with `name`, `level` and Blosc's `cname` and `shuffle`."""
    if value is None or isinstance(value, Compression):
        return value
    if isinstance(value, Mapping):
        settings = dict(value)
    else:
        name, _, level = str(value).lower().partition(":")
        settings = {"name": name}
        if level:
            settings["level"] = int(level) if level.removeprefix("-").isdecimal() else level
    name = str(settings.pop("name", None))
    if name in ("none", "raw"):
        return None
    if name not in _LEVELS:
        raise ConfigError(f"compression={value!r} names no known compressor; {suggest(name, [*_LEVELS, 'none'])}")
    default, lowest, highest = _LEVELS[name]
    strength = settings.pop("level", default)
    if not is_whole(strength) or not lowest <= strength <= highest:
        raise ConfigError(f"compression={value!r}: {name} takes a level from {lowest} to {highest}")
    for key, setting in settings.items():
        if name != "blosc" or key not in _BLOSC:
            raise ConfigError(f"compression={value!r}: {name} has no setting {key!r}; remove it")
        if setting not in _BLOSC[key]:
            raise ConfigError(f"compression={value!r}: unknown {key}; {suggest(setting, _BLOSC[key])}")
    return Compression(name, int(strength), **settings)
