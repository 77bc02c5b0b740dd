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
    end, runs = 2 * blocks, np.empty(size, np.uint64)
    known = np.zeros(4 * blocks, np.int64)  # where a palette with this hash was last put
    for z0 in range(0, nz, depth):
        for y0 in range(0, ny, height):
            for x0 in range(0, nx, width):
                z1, y1, x1 = min(z0 + depth, nz), min(y0 + height, ny), min(x0 + width, nx)
                last, count = values[z0, y0, x0], 1
                runs[0] = last
                for z in range(z0, z1):
                    for y in range(y0, y1):
                        for value in values[z, y, x0:x1]:
                            if value != last:
                                last, runs[count] = value, value
                                # The usual few labels are listed once. Sorting removes the other repeats.
                                count += not _is_among(runs, min(count, 8), runs[count])
                palette = runs[: _distinct(runs, count)]
                bits = 0
                while 1 << bits < len(palette):
                    bits = max(2 * bits, 1)
                start, end = end, end + (size * bits + 31) // 32
                words[start:end] = 0
                last, index = palette[0], 0
                for z in range(z0, z1 if bits else z0):
                    for y in range(y0, y1):
                        bit = ((z - z0) * height + y - y0) * width * bits
                        for value in values[z, y, x0:x1]:
                            if value != last:
                                last, index = value, int(np.searchsorted(palette, np.uint64(value)))
                            words[np.uint64(start + (bit >> 5))] |= np.uint32(index << (bit & 31))
                            bit += bits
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


@inline
def _is_among(labels: NDArray[np.uint64], count: int, label: Any) -> bool:
    found = False
    for n in range(count):
        found |= labels[n] == label
    return found


@kernel
def _distinct(labels: NDArray[np.uint64], count: int) -> int:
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
