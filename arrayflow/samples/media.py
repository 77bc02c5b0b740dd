"""Files that are stored as they are, and decoded by the usual libraries."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayflow.errors import CorruptDataError, require

Values = NDArray[Any]

_PICTURES = ("JPEG", "PNG", "WEBP", "BMP", "GIF")  # Some of Pillow's others start programs.
# No playlists, which would have FFmpeg open whatever they name.
_VIDEOS = {"format_whitelist": "mov,mp4,m4a,3gp,3g2,mj2,matroska,webm,avi", "protocol_whitelist": "none"}


def picture(data: bytes, colours: bool = False) -> Values:
    """A picture with a palette gives its `colours`, or else its indices."""
    if data[:2] in (b"II", b"MM"):  # Pillow would change the values of many dtypes.
        return np.asarray(require("tifffile", "samples", "A TIFF file").imread(io.BytesIO(data)))
    if data[:4] == b"\x89PNG" and data[24:25] == b"\x10" and data[25:26] != b"\0":  # Pillow would cut these to 8 bits.
        return np.asarray(require("imagecodecs", "samples", "A PNG of 16-bit colour").png_decode(data))
    with require("PIL.Image", "samples", "An image file").open(io.BytesIO(data), formats=_PICTURES) as image:
        if image.format != "JPEG" and image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
            raise ValueError("it has several frames")
        mode = "RGBA" if image.has_transparency_data else "RGB"
        values = np.array(image.convert(mode) if colours and image.mode == "P" else image)
    return values.view(np.uint8) != 0 if values.dtype == bool else values.astype(values.dtype.name, copy=False)


def known_picture(data: bytes, shape: tuple[int, ...], out: Values | None = None) -> Values:
    """One that `picture` has passed. The same libjpeg is three times as quick without Pillow, and frees the GIL."""
    if data[:2] == b"\xff\xd8" and shape[2:] != (4,):
        values: Values = _jpeg_decoder()(data, out=out)
        return values
    values = picture(data, len(shape) == 3)
    if out is not None:
        out[...] = values
    return values


@functools.cache
def _jpeg_decoder() -> Any:
    return require("imagecodecs", "samples", "A JPEG file").jpeg8_decode


def sound(data: bytes) -> Values:
    return np.asarray(require("soundfile", "samples", "An audio file").read(io.BytesIO(data), dtype="float32")[0])


def dicom(data: bytes) -> Values:
    return np.asarray(require("pydicom", "samples", "A DICOM file").dcmread(io.BytesIO(data)).pixel_array)


def video_times(data: bytes) -> tuple[Values, tuple[int, ...]]:
    """The time of each frame, and the video's shape. All of it is decoded, to be sure that it can be."""
    with _opened(io.BytesIO(data)) as video:
        frames = [(frame.pts, frame.height, frame.width) for frame in video.decode(video=0)]
    times = np.array([frame[0] for frame in frames], "<i8")
    if len({frame[1:] for frame in frames}) != 1 or (np.diff(times) <= 0).any():
        raise ValueError("its frames are not all of one size, in order")
    return times, (len(frames), *frames[0][1:], 3)


def video_frames(read: Callable[[int, int], bytes], size: int, times: Iterable[int]) -> list[Values]:
    """The frames at those ascending times, each from the key frame before it."""
    frames: Iterable[Any] = ()
    found, last = [], None
    with _opened(_Ranges(read, size)) as video:
        stream = video.streams.video[0]
        near = 1 / stream.time_base  # Within a second, decoding on is quicker than seeking.
        for time in map(int, times):
            is_near = last is not None and time - last <= near
            frame: Any = next((each for each in frames if each.pts >= time), None) if is_near else None
            for back in (0, near, 8 * near, time):  # A seek may land on a key frame that is shown after the frame.
                if frame is None or frame.pts != time:
                    video.seek(max(int(time - back), 0), stream=stream)
                    frames = video.decode(stream)
                    frame = next((each for each in frames if each.pts >= time), None)
            if frame is None or frame.pts != time:
                raise CorruptDataError("a frame of the video cannot be found; restore the table, or store it again")
            found.append(frame.to_ndarray(format="rgb24"))
            last = time
    return found


def _opened(file: Any) -> Any:
    return require("av", "samples", "A video file").open(file, mode="r", container_options=_VIDEOS, buffer_size=2**16)


class _Ranges:
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._at = read, size, 0

    def read(self, count: int) -> bytes:
        start, self._at = self._at, max(min(self._at + count, self._size), self._at)
        return self._read(start, self._at) if start < self._at else b""

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def tell(self) -> int:
        return self._at
