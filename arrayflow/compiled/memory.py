"""Compiled loops that compress, decompress and copy many chunks in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from arrayflow.buffers import borrow
from arrayflow.compiled import libzstd
from arrayflow.compiled.compiling import kernel
from arrayflow.compiled.foreign import WORD, Addresses, function, locate
from arrayflow.compiled.libzstd import CHECKSUM, LEVEL

_new_encoder = function(libzstd.load(), "ZSTD_createCCtx")
_free_encoder = function(libzstd.load(), "ZSTD_freeCCtx")
_set = function(libzstd.load(), "ZSTD_CCtx_setParameter")
_encode = function(libzstd.load(), "ZSTD_compress2")
_new_decoder = function(libzstd.load(), "ZSTD_createDCtx")
_free_decoder = function(libzstd.load(), "ZSTD_freeDCtx")
_decode = function(libzstd.load(), "ZSTD_decompressDCtx")
_STEP = 32


class Memory:
    def compress(
        self, chunks: NDArray[Any], wanted: Sequence[bool], level: int, checksum: bool, header: bytes = b""
    ) -> list[Any]:
        """The header and frame of each wanted chunk of a stack in C order, and None for those that are left."""
        rows = _rows(chunks)
        most = len(header) + libzstd.compress_bound(rows.shape[1])
        packed = borrow((sum(wanted) * most,))
        ends = _compress(rows, np.array(wanted, bool), level, checksum, np.frombuffer(header, np.uint8), packed)
        whole, ends = packed.data, ends.tolist()
        return [whole[start:end] if end > start else None for start, end in zip([0, *ends], ends, strict=False)]

    def decompress(self, frames: Sequence[Any], chunks: NDArray[Any]) -> list[bool]:
        """Whether each frame filled its chunk of a stack in C order exactly."""
        done: list[bool] = _decompress(locate(frames), _rows(chunks)).tolist()
        return done

    def copy(self, out: NDArray[Any], values: NDArray[Any]) -> bool:
        """`out[...] = values` for two arrays of one shape and dtype, with contiguous rows. Says if it was done."""
        row, missing = out.shape[-1] * out.itemsize, 4 - out.ndim
        if row % _STEP or missing < 0:
            return False
        to, source = ((0,) * missing + array.strides[:-1] for array in (out, values))
        _copy(out.ctypes.data, values.ctypes.data, to, source, (1,) * missing + out.shape[:-1], row)
        return True


def _rows(chunks: NDArray[Any]) -> NDArray[np.uint8]:
    return np.frombuffer(chunks, np.uint8).reshape(len(chunks), -1)


@kernel
def _compress(
    chunks: NDArray[np.uint8], wanted: NDArray[np.bool_], level: int, checksum: bool, header: Any, packed: Any
) -> Any:
    size, end = chunks.shape[1], 0
    ends = np.zeros(len(chunks), np.int64)
    encoder = _new_encoder()
    usable = encoder != 0 and _set(encoder, LEVEL, level) >= 0 and _set(encoder, CHECKSUM, checksum) >= 0
    for n in range(min(len(chunks), len(wanted))):
        if usable and wanted[n]:
            body = end + len(header)
            length = _encode(encoder, packed.ctypes.data + body, len(packed) - body, chunks[n].ctypes.data, size)
            if length > 0:
                for at in range(len(header)):
                    packed[end + at] = header[at]
                end = body + length
        ends[n] = end
    _free_encoder(encoder)
    return ends


@kernel
def _decompress(frames: Addresses, chunks: NDArray[np.uint8]) -> NDArray[np.bool_]:
    size, done = chunks.shape[1], np.zeros(len(frames), np.bool_)
    decoder = _new_decoder()
    for n in range(min(len(frames), len(chunks))):
        if decoder and frames[n, 1]:
            done[n] = _decode(decoder, chunks[n].ctypes.data, size, frames[n, 0], frames[n, 1]) == size
    _free_decoder(decoder)
    return done


@intrinsic  # type: ignore[untyped-decorator]
def _move(_: Any, to: Any, source: Any) -> Any:
    """Copies _STEP bytes between two addresses, with no call."""

    def build(context: Any, builder: Any, signature: Any, addresses: Any) -> None:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in addresses)
        cgutils.raw_memcpy(builder, *pointers, ir.Constant(ir.IntType(64), _STEP), 1)

    return types.void(WORD, WORD), build


@kernel
def _copy(to: int, source: int, to_steps: Any, source_steps: Any, shape: Any, row: int) -> None:
    for i in range(shape[0]):
        for j in range(shape[1]):
            for k in range(shape[2]):
                a = to + i * to_steps[0] + j * to_steps[1] + k * to_steps[2]
                b = source + i * source_steps[0] + j * source_steps[1] + k * source_steps[2]
                for x in range(0, row, _STEP):
                    _move(a + x, b + x)
