"""PNG and JPEG images, through Pillow. A read decodes all of one."""

from __future__ import annotations

import io
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import UnsupportedError, require
from arrayflow.formats.files.reader import FileReader
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Frame, Ranges
from arrayflow.stores.reading import ObjectFile

_FEWEST_SHADES = 15  # A scale has more.
_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}  # by PNG's colour type


def open_png(file: ObjectFile) -> FileReader:
    return _reader("png", file)


def open_jpeg(file: ObjectFile) -> FileReader:
    return _reader("jpeg", file)


@dataclass(frozen=True, slots=True)
class PictureReader:
    spec: Spec

    def read(self, file: ObjectFile, ranges: Ranges, out: NDArray[Any], concurrency: int) -> int:
        spec, data = self.spec, file.read_at(0, file.size)
        if spec.dtype == np.uint16 and len(spec.shape) == 3:  # Pillow would cut these down to 8 bits.
            pixels = require("imagecodecs", "files", "Reading PNG").png_decode(data)[..., : spec.shape[2]]
        else:
            with _image(spec.format, io.BytesIO(data)) as image:
                image.load()
                pixels = np.asarray(image)
        pixels = pixels.view(np.uint8) != 0 if spec.dtype == bool else pixels  # Pillow's True is 255.
        out[...] = pixels[tuple(slice(r.start, r.stop, r.step) for r in ranges)]
        return len(data)


def _reader(format: str, file: ObjectFile) -> FileReader:
    with file.buffered() as stream, _image(format, stream) as image:
        if getattr(image, "n_frames", 1) > 1:
            raise UnsupportedError("it is an animation; save each frame as a file, and open their folder")
        is_labels = image.mode == "P" and names_categories(
            np.frombuffer(image.palette.getdata()[1], "u1").reshape(-1, 3)
        )
        mode = require("PIL.ImageMode", "files", "Reading images").getmode(image.mode)
        (width, height), channels, dtype = image.size, len(mode.bands), np.dtype(mode.typestr)
    if format == "png" and (header := file.read_at(24, 2))[0] == 16:
        channels, dtype = _CHANNELS[header[1]], np.dtype(np.uint16)
    shape = (height, width, channels)[: 2 + (channels > 1)]
    spec = Spec.plain(format, shape, dtype, shape, replace(Frame.plain(len(shape)), dims=("y", "x", "c")[: len(shape)]))
    spec.check_stored()
    return PictureReader(replace(spec, kind="labels", is_revised=True) if is_labels else spec)


def names_categories(palette: NDArray[Any]) -> bool:
    """Whether the colours, one in each row, are those of classes. A scale has many, which only rise or fall."""
    used = palette[: np.flatnonzero(palette.any(1)).max(initial=0) + 1]  # Writers fill the rest with black.
    steps = np.diff(used.astype(int), axis=0)
    return len(used) <= _FEWEST_SHADES or not ((steps >= 0).all(0) | (steps <= 0).all(0)).all()


def _image(format: str, stream: Any) -> Any:
    """Not `Image.open`, whose limit on pixels refuses the slices of an electron microscope."""
    name = format.title()
    return getattr(require(f"PIL.{name}ImagePlugin", "files", "Reading images"), f"{name}ImageFile")(stream)
