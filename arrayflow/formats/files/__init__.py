"""Single files that open as read-only sources."""

from __future__ import annotations

from collections.abc import Callable

from arrayflow.formats.files import classic
from arrayflow.formats.files.hdf5 import open_hdf5
from arrayflow.formats.files.netcdf import open_netcdf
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
    "netcdf": open_netcdf,
    "nifti": open_nifti,
    "png": open_png,
    "jpeg": open_jpeg,
}
NESTED: dict[str, Callable[[ObjectFile, str], FileReader]] = {"hdf5": open_hdf5, "netcdf": open_netcdf}
"""The formats that hold several arrays, each at a path."""

_NETCDF_SUFFIXES = (".nc", ".nc3", ".nc4", ".netcdf")
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".ims", *_NETCDF_SUFFIXES)
SLICE_SUFFIXES = (".npy", ".tif", ".tiff", ".btf", ".png", ".jpg", ".jpeg", ".nii", ".nii.gz")
SUFFIXES = (*SLICE_SUFFIXES, *HDF5_SUFFIXES)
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
    if name.endswith(_NETCDF_SUFFIXES):
        return "netcdf"
    for magic, format in _MAGIC.items():
        if start.startswith(magic):
            return format
    # NIfTI may be gzipped, and HDF5 may start with a block of the user's.
    return "nifti" if name.endswith((".nii", ".nii.gz")) else "hdf5" if name.endswith(HDF5_SUFFIXES) else None


__all__ = ["HDF5_SUFFIXES", "NESTED", "OPENERS", "SLICE_SUFFIXES", "SUFFIXES", "FileReader", "detect_file"]
