"""The ids of chunks, and the shards that they fall in. Axes are x, y and z."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.formats.spec import Hashing
from arrayflow.geometry import Index
from arrayflow.geometry.axes import whole_numbers

HASHES = ("identity", "murmurhash3_x86_128")
_MOST_MINISHARD_BITS = 24  # A shard's index then takes 256 MiB.
_MOST_PRESHIFT_BITS = 9  # in new arrays, so that a minishard's index lists 512 chunks


@dataclass(frozen=True)
class Morton:
    """Interleaves the bits of a cell, leaving out those that are zero all over the grid."""

    grid: Index

    @classmethod
    def of(cls, shape: Index, chunks: Index) -> Morton:
        return cls(tuple(-(-n // chunk) for n, chunk in zip(shape[:3], chunks, strict=False)))

    @cached_property
    def bits(self) -> list[tuple[int, int]]:
        """For each bit of an id, from the lowest: the axis and bit that it comes from."""
        return [(axis, bit) for bit in range(63) for axis, n in enumerate(self.grid) if 2**bit < n]

    def id(self, *cell: Any) -> Any:
        """For ints, or arrays of uint64."""
        return sum(((cell[axis] >> bit & 1) << at for at, (axis, bit) in enumerate(self.bits)), 0 * sum(cell))

    def box(self, bits: int) -> Index:
        """The cells whose ids differ only in that many low bits."""
        return tuple(2 ** sum(axis == each for each, _ in self.bits[:bits]) for axis in range(3))

    def boxes(self, wanted: Index) -> Hashing:
        """The hashing whose shards are boxes of as many cells as `wanted` has in the grid."""
        bits = sum((min(n, most) - 1).bit_length() for n, most in zip(wanted, self.box(64), strict=False))
        preshift = min(bits, _MOST_PRESHIFT_BITS)
        return Hashing("identity", preshift, bits - preshift, len(self.bits) - bits)

    def scatters(self, hashing: Hashing) -> bool:
        low = hashing.preshift_bits + hashing.minishard_bits
        if not hashing.shard_bits or hashing.preshift_bits >= len(self.bits):
            return False
        return hashing.hash != "identity" or low + hashing.shard_bits < len(self.bits)

    def together(self, hashing: Hashing) -> Index:
        """The largest box of cells that always lies in one shard."""
        low = hashing.preshift_bits + (hashing.minishard_bits if hashing.hash == "identity" else 0)
        return self.box(low if hashing.shard_bits else 64)


def checked_hashing(settings: Any) -> Hashing:
    """From a sharding specification. Raises ValueError or KeyError."""
    if settings["hash"] not in HASHES:
        raise ValueError(f"the hash {settings['hash']!r} is none of {', '.join(HASHES)}")
    bits = (whole_numbers(name, [settings[name]], 0)[0] for name in Hashing._fields[1:])
    found = Hashing(settings["hash"], *bits)
    if max(found.preshift_bits, found.minishard_bits + found.shard_bits) > 64:
        raise ValueError("the sharding uses more than the 64 bits of an id")
    if found.minishard_bits > _MOST_MINISHARD_BITS:
        raise ValueError(f"minishard_bits is over the limit of {_MOST_MINISHARD_BITS}")
    return found


def locate(hashing: Hashing, ids: Any) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """The shard and minishard of each id."""
    hashed = np.array(ids, np.uint64, ndmin=1) >> np.uint64(hashing.preshift_bits)
    hashed = hashed if hashing.hash == "identity" else _murmur(hashed)
    shards = hashed >> np.uint64(hashing.minishard_bits) & np.uint64(2**hashing.shard_bits - 1)
    return shards, hashed & np.uint64(2**hashing.minishard_bits - 1)


def _murmur(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The low half of MurmurHash3_x86_128 of 8 bytes, with seed 0. Libraries take one key a call, and we millions."""

    def scrambled(word: Any, before: int, turn: int, after: int) -> Any:
        word = word.astype(np.uint32) * np.uint32(before)
        return (word << turn | word >> 32 - turn) * np.uint32(after) ^ 8

    def avalanche(word: Any) -> Any:
        word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
        word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
        return word ^ word >> 16

    second = scrambled(keys >> 32, 0xAB0E9789, 16, 0x38B34AE5)
    first = scrambled(keys, 0x239B961B, 15, 0xAB0E9789) + second + 16  # The other two words are each the length.
    second = avalanche(second + first)
    first = avalanche(first) + second + 2 * avalanche(first + 8)
    hashed: NDArray[np.uint64] = (second + first).astype(np.uint64) << 32 | first
    return hashed
