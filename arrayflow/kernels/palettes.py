"""Neuroglancer's compressed_segmentation, for chunks of (channel, z, y, x).

It is all 32-bit words: the start of each channel, and in a channel two for each block. Those give where the block's
palette is, the bits for each of its elements, and where these are.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.compiled.compiling import inline, kernel
from arrayflow.geometry import Index

Words = NDArray[np.uint32]
Labels = NDArray[np.uint64]


def decode(data: bytes | bytearray | memoryview, block: Index, out: NDArray[Any]) -> None:
    """Raises ValueError for data that points outside itself."""
    if len(data) % 4 or len(data) < 4 * len(out):
        raise ValueError("it is cut off")
    words = np.frombuffer(bytes(data), "<u4")  # A copy is aligned, and always of one type to the compiler.
    for channel, start in enumerate(words[: len(out)].tolist()):
        if not _decode(words[start:], block, out[channel]):
            raise ValueError("it is cut off, or a block points outside it")


def encode(chunk: NDArray[Any], block: Index) -> bytes:
    counts = [-(-n // size) for n, size in zip(chunk.shape[1:], block, strict=True)]
    most = math.prod(counts) * (2 + math.prod(block)) + chunk[0].nbytes // 4
    channels = []
    for values in chunk:
        words, values = np.empty(most, "<u4"), values.view()
        values.flags.writeable = False
        if (used := _encode(values, block, words)) < 0:
            raise ValueError("its palettes lie past the 64 MiB that compressed_segmentation can point to")
        channels.append(words[:used])
    starts = np.cumsum([len(chunk), *map(len, channels[:-1])]).astype("<u4")
    return b"".join([starts.data, *(words.data for words in channels)])


@inline
def _entry(words: Words, at: Any, wide: bool) -> Any:
    return np.uint64(words[at]) | np.uint64(words[at + 1]) << np.uint64(32) if wide else np.uint64(words[at])


@kernel
def _decode(words: Words, block: Index, out: NDArray[Any]) -> bool:
    depth, height, width = block
    wide, header = out.itemsize == 8, 0
    step = 2 if wide else 1
    for z0 in range(0, out.shape[0], depth):
        for y0 in range(0, out.shape[1], height):
            for x0 in range(0, out.shape[2], width):
                if header + 2 > len(words):
                    return False
                palette, bits = np.int64(words[header] & 0xFFFFFF), np.int64(words[header] >> 24)
                start, header = np.int64(words[header + 1]), header + 2
                entries, count = (len(words) - palette) // step, min(width, out.shape[2] - x0)
                if bits > 32 or bits & (bits - 1) or entries < 1:
                    return False
                if bits and start + (depth * height * width * bits + 31) // 32 > len(words):
                    return False
                mask, value = (1 << bits) - 1, _entry(words, palette, wide)
                for z in range(min(depth, out.shape[0] - z0)):
                    for y in range(min(height, out.shape[1] - y0)):
                        row, bit = out[z0 + z, y0 + y, x0 : x0 + count], (z * height + y) * width * bits
                        for x in range(count):
                            if bits:
                                index = words[np.uint64(start + (bit >> 5))] >> (bit & 31) & mask
                                if index >= entries:
                                    return False
                                value, bit = _entry(words, np.int64(palette + index * step), wide), bit + bits
                            row[x] = value
    return True


@kernel
def _encode(values: NDArray[Any], block: Index, words: Words) -> int:
    """Gives how many words it used. Blocks with equal palettes share one."""
    (nz, ny, nx), (depth, height, width) = values.shape, block
    wide, size = values.itemsize == 8, depth * height * width
    step, header = 2 if wide else 1, 0
    blocks = -(-nz // depth) * -(-ny // height) * -(-nx // width)
    end, own, runs = 2 * blocks, np.empty(size, np.uint64), np.empty(size, np.uint64)
    known = np.zeros(4 * blocks, np.int64)  # where a palette with this hash was last put
    for z0 in range(0, nz, depth):
        for y0 in range(0, ny, height):
            for x0 in range(0, nx, width):
                # In one row, the loops below are long and have no bounds to work out.
                _gather(values, (z0, y0, x0), block, own)
                palette = runs[: _distinct(runs, _changes(own, runs))]
                bits = 0
                while 1 << bits < len(palette):
                    bits = max(2 * bits, 1)
                start, end = end, end + (size * bits + 31) // 32
                _pack(own, palette, bits, words[start:end])
                hashed = np.uint64(0)
                for label in palette:
                    hashed = (hashed ^ label) * np.uint64(0x9E3779B97F4A7C15)
                slot = (hashed >> np.uint64(20)) % np.uint64(len(known))
                at = known[slot]
                shared = at > 0 and at + len(palette) * step <= end
                for n in range(len(palette)):
                    shared = shared and _entry(words, at + n * step, wide) == palette[n]
                if not shared:
                    at = known[slot] = end
                    for label in palette:
                        words[end + step - 1] = label >> np.uint64(32)
                        words[end], end = label & np.uint64(0xFFFFFFFF), end + step
                if at >= 1 << 24:
                    return -1
                words[header], words[header + 1], header = at | bits << 24, start, header + 2
    return int(end)


@kernel
def _gather(values: NDArray[Any], corner: Index, block: Index, own: Labels) -> None:
    """Copy a block. Beyond the chunk's edge it gets its first label."""
    (nz, ny, nx), (z0, y0, x0), (depth, height, width) = values.shape, corner, block
    flat, count = values.reshape(-1), np.uint64(min(width, nx - x0))
    if z0 + depth > nz or y0 + height > ny or x0 + width > nx:
        own[:] = values[z0, y0, x0]
    for z in range(min(depth, nz - z0)):
        for y in range(min(height, ny - y0)):
            source, to = np.uint64(((z0 + z) * ny + y0 + y) * nx + x0), np.uint64((z * height + y) * width)
            for x in range(count):
                own[to + x] = flat[source + x]


@kernel
def _changes(own: Labels, runs: Labels) -> int:
    """List the labels, with some repeats, and say how many."""
    first, last, others = own[0], own[0], np.uint64(0)
    for n in range(len(own)):
        others |= own[n] ^ first
    runs[0], count = first, 1
    for n in range(len(own) if others else 0):
        runs[np.uint64(count - 1 + (own[n] != last))] = own[n]
        count, last = count + (own[n] != last), own[n]
    kept = 1
    for n in range(1, count):  # The usual few labels are then listed once.
        is_known = False
        for earlier in range(min(kept, 8)):
            is_known |= runs[earlier] == runs[n]
        runs[kept], kept = runs[n], kept + (not is_known)
    return kept


@kernel
def _pack(own: Labels, palette: Labels, bits: int, words: Words) -> None:
    """Each label's place in the sorted palette. It replaces `own` on the way."""
    if len(palette) == 2:
        for n in range(len(own)):
            own[n] = own[n] != palette[0]
    elif len(palette) <= 4:
        a, b, c = palette[0], palette[min(1, len(palette) - 1)], palette[min(2, len(palette) - 1)]
        for n in range(len(own) if bits else 0):
            own[n] = (own[n] > a) + (own[n] > b) + (own[n] > c)
    else:
        last, place = palette[0], 0
        for n in range(len(own)):
            if own[n] != last:
                last, place = own[n], int(np.searchsorted(palette, own[n]))
            own[n] = place
    for at in range(len(words)):
        first, word = at * (32 // bits), np.uint64(0)
        for n in range(min(32 // bits, len(own) - first)):
            word |= own[np.uint64(first + n)] << np.uint64(n * bits)
        words[at] = word


@kernel
def _distinct(labels: Labels, count: int) -> int:
    """Sort the first `count` labels and drop their repeats."""
    if count > 16:
        labels[:count].sort()
    for n in range(1, count if count <= 16 else 0):
        while n and labels[n - 1] > labels[n]:
            labels[n - 1], labels[n], n = labels[n], labels[n - 1], n - 1
    kept = 1
    for n in range(1, count):
        if labels[n] != labels[kept - 1]:
            labels[kept], kept = labels[n], kept + 1
    return kept
