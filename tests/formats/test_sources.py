import os
import pickle
from pathlib import Path

import h5py
import imagecodecs
import netCDF4
import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

import arrayflow as af
from arrayflow.stores import open_store
from tests.support import assert_same, counting, noise


def check(url, values, **options):
    array = pickle.loads(pickle.dumps(af.open(url, **options)))
    assert_same(array.read(), values)
    assert_same(array[1::2, ..., :0:-3].read(), values[1::2, ..., :0:-3])
    return array


def slices(values, name="s/img{}.png", first=0):
    for number, plane in enumerate(values, first):
        path = Path(name.format(number))
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, plane) if path.suffix.lower() == ".tif" else Image.fromarray(plane).save(path)


@pytest.mark.parametrize(
    ("options", "sizes", "unit"),
    [
        (
            {"ome": True, "metadata": {"axes": "ZYX", "PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2}},
            (2, 0.5, 0.25),
            "micrometer",
        ),
        (
            {"imagej": True, "resolution": (4, 2), "metadata": {"axes": "ZYX", "spacing": 2, "unit": "um"}},
            (2, 0.5, 0.25),
            "micrometer",
        ),
        ({"resolution": (4, 2), "resolutionunit": "centimeter"}, (1, 0.5, 0.25), "centimeter"),
        ({"resolution": (72, 72)}, (1, 1, 1), None),
    ],
)
def test_the_voxel_size_of_a_tiff(options, sizes, unit):
    tifffile.imwrite("a.tif", noise((5, 6, 7)), **options)
    assert (af.open("a.tif").voxel_size, af.open("a.tif").units[2]) == (sizes, unit)


@pytest.mark.parametrize("options", [{}, {"chunks": (2, 3, 4), "compression": "gzip"}, {"dtype": ">i4"}])
def test_hdf5(options):
    values = counting(5, 6, 7)
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("in/here", data=values, **options).attrs["element_size_um"] = [2, 0.5, 0.25]
    assert (check("a.h5", values).voxel_size, af.open("a.h5").dims) == ((2, 0.5, 0.25), tuple("zyx"))
    with h5py.File("a.h5", "a") as file:
        file["other"] = -values
        file["other"].dims[0].label = "time"
    os.link("a.h5", "unnamed")
    check("a.h5/in/here", values)
    assert check("unnamed/other", -values).dims == ("time", None, None)
    for path in ("a.h5", "a.h5/in", "a.h5/absent"):
        with pytest.raises(af.NotFoundError, match="in/here"):
            af.open(path)


def test_hdf5_in_other_files_is_refused():
    layout = h5py.VirtualLayout((4,), "i4")
    layout[:] = h5py.VirtualSource("gone.h5", "x", (4,))
    with h5py.File("a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with pytest.raises(af.ConfigError, match="other files"):
        af.open("a.h5/x")


@pytest.mark.parametrize("name", ["a.nii", "a.NII.gz"])
@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize(("shape", "scaled"), [((5, 6, 7), False), ((5, 6, 7, 3), True), ((5, 6), False)])
def test_nifti(name, kind, shape, scaled):
    affine = np.array([[0.5, 0, 0, 10], [0, 0.25, 0, -3], [0, 0, 2, 0], [0, 0, 0, 1]])
    image = kind(noise(shape, "float64" if scaled else "int16"), affine, dtype="int16")
    image.header.set_xyzt_units("mm")
    nibabel.save(image, name.lower())
    values = np.asarray(nibabel.load(name.lower(), mmap=False).dataobj)
    os.rename(name.lower(), name)
    array = check(name, values)
    assert (array.dims[:2], array.voxel_size[:2], array.translation[:2]) == (("x", "y"), (0.5, 0.25), (10, -3))
    assert array.units[0] == "millimeter"


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((9, 8), "uint8"), ((9, 8), "uint16"), ((9, 8, 3), "uint8"), ((9, 8, 3), "uint16"), ((9, 8, 2), "uint16")],
)
def test_png(shape, dtype):
    Path("a.png").write_bytes(imagecodecs.png_encode(noise(shape, dtype)))
    check("a.png", noise(shape, dtype))


def test_jpeg_and_one_bit_images():
    Image.fromarray(noise((9, 8, 3))).save("a.jpg")
    Image.fromarray(noise((9, 8), bool)).save("a.png")
    with Image.open("a.jpg") as image:
        check("a.jpg", np.asarray(image))
    assert check("a.png", noise((9, 8), bool)).read().view("uint8").max() == 1


@pytest.mark.parametrize("name", ["a.h5", "a.nii", "a.nii.gz", "a.png", "a.jpg"])
def test_a_cut_off_file_is_an_error(name):
    values = noise((60, 50))
    if name == "a.h5":
        with h5py.File(name, "w") as file:
            file["x"] = values
    else:
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), name) if "nii" in name else Image.fromarray(values).save(
            name
        )
    os.truncate(name, os.path.getsize(name) * 2 // 3)
    with pytest.raises(af.CorruptDataError, match=name):
        af.open(name).read()


@pytest.mark.parametrize("url", ["s", "s/*", "s/img*.png", "s/img{z}.png", "s/*{z}.png", "?/img[0-9]*.PNG"])
def test_slices_sort_by_number_and_pass_over_stray_files(url):
    values = noise((12, 6, 7))
    slices(values, first=1)
    os.rename("s/img3.png", "s/img3.PNG")
    for stray in (".DS_Store", "._img1.png", "Thumbs.db", "notes.txt"):
        Path("s", stray).write_text("stray")
    assert check(url, values).dims == ("z", "y", "x")


def test_a_pattern_gives_axes():
    values = noise((3, 2, 5, 6, 7), "uint16")
    for t, stacks in enumerate(values):
        slices(stacks, f"run [1]/t{5 * t:03}/t{5 * t}_c{{}}.tif")
    assert check("run [1]/t{t}/t{t}_c{c}.tif", values).dims == tuple("tczyx")
    with pytest.raises(af.ConfigError, match="with a pattern"):
        af.open("run [1]/*/*.tif")
    os.remove("run [1]/t005/t5_c1.tif")
    with pytest.raises(af.NotFoundError, match=r"t5_c1\.tif is missing"):
        af.open("run [1]/t{t}/t{t}_c{c}.tif")


def test_bad_series_name_the_file():
    slices(noise((6, 4, 4)), "s/{:03}.png")
    for name, match in [("s/overview.png", r"overview\.png is not named like"), ("s/2.png", r"002\.png and 2\.png")]:
        os.link("s/000.png", name)
        with pytest.raises(af.ConfigError, match=match):
            af.open("s")
        os.remove(name)
    opened = af.open("s")
    Image.fromarray(noise((4, 5))).save("s/003.png")
    for attempt in (lambda: af.open("s"), opened.read):
        with pytest.raises(af.CorruptDataError, match=r"003\.png is uint8 of shape \(4, 5\)"):
            attempt()
    Path("s/003.png").write_bytes(b"\x89PNG")
    assert_same(af.open("s")[:3].read(), noise((6, 4, 4))[:3])
    with pytest.raises(af.CorruptDataError, match=r"003\.png"):
        af.open("s").read()
    os.remove("s/003.png")
    with pytest.raises(af.NotFoundError, match=r"003\.png is missing"):
        af.open("s")
    with pytest.raises(af.NotFoundError, match="no file matches"):
        af.open("s/*.tif")


def test_a_rerun_follows_the_slices():
    def run():
        report = af.plan.copy("s", "s/out.zarr", chunks=(2, 4, 4), block=(2, 4, 4)).run()
        assert_same(af.open("s/out.zarr").read(), af.open("s").read())
        return report.tasks_run

    values = noise((8, 4, 4))
    slices(values[:4], first=1)
    assert run() == 2
    slices(values[4:6], first=5)
    assert run() == 1
    slices(values[6:7], first=2)
    assert run() == 1
    slices(values[7:], first=0)
    assert run() == 4


@pytest.mark.on("gcs", "moto")
def test_sources_in_a_bucket(root):
    values = noise((3, 6, 7))
    slices(values)
    with h5py.File("a.h5", "w") as file:
        file["in/here"] = values
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), "a.nii.gz")
    for path in filter(Path.is_file, Path().rglob("*")):
        open_store(root).put(str(path), path.read_bytes(), expect="")
    for name in ("s", "s/*.png", "s/img{z}.png", "a.h5/in/here", "a.nii.gz"):
        check(f"{root}/{name}", values)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_tiff_that_was_written_a_page_at_a_time(compression):
    for plane in (values := noise((5, 20, 24))):
        tifffile.imwrite("a.tif", plane, append=True, compression=compression)
    assert check("a.tif", values).dims == tuple("zyx")


def test_slices_take_their_spacing_from_the_first():
    for n in range(2):
        tifffile.imwrite(f"{n}.tif", noise((4, 5)), imagej=True, metadata={"spacing": 3, "unit": "um"})
    assert (af.open("*.tif").voxel_size[0], af.open("*.tif").units[0]) == (3, "micrometer")


def test_colour_slices_become_ome_zarr():
    slices(values := noise((3, 6, 7, 3)))
    af.plan.pyramid("s", "a.ome.zarr", levels=2).run()
    assert_same(af.open("a.ome.zarr").read(), np.moveaxis(values, -1, 0))


def test_no_target_replaces_a_slice_or_is_named_like_a_file():
    slices(noise((2, 4, 4)), "p/t0/{}.tif")
    for source, target in [("p/t0", "p/t0/1.tif"), ("p/t{t}/{z}.tif", "p/t0")]:
        with pytest.raises(af.PlanError, match="overlaps"):
            af.plan.copy(source, target, format="zarr3", overwrite=True)
    with pytest.raises(af.PlanError, match="only reads"):
        af.plan.copy("p/t0", "out.h5")


@pytest.mark.parametrize("is_nested", [False, True])
def test_netcdf_metadata_and_values_are_what_netcdf4_reads(is_nested):
    with netCDF4.Dataset("a.nc", "w") as file:
        for dim, size in {"time": None, "x": 3, "bare": 2}.items():
            file.createDimension(dim, size)
        group = file.createGroup("in") if is_nested else file
        group.createVariable("time", "f8", "time")[:] = [1, 2]
        group.createVariable("long", "i2", ("time", "x"), fill_value=-1)[:] = counting(4, 3)
        group.createVariable("bare", "u1", "x")[:] = [7, 8, 9]
        group.createVariable("unwritten", "f4", ("x", "bare"))
        group.createVariable("scalar", "i4")[...] = 5
        group.createVariable("words", str, "x")[:] = np.array(["a", "bé", ""], object)
        group["long"].setncatts({"one": np.float32(1.5), "two": [1, 2], "text": "°C", "empty": "", "names": ["a", "b"]})
        group.set_auto_mask(False)
        expected = {name: (each.dimensions, each[...], vars(each)) for name, each in group.variables.items()}
    for name, (dims, values, attrs) in expected.items():
        array = af.open(f"a.nc/{'in/' * is_nested}{name}")
        assert (array.dims or (), array.read().tolist()) == (dims, np.asarray(values).tolist())
        np.testing.assert_equal(dict(array.attrs), attrs)
