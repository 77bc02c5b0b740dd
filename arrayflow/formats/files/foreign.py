"""Recognises the common formats that we do not read, so that an error can name them."""

from __future__ import annotations

from arrayflow.stores.reading import ObjectFile

_IMAGE = "convert it to OME-TIFF or OME-Zarr, as bioformats2raw does"
_FORMATS: tuple[tuple[str, int, tuple[bytes, ...], str], ...] = (
    ("a DICOM file", 128, (b"DICM",), "convert the series to NIfTI, as dcm2niix does"),
    ("a Zeiss CZI file", 0, (b"ZISRAWFILE",), _IMAGE),
    ("a Nikon ND2 file", 0, (b"\xda\xce\xbe\x0a",), _IMAGE),
    ("a Leica LIF file", 0, (b"\x70\0\0\0",), _IMAGE),
    ("an MRC file", 208, (b"MAP ",), "convert it with the package mrcfile"),
    ("an NRRD file", 0, (b"NRRD",), "convert it to NIfTI"),
    ("the header of a NIfTI or Analyze pair", 0, (b"\x5c\x01\0\0", b"\0\0\x01\x5c"), "save the pair as one .nii file"),
    ("a GRIB file", 0, (b"GRIB",), "open it with xarray and cfgrib, and give the plan that Dataset"),
    ("an HDF4 file", 0, (b"\x0e\x03\x13\x01",), "convert it to NetCDF, as h4tonccf does"),
    ("a FITS file", 0, (b"SIMPLE  =",), "convert it with astropy"),
    ("a MATLAB file", 0, (b"MATLAB 5.0",), "save it with -v7.3, under a name that ends in .h5"),
    ("a JPEG 2000 file", 0, (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"), "convert it to TIFF"),
    ("a GIF file", 0, (b"GIF8",), "convert it to TIFF"),
    ("a WebP file", 8, (b"WEBP",), "convert it to TIFF"),
    ("a BMP file", 0, (b"BM",), "convert it to TIFF"),
    ("a Parquet table", 0, (b"PAR1",), "read it with pyarrow"),
    ("a ZIP archive, as .npz files are", 0, (b"PK\x03\x04",), "unpack it"),
    ("a gzip archive", 0, (b"\x1f\x8b",), "unpack it"),
    ("a pointer of Git LFS", 0, (b"version https://git-lfs",), "fetch its content with git lfs pull"),
    ("a web page", 0, (b"<!DOCTYPE", b"<!doctype", b"<html"), "a download may have saved it in place of the data"),
)


def foreign_format(file: ObjectFile) -> str | None:
    """What the file is and what to do with it, if it starts as one of these does."""
    start = file.read_at(0, 256)
    if file.store.name.lower().endswith((".nii", ".nii.gz")) and start.startswith(
        (b"\x1f\x8b", b"\x5c\x01", b"\0\0\x01")
    ):
        return None
    found = (
        f"{name}, which arrayflow does not read; {advice}"
        for name, at, magic, advice in _FORMATS
        if start.startswith(magic, at)
    )
    return next(found, None)
