"""Single files that open as read-only sources."""

from __future__ import annotations

from collections.abc import Callable

from arrayflow.formats.files.hdf5 import open_hdf5
from arrayflow.formats.files.nifti import open_nifti
from arrayflow.formats.files.npy import open_npy
from arrayflow.formats.files.pictures import open_jpeg, open_png
from arrayflow.formats.files.reader import FileReader
from arrayflow.formats.files.tiff import open_tiff
from arrayflow.stores.reading import ObjectFile

OPENERS: dict[str, Callable[[ObjectFile], FileReader]] = {
    "npy": open_npy,
    "tiff": open_tiff,
    "hdf5": open_hdf5,
    "nifti": open_nifti,
    "png": open_png,
    "jpeg": open_jpeg,
}
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".ims", ".nc")
SLICE_SUFFIXES = (".npy", ".tif", ".tiff", ".btf", ".png", ".jpg", ".jpeg", ".nii", ".nii.gz")
SUFFIXES = (*SLICE_SUFFIXES, *HDF5_SUFFIXES)
_MAGIC = {
    b"\x93NUMPY": "npy",
    **dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "tiff"),
    b"\x89HDF": "hdf5",
    b"\x89PNG": "png",
    b"\xff\xd8\xff": "jpeg",
}


def detect_file(file: ObjectFile) -> str | None:
    start, name = file.read_at(0, 8), file.store.name.lower()
    for magic, format in _MAGIC.items():
        if start.startswith(magic):
            return format
    # NIfTI may be gzipped, and HDF5 may start with a block of the user's.
    return "nifti" if name.endswith((".nii", ".nii.gz")) else "hdf5" if name.endswith(HDF5_SUFFIXES) else None


__all__ = ["HDF5_SUFFIXES", "OPENERS", "SLICE_SUFFIXES", "SUFFIXES", "FileReader", "detect_file", "open_hdf5"]
