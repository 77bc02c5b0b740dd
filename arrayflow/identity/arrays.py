"""Checksums of arrays in memory. They are read in place or in small pieces, and never copied whole."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.identity.encoding import checksum_of_parts
from arrayflow.stores import Buffer

_PIECE_BYTES = 2**20
_EXTENDED_BYTES = 10  # An x86 long double has this many, and is padded to 16.


def array_checksum(array: NDArray[Any]) -> str:
    """The checksum of the elements' bytes in C order. Padding is left out, since it holds whatever was in memory."""
    return checksum_of_parts(_bytes(np.asarray(array)))


def tensor_checksum(tensor: Any) -> str:
    """The same for a PyTorch tensor, on any device."""
    return checksum_of_parts(_tensor_bytes(tensor.detach()))


def _bytes(array: NDArray[Any]) -> Iterator[Buffer]:
    dtype = array.dtype
    if dtype.names and _is_padded(dtype):
        for name in dtype.names:
            yield from _bytes(array[name])
    elif array.nbytes:
        for piece in _pieces(array, array.itemsize):
            data = np.ascontiguousarray(piece).reshape(-1).view(np.uint8)
            if _is_padded(dtype):
                data = data.reshape(-1, np.dtype(np.longdouble).itemsize)[:, :_EXTENDED_BYTES].flatten()
            yield data.data


def _is_padded(dtype: np.dtype[Any]) -> bool:
    if dtype.names:
        fields = [dtype[name] for name in dtype.names]
        return sum(each.itemsize for each in fields) != dtype.itemsize or any(_is_padded(each.base) for each in fields)
    return dtype.char in "gG" and np.finfo(dtype).nmant == 63


def _tensor_bytes(tensor: Any) -> Iterator[Buffer]:
    import torch

    if tensor.layout != torch.strided:
        entries = tensor.to_sparse().coalesce()
        yield from _tensor_bytes(entries.indices())
        yield from _tensor_bytes(entries.values())
    elif tensor.is_quantized:
        yield from _tensor_bytes(tensor.dequantize())
    elif tensor.numel() and not tensor.is_meta:
        for piece in _pieces(tensor, tensor.element_size()):
            flat = torch.empty(piece.shape, dtype=piece.dtype, device="cpu").copy_(piece).reshape(-1)
            yield flat.view(torch.uint8).numpy().data


def _pieces(array: Any, itemsize: int) -> Iterator[Any]:
    """Views that follow each other in C order."""
    row_bytes = itemsize * int(np.prod(array.shape[1:]))
    if not array.ndim:
        yield array
    elif row_bytes > _PIECE_BYTES and array.ndim > 1:
        for row in array:
            yield from _pieces(row, itemsize)
    else:
        rows = max(_PIECE_BYTES // row_bytes, 1)
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
