"""Single files that open as read-only sources."""

from __future__ import annotations

from collections.abc import Callable

from arrayflow.formats.files import classic
from arrayflow.formats.files.hdf5 import open_hdf5
from arrayflow.formats.files.netcdf import open_netcdf
from arrayflow.formats.files.nifti import open_nifti
from arrayflow.formats.files.npy import open_npy
from arrayflow.formats.files.pictures import open_jpeg, open_png
from arrayflow.formats.files.reader import Choice, FileReader
from arrayflow.formats.files.tiff import COMPANION, open_tiff
from arrayflow.stores.reading import ObjectFile

OPENERS: dict[str, Callable[[ObjectFile, Choice], FileReader]] = {
    "npy": lambda file, _: open_npy(file),
    "tiff": open_tiff,
    "hdf5": lambda file, choice: open_hdf5(file, choice.path),
    "netcdf": lambda file, choice: open_netcdf(file, choice.path),
    "nifti": lambda file, _: open_nifti(file),
    "png": lambda file, _: open_png(file),
    "jpeg": lambda file, _: open_jpeg(file),
}
NESTED = ("hdf5", "netcdf")
"""The formats that hold several arrays, each at a path."""

NETCDF_SUFFIXES = (".nc", ".nc3", ".nc4", ".netcdf")
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".ims", *NETCDF_SUFFIXES)
SLICE_SUFFIXES = (".npy", ".tif", ".tiff", ".btf", ".png", ".jpg", ".jpeg", ".nii", ".nii.gz")
SUFFIXES = (*SLICE_SUFFIXES, *HDF5_SUFFIXES, COMPANION)
_MAGIC = {
    b"\x93NUMPY": "npy",
    **dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "tiff"),
    **dict.fromkeys(classic.MAGIC, "netcdf"),
    b"\x89HDF": "hdf5",
    b"\x89PNG": "png",
    b"\xff\xd8\xff": "jpeg",
}


def detect_file(file: ObjectFile) -> str | None:
    start, name = file.read_at(0, 8), file.store.name.lower()
    if name.endswith((*NETCDF_SUFFIXES, COMPANION)):
        return "tiff" if name.endswith(COMPANION) else "netcdf"
    for magic, format in _MAGIC.items():
        if start.startswith(magic):
            return format
    # NIfTI may be gzipped, and HDF5 may start with a block of the user's.
    return "nifti" if name.endswith((".nii", ".nii.gz")) else "hdf5" if name.endswith(HDF5_SUFFIXES) else None


__all__ = [
    "HDF5_SUFFIXES",
    "NESTED",
    "NETCDF_SUFFIXES",
    "OPENERS",
    "SLICE_SUFFIXES",
    "SUFFIXES",
    "Choice",
    "FileReader",
    "detect_file",
]
