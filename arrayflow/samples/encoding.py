"""From a user's value to a stored sample, and back."""

from __future__ import annotations

import math
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.array.casting import cast
from arrayflow.array.creating import blank_spec
from arrayflow.array.gathering import indexed
from arrayflow.array.io_context import IOContext, users_read
from arrayflow.array.specs import derive_spec
from arrayflow.array.stored import StoredVolume
from arrayflow.array.view import View
from arrayflow.errors import ArrayflowError, ConfigError
from arrayflow.formats.documents import dump_document
from arrayflow.formats.nodes import new_array, read_node
from arrayflow.samples import chunks, media
from arrayflow.samples.chunks import ZSTD, Sample
from arrayflow.samples.objects import Objects
from arrayflow.samples.schema import DATA, SHAPES, THUMBNAILS, Field

RAW, COMPRESSED, TEXT, PICTURE, SOUND, DICOM, VIDEO, TILED, SEQUENCE = range(9)

_DECODERS = {PICTURE: media.picture, SOUND: media.sound, DICOM: media.dicom}
_FILES = {"image": PICTURE, "mask": PICTURE, "audio": SOUND, "dicom": DICOM, "video": VIDEO}
_WORTH_COMPRESSING = 256
_TIME_BYTES = 8


@dataclass(frozen=True, slots=True)
class Codec:
    objects: Objects
    most: int  # the bytes of a chunk

    def encode(self, value: Any, field: Field) -> tuple[dict[str, Sample], Field]:
        """The samples for a column's tracks, and its field after them."""
        if field.kind == field.base:
            sample, values, field = self._single(value, field)
        else:
            is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
            if not is_list or len(value) > chunks.MOST_SAMPLES:
                raise ConfigError(f"a sequence is a list of up to {chunks.MOST_SAMPLES:,} samples")
            items, values = [], None
            for item in value:
                sample, _, field = self._single(item, field)
                items.append(sample)
            sample = Sample(SEQUENCE, (len(items),), chunks.pack(items))
        samples = {DATA: sample}
        if SHAPES in field.tracks:
            samples[SHAPES] = Sample(RAW, (len(sample.shape),), np.array(sample.shape, "<i8").tobytes())
        if field.thumbnails and values is not None:
            samples[THUMBNAILS] = _compressed(_thumbnail(values, field.thumbnails))
        return samples, field

    def decode(self, sample: Sample | None, dtype: str | None, key: tuple[Any, ...] = ()) -> Any:
        if sample is None:
            return None
        encoding, shape, data = sample
        if encoding == TEXT:
            return data.decode(errors="surrogatepass")[key[0] if key else slice(None)]
        if encoding == SEQUENCE:
            items = chunks.unpack(data, self.objects.store.url)[key[0] if key else slice(None)]
            return (
                [self.decode(each, dtype, key[1:]) for each in items]
                if isinstance(items, list)
                else self.decode(items, dtype, key[1:])
            )
        if encoding == VIDEO:
            return frames(lambda start, stop: data[start:stop], len(data), sample, dtype, key)
        if encoding == TILED:
            part = indexed(self._tiles(data.decode()), key)
            with users_read() as ctx:
                return part.read(part.box, ctx)[()]
        if encoding == PICTURE:
            values = media.known_picture(data, shape)
        elif encoding in _DECODERS:
            values = _DECODERS[encoding](data)
        else:
            stored = np.dtype(dtype).newbyteorder("<")
            plain = bytearray(data) if encoding == RAW else ZSTD.decode(data, math.prod(shape) * stored.itemsize, None)
            values = np.frombuffer(plain, stored).reshape(shape)
        return values[key]

    def decode_into(self, out: Any, start: int, samples: Sequence[Sample | None], dtype: str | None) -> None:
        """Fill a list, or what `room_for` gave, from `start` on."""
        is_array = isinstance(out, np.ndarray)
        if is_array and len(plain := [each.data for each in samples if each and each.encoding == RAW]) == len(samples):
            place = out[start : start + len(samples)]
            place[...] = np.frombuffer(b"".join(plain), out.dtype.newbyteorder("<")).reshape(place.shape)
            return
        for n, sample in enumerate(samples, start):
            if is_array and sample and sample.encoding == PICTURE:
                media.known_picture(sample.data, sample.shape, out[n])
            else:
                out[n] = self.decode(sample, dtype)

    def file(self, sample: Sample) -> bytes | None:
        if sample.encoding == TILED:
            entry = self.objects.store.get(f"tiles/{sample.data.decode()}.file")
            return entry.data if entry.version else None
        if sample.encoding == VIDEO:
            return sample.data[: -_TIME_BYTES * sample.shape[0]]
        return sample.data if sample.encoding in _DECODERS else None

    def _single(self, value: Any, field: Field) -> tuple[Sample, NDArray[Any] | None, Field]:
        if field.base == "text":
            if not isinstance(value, str):
                raise ConfigError(f"it is a {type(value).__name__}, but a text column takes str")
            return Sample(TEXT, (), value.encode(errors="surrogatepass")), None, field
        if field.base in _FILES and isinstance(value, bytes | bytearray | memoryview | str | os.PathLike):
            return self._from_file(value, field)
        values, field = field.admitted(value)
        if field.base == "video":  # Plain, so that a frame is a range.
            return Sample(RAW, values.shape, _little(values)), values, field
        return self._tiled(values) if values.nbytes > self.most else _compressed(values), values, field

    def _from_file(self, value: Any, field: Field) -> tuple[Sample, NDArray[Any] | None, Field]:
        encoding, is_path = _FILES[field.base], isinstance(value, str | os.PathLike)
        try:
            data = Path(value).read_bytes() if is_path else bytes(value)
            if encoding == VIDEO:
                times, shape = media.video_times(data)
                return Sample(VIDEO, shape, data + times.tobytes()), None, field.after(np.dtype(np.uint8), shape)
            values = media.picture(data, True) if field.base == "image" else _DECODERS[encoding](data)
        except (ArrayflowError, MemoryError):
            raise
        except Exception as error:
            what = f"the file {value}" if is_path else "the file"
            raise ConfigError(f"{what} does not decode as {field.base} ({error}); mend it, or leave it out") from error
        field = field.after(values.dtype, values.shape)
        if len(data) <= self.most:
            return Sample(encoding, values.shape, data), values, field
        sample = self._tiled(values)
        self.objects.put(f"tiles/{sample.data.decode()}.file", data)
        return sample, values, field

    def _tiled(self, values: NDArray[Any]) -> Sample:
        name, tile = uuid.uuid4().hex, list(values.shape)
        while math.prod(tile) > max(min(self.most, 2**20) // values.itemsize, 1):
            tile[tile.index(max(tile))] = -(-max(tile) // 2)
        store, spec = (
            self.objects.store.child(f"tiles/{name}"),
            derive_spec(blank_spec(values.shape, values.dtype), {"chunks": tile}),
        )
        layout, documents = new_array(spec, {}, store.url)
        # From the top, so that the folders down to it are synced too.
        self.objects.put(f"tiles/{name}/zarr.json", dump_document(documents["zarr.json"]))
        tiles = View.of(StoredVolume(store, layout, writable=True, strict=True))
        tiles.write(tiles.box, cast(values, tiles.dtype, store.url), IOContext())
        return Sample(TILED, values.shape, name.encode())

    def _tiles(self, name: str) -> View:
        store = self.objects.store.child(f"tiles/{name}")
        if not name.isalnum() or (node := read_node(store, "zarr3")) is None:
            raise chunks.damaged(store.url)
        volume = StoredVolume(store, node.layout(store.url), writable=False, strict=True)
        volume.cache = self.objects.cache
        return View.of(volume)


def room_for(samples: Sequence[Sample | None], dtype: str | None) -> Any:
    """An array if all are arrays of one shape, and else a list."""
    shapes = {each.shape if each and each.encoding not in (TEXT, SEQUENCE) else None for each in samples}
    shape = shapes.pop()
    return [None] * len(samples) if shapes or shape is None else np.empty((len(samples), *shape), dtype)


def frames(
    read: Callable[[int, int], bytes], size: int, sample: Sample, dtype: str | None, key: tuple[Any, ...]
) -> Any:
    """The part `key` of a video, of whose `size` bytes only the needed ranges are read."""
    count, *frame = sample.shape
    by_frame = bool(key) and key[0] is not None and key[0] is not ... and np.ndim(key[0]) < 2
    picked = np.arange(count)[key[0] if by_frame else slice(None)]
    wanted, places = np.unique(picked, return_inverse=True)
    if sample.encoding == VIDEO:
        end = size - _TIME_BYTES * count
        found = media.video_frames(read, end, np.frombuffer(read(end, size), "<i8")[wanted])
    else:
        step, stored = size // max(count, 1), np.dtype(dtype).newbyteorder("<")
        found = [np.frombuffer(read(n * step, (n + 1) * step), stored) for n in wanted.tolist()]
    values = np.array(found, dtype).reshape(len(wanted), *frame)
    if not by_frame:
        return values[key]
    if isinstance(key[0], slice):
        return values[(slice(None, None, -1 if (key[0].step or 1) < 0 else 1), *key[1:])]
    return values[(places.reshape(np.shape(picked)), *key[1:])]


def _little(values: NDArray[Any]) -> bytes:
    return values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()


def _compressed(values: NDArray[Any]) -> Sample:
    data = _little(values)
    if len(data) >= _WORTH_COMPRESSING and len(smaller := ZSTD.encode(data)) < 0.9 * len(data):
        return Sample(COMPRESSED, values.shape, bytes(smaller))
    return Sample(RAW, values.shape, data)


def _thumbnail(values: NDArray[Any], side: int) -> NDArray[Any]:
    """Every so many elements. A short last axis is taken for channels."""
    count = values.ndim - (values.ndim > 2 and values.shape[-1] <= 4)
    return values[(slice(None, None, max(-(-max(values.shape[:count]) // side), 1)),) * count]
