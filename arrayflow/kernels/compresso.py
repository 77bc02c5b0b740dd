"""Decodes compresso. The format's own library trusts its input, and a damaged byte can end the process.

After a header come a label for each region between boundaries, the distinct bit patterns of boundary windows, codes
for the boundary elements that no neighbour settles, and which pattern each window has, with runs of the first.
"""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.compiled.compiling import kernel
from arrayflow.geometry import Index

_HEADER = struct.Struct("<4sBB3H3BQIQB")
_NEIGHBOURS = np.array([[0, 0, -1], [0, 0, 1], [0, -1, 0], [0, 1, 0], [-1, 0, 0], [1, 0, 0]])  # by code
_ESCAPE = len(_NEIGHBOURS)  # The label follows. A higher code is the label itself, plus 7.


def decode(data: bytes | bytearray | memoryview, shape: Index, itemsize: int) -> NDArray[Any]:
    """The unsigned labels of a chunk of (z, y, x). Raises ValueError."""
    from scipy import ndimage  # slow to import

    magic, version, width, *sizes, labels, patterns, codes, connectivity = _HEADER.unpack_from(data)
    window = tuple(sizes[:2:-1])
    if magic != b"cpso" or version > 1 or connectivity not in (4, 6) or not 0 < math.prod(window) <= 64:
        raise ValueError("it has no valid compresso header")
    if (tuple(sizes[2::-1]), width) != (shape, itemsize):
        raise ValueError("its header gives another shape or width than the chunk's")
    word, at, sections = _width(2 ** math.prod(window) - 1), _HEADER.size, []
    end = len(data) - version * 2 * shape[0] * _width(2 * shape[1] * shape[2])  # Version 1 ends in an index of slices.
    for count, size in ((labels, width), (patterns, word), (codes, width)):
        if at + count * size > end:
            raise ValueError("it is shorter than its header says")
        sections.append(np.frombuffer(data, f"<u{size}", count, at))
        at += count * size
    boundary = _boundary(np.frombuffer(data[at:end], f"<u{word}"), sections[1], shape, window)
    structure = ndimage.generate_binary_structure(3, 1)
    structure[[0, 2], 1, 1] = connectivity == 6
    regions, count = ndimage.label(~boundary, structure)
    if count != labels:
        raise ValueError("it has not one label for each region")
    out: NDArray[Any] = np.insert(sections[0], 0, 0)[regions]
    if not _settle(out, boundary, sections[2].copy(), connectivity == 6):
        raise ValueError("its codes do not fit its boundaries")
    return out


def _width(largest: int) -> int:
    return next(size for size in (1, 2, 4, 8) if largest < 256**size)


def _boundary(runs: NDArray[Any], patterns: NDArray[Any], shape: Index, window: Index) -> NDArray[np.bool_]:
    counts = [-(-n // size) for n, size in zip(shape, window, strict=True)]
    is_run, numbers = (runs & 1).astype(bool), (runs >> 1).astype(np.int64)
    repeats, chosen = np.where(is_run, numbers, 1), np.where(is_run, 0, numbers)
    if repeats.sum(dtype=float) != math.prod(counts) or chosen.max() >= len(patterns):
        raise ValueError("its windows do not tile the chunk")
    own = np.repeat(patterns[chosen], repeats).reshape(-1, 1).view(np.uint8)
    bits = np.unpackbits(own, 1, math.prod(window), "little").reshape(*counts, *window).transpose(0, 3, 1, 4, 2, 5)
    whole = bits.reshape(np.multiply(counts, window))
    return np.ascontiguousarray(whole[tuple(map(slice, shape))], bool)


@kernel
def _settle(out: NDArray[Any], boundary: NDArray[np.bool_], codes: NDArray[Any], across_slices: bool) -> bool:
    """Label the boundary elements. Says whether that took exactly the codes."""
    (depth, height, width), used = out.shape, 0
    for z, y, x in np.ndindex(out.shape):
        if not boundary[z, y, x]:
            continue
        if x and not boundary[z, y, x - 1]:
            out[z, y, x] = out[z, y, x - 1]
        elif y and not boundary[z, y - 1, x]:
            out[z, y, x] = out[z, y - 1, x]
        elif across_slices and z and not boundary[z - 1, y, x]:
            out[z, y, x] = out[z - 1, y, x]
        elif used >= len(codes) or (codes[used] == _ESCAPE and used + 1 == len(codes)):
            return False
        elif codes[used] == _ESCAPE:
            out[z, y, x], used = codes[used + 1], used + 2
        elif codes[used] > _ESCAPE:
            out[z, y, x], used = np.uint64(codes[used]) - np.uint64(_ESCAPE + 1), used + 1
        else:
            step, used = _NEIGHBOURS[codes[used]], used + 1
            if not (0 <= z + step[0] < depth and 0 <= y + step[1] < height and 0 <= x + step[2] < width):
                return False
            out[z, y, x] = out[z + step[0], y + step[1], x + step[2]]
    return used == len(codes)
