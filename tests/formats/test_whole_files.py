"""Nothing that a file holds is left out in silence, and a whole file is not called corrupt."""

import os
import pickle
import uuid
from pathlib import Path

import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from PIL import Image
from pydicom.data import get_testdata_file
from typer.testing import CliRunner

import arrayflow as af
from arrayflow.cli.commands import app
from arrayflow.stores import open_store
from tests.files import geotiff, ome_zarr
from tests.support import assert_same, noise

GREY = {"photometric": "minisblack"}


@pytest.mark.parametrize("shapes", [[(2, 6, 7)] * 3, [(3, 4), (5, 12, 16)]])
def test_each_series_of_an_ome_tiff(shapes):
    images = [noise(shape, seed=n) for n, shape in enumerate(shapes)]
    with tifffile.TiffWriter("a.ome.tif") as file:
        for n, image in enumerate(images):
            file.write(image, metadata={"PhysicalSizeX": n + 1.0}, **GREY)
    with pytest.warns(UserWarning, match=f"holds {len(shapes)} series.*series="):
        af.plan.copy("a.ome.tif", "first.zarr").run()
    assert af.plan.copy("a.ome.tif", "first.zarr", series=0).run().tasks_run == 0
    for n, image in enumerate(images):
        assert_same((array := af.open("a.ome.tif", series=n)).read(), image)
        assert array.voxel_size[-1] == n + 1
    Path("job.yaml").write_text("steps:\n  a: {op: copy, source: a.ome.tif, target: job.zarr, series: 1}")
    for command in (["run", "job.yaml"], ["copy", "a.ome.tif", "cli.zarr", "--series", "1"]):
        assert CliRunner().invoke(app, command).exit_code == 0
    for found in (
        af.open("job.zarr"),
        af.open("cli.zarr"),
        xr.open_dataset("a.ome.tif", engine="arrayflow", series=1).data,
    ):
        assert_same(np.asarray(found), images[1])
    with pytest.raises(af.NotFoundError, match=f"no series 7; choose from 0 to {len(shapes) - 1}"):
        af.open("a.ome.tif", series=7)


def test_the_reduced_levels_of_a_tiff():
    values = noise((2, 64, 96))
    with tifffile.TiffWriter("a.ome.tif") as file:
        file.write(
            values, subifds=1, tile=(16, 16), metadata={"axes": "CYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
        )
        file.write(values[:, ::4, ::4], subfiletype=1, tile=(16, 16))
    small = af.open("a.ome.tif", level=1)
    assert_same(small.read(), values[:, ::4, ::4])
    assert (small.voxel_size, small.translation) == ((1, 2, 2), (0, 0.75, 0.75))
    with pytest.raises(af.NotFoundError, match="no level 2; choose from 0 to 1"):
        af.open("a.ome.tif", level=2)


@pytest.mark.parametrize("batches", [(5, 5, 2), (5, 1), (1, 2, 6)])
@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"metadata": None}])
def test_a_tiff_that_was_appended_in_batches(batches, options):
    values = noise((sum(batches), 6, 7))
    for batch in np.split(values, np.cumsum(batches)[:-1]):
        tifffile.imwrite("a.tif", batch.squeeze(), append=True, **GREY, **options)
    assert_same(af.open("a.tif").read(), values)
    assert af.open("a.tif").dims == tuple("zyx")


def test_other_things_that_are_left_out_are_warned_of():
    for shape in ((6, 7), (5, 5)):
        tifffile.imwrite("mixed.tif", noise(shape), append=True)
    for shape in ((64, 64), (32, 32)):
        tifffile.imwrite("smaller.tif", noise(shape), append=True, metadata=None)
    geotiff("masked.tif", noise((6, 7)), edit=lambda file: file.write_mask(noise((6, 7), bool)))
    group = zarr.open_group(ome_zarr("two.zarr", noise((4, 4)), "yx"))
    group.create_array("other", data=noise((2, 2)))
    group.attrs["multiscales"] = [first := group.attrs["multiscales"][0], first | {"datasets": [{"path": "other"}]}]
    for url, keyword in (
        ("mixed.tif", "series"),
        ("smaller.tif", "level"),
        ("masked.tif", "series"),
        ("two.zarr", "series"),
    ):
        with pytest.warns(UserWarning, match=f"{keyword}="):
            af.open(url)
        assert af.open(url, **{keyword: 1}).ndim == 2


def linked(values, per_file, folder=".", companion=False, **options):
    """An image of (t, z, y, x) in files of `per_file` planes."""
    Path(folder).mkdir(exist_ok=True)
    planes = values.reshape(-1, per_file, *values.shape[2:])
    files = {f"p{n}.ome.tif": f"urn:uuid:{uuid.uuid4()}" for n in range(len(planes))}
    depth = values.shape[1]
    data = "".join(
        f'<TiffData FirstT="{n * per_file // depth}" FirstZ="{n * per_file % depth}" PlaneCount="{per_file}">'
        f'<UUID FileName="{name}">{own}</UUID></TiffData>'
        for n, (name, own) in enumerate(files.items())
    )
    sizes = " ".join(f'Size{axis}="{n}"' for axis, n in zip("TZYXC", (*values.shape, 1), strict=True))
    pixels = f'ID="Pixels:0" DimensionOrder="XYZCT" Type="uint8" {sizes} PhysicalSizeZ="3"'
    image = f'<Image ID="Image:0"><Pixels {pixels}>{data}</Pixels></Image>'
    xml = '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{}">{}</OME>'
    if companion:
        Path(folder, "all.companion.ome").write_text(xml.format("urn:uuid:0", image))
        image = '<BinaryOnly MetadataFile="all.companion.ome" UUID="urn:uuid:0"/>'
    for (name, own), part in zip(files.items(), planes, strict=True):
        tifffile.imwrite(Path(folder, name), part, description=xml.format(own, image), metadata=None, **GREY, **options)


@pytest.mark.parametrize(("shape", "per_file"), [((1, 3, 6, 7), 1), ((3, 2, 6, 7), 2)])
@pytest.mark.parametrize("companion", [False, True])
def test_an_ome_tiff_in_several_files_is_one_image(shape, per_file, companion):
    linked(values := noise(shape), per_file, "d", companion, compression="zlib")
    if not companion:
        assert_same(tifffile.imread("d/p1.ome.tif"), values.squeeze())
    for url in ("d/p0.ome.tif", "d/p2.ome.tif", "d", "d/*.tif", *["d/all.companion.ome"] * companion):
        array = pickle.loads(pickle.dumps(af.open(url)))
        assert_same(array[1:, ..., ::-2].read(), values.squeeze()[1:, ..., ::-2])
        assert (array.dims[-3:], array.voxel_size[-3]) == (tuple("zyx"), 3)
    plan = af.plan.copy("d/p0.ome.tif", "d/a.zarr", chunks={0: 1}, block={0: 1})
    assert plan.run().tasks_run == 3
    with tifffile.TiffFile("d/p1.ome.tif") as file:
        description = file.pages.first.description
    tifffile.imwrite("d/p1.ome.tif", np.ones((per_file, 6, 7), "u1"), description=description, metadata=None, **GREY)
    assert (plan.run().tasks_run, plan.output[1].read().all()) == (1, True)
    os.remove("d/p2.ome.tif")
    with pytest.raises(af.NotFoundError, match=r"p2\.ome\.tif, which is missing"):
        af.open("d/p0.ome.tif")


@pytest.mark.on("gcs")
def test_an_ome_tiff_in_several_objects(root):
    linked(values := noise((1, 3, 6, 7)), 1, "d")
    for path in Path("d").iterdir():
        open_store(root).put(path.name, path.read_bytes(), expect="")
    assert_same(af.open(f"{root}/p1.ome.tif").read(), values[0])


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True},
        {"imagej": True, "compression": "zlib"},
        {"ome": True},
        {"ome": True, "compression": "zlib"},
        {"tile": (16, 16)},
        {"metadata": None},
    ],
)
@pytest.mark.parametrize("share", [0.2, 0.5, 0.8, 0.97])
def test_a_tiff_that_is_cut_off_anywhere_is_an_error_or_has_all_its_values(options, share):
    tifffile.imwrite("a.tif", values := noise((6, 48, 48)), **options)
    os.truncate("a.tif", int(os.path.getsize("a.tif") * share))
    try:
        assert_same(af.open("a.tif").read(), values)
    except af.CorruptDataError as error:
        assert "a.tif" in str(error)  # noqa: PT017


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("ct.dcm", lambda: Path(get_testdata_file("CT_small.dcm", download=False)).read_bytes(), "DICOM"),
        ("IM0001", lambda: Path(get_testdata_file("MR_small.dcm", download=False)).read_bytes(), "DICOM"),
        ("modis.hdf", lambda: b"\x0e\x03\x13\x01" + bytes(600), "HDF4"),
        ("era5.nc", lambda: b"GRIB" + bytes(600), "GRIB"),
        ("era5.nc", lambda: b"PK\x03\x04" + bytes(600), "ZIP"),
        ("scan.czi", lambda: b"ZISRAWFILE" + bytes(600), "CZI"),
    ],
)
def test_a_format_that_we_do_not_read_is_named(name, content, format):
    Path(name).write_bytes(content())
    with pytest.raises(af.NotFoundError, match=f"{format}.* which arrayflow does not read; "):
        af.open(name)


def test_a_feature_that_we_do_not_read_is_not_called_damage():
    frames = [Image.fromarray(each) for each in noise((2, 4, 4))]
    frames[0].save("a.png", save_all=True, append_images=frames[1:])
    with pytest.raises(af.ConfigError, match="animation; save each frame"):
        af.open("a.png")


@pytest.mark.parametrize(
    ("names", "url"),
    [
        ("z_-20 z_-10 z_0 z_10", "."),
        ("z-20 z-10 z0 z10", "."),
        ("z-2 z-1 z0 z1", "z{z}.tif"),
        ("z_-30 z_-20 z_-10", "z_{z}.tif"),
        ("img-1 img-2 img-3", "."),
        ("img-1 img-2 img-3", "*{z}.tif"),
    ],
)
def test_slices_with_negative_numbers(names, url):
    for number, name in enumerate(names.split()):
        tifffile.imwrite(f"{name}.tif", np.full((2, 2), number))
    assert af.open(url)[:, 0, 0].read().tolist() == list(range(len(names.split())))


def test_slices_that_may_all_be_negative_are_warned_of():
    for number in (30, 20, 10):
        tifffile.imwrite(f"z_-{number}.tif", np.full((2, 2), -number))
    with pytest.warns(UserWarning, match=r"taken for a minus.*z_-\{z\}\.tif"):
        assert af.open(".")[:, 0, 0].read().tolist() == [-30, -20, -10]
    assert af.open("z_-{z}.tif")[:, 0, 0].read().tolist() == [-10, -20, -30]


@pytest.mark.parametrize("bigtiff", [False, True])
def test_an_ome_tiff_that_is_cut_off_in_its_xml_is_an_error(bigtiff):
    tifffile.imwrite("a.ome.tif", noise((2, 3, 8, 8)), metadata={"axes": "CZYX"}, bigtiff=bigtiff, **GREY)
    os.truncate("a.ome.tif", os.path.getsize("a.ome.tif") - 100)
    with pytest.raises(af.CorruptDataError, match="description is cut off"):
        af.open("a.ome.tif")


def test_an_imagej_file_with_fewer_images_than_it_lists():
    tifffile.imwrite("split.tif", noise((6, 7)), description="ImageJ=1.53t\nimages=9\nslices=9\n", metadata=None)
    with pytest.warns(UserWarning, match="1 of the 9 images"):
        assert_same(af.open("split.tif").read(), noise((6, 7)))
    tifffile.imwrite("large.tif", noise((9, 512, 1024)), imagej=True, truncate=True)
    os.truncate("large.tif", os.path.getsize("large.tif") // 2)
    with pytest.raises(af.CorruptDataError, match="cut off"):
        af.open("large.tif")
