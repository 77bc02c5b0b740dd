"""Other libraries place our outputs where they place the sources."""

import json
import warnings
from pathlib import Path

import nibabel
import numpy as np
import pytest
import rasterio
import rioxarray
import tifffile
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from ome_zarr_models import open_ome_zarr
from rasterio import Affine

import arrayflow as af
from arrayflow.formats.units import nanometers, spelled_out
from tests.files import UTM, geotiff, ome_labels, ome_zarr
from tests.support import fresh, noise, stored


def result(builder, source, **options):
    builder(source, target := fresh(), **options).run()
    return target


def by_rioxarray(url, **options):
    return xr.open_dataset(url, engine="arrayflow", **options)["data"]


def validated(url):
    return open_ome_zarr(zarr.open_group(url, mode="r"))


def ome(url):
    attributes = zarr.open_group(url, mode="r").attrs.asdict()
    return attributes.get("ome", attributes)


PLACES = {
    "UTM": {},
    "degrees": {"crs": "EPSG:4326", "transform": Affine(0.01, 0, -179.9, 0, -0.01, 60)},
    "points": {"edit": lambda file: file.update_tags(AREA_OR_POINT="Point")},
    "rotated": {"transform": UTM @ Affine.rotation(20)},
    "south up": {"transform": Affine(30, 0, 500_000, 0, 30, 4_100_000)},
    "no EPSG code": {"crs": "+proj=laea +lat_0=47 +lon_0=13 +datum=WGS84 +units=m"},
}


@pytest.mark.parametrize("options", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("format", ["zarr3", "zarr2"])
def test_rioxarray_places_and_masks_what_is_made_of_a_geotiff(options, format):
    values = noise((2, 8, 12), "f4")
    values[:, :2, :2] = values[0, 5, 5] = -9999
    with rioxarray.open_rasterio(
        geotiff("a.tif", values, nodata=-9999, interleave="band", **options), masked=True
    ) as source:
        source.load()
    image, transform = result(af.plan.pyramid, "a.tif", levels=2, format=format), source.rio.transform()
    validated(image)
    coarse = source.coarsen(y=2, x=2).mean()
    for url, change, expected in [
        (result(af.plan.copy, "a.tif", format=format), Affine.identity(), source),
        (result(af.plan.copy, af.open("a.tif")[1, 2:, 3::2]), Affine(2, 0, 2.5, 0, 1, 2), source[1, 2:, 3::2]),
        (result(af.plan.copy, af.open("a.tif")[[1], ::-1]), Affine(1, 0, 0, 0, -1, 8), source[[1], ::-1]),
        (result(af.plan.downsample, "a.tif", factors=2), Affine.scale(2), coarse),
        (result(af.plan.copy, af.open("a.tif").downsampled(2)), Affine.scale(2), coarse),
        (f"{image}/1", Affine.scale(2), coarse),
        (result(af.plan.reduce, "a.tif", dim="c"), Affine.identity(), source.mean("band")),
        (result(af.plan.gaussian, "a.tif", sigma=0), Affine.identity(), source),
        (result(af.plan.segment, af.open("a.tif")[0], threshold=1e9), Affine.identity(), np.zeros((8, 12))),
    ]:
        found = by_rioxarray(url)
        assert found.rio.crs == source.rio.crs
        assert_allclose(found.rio.transform(recalc=transform.is_rectilinear), transform @ change, atol=1e-6)
        assert_allclose(found, expected, rtol=1e-5)


def test_a_geotiffs_voxel_size_and_overviews():
    geotiff("a.tif", noise((64, 96)))
    with rasterio.open("a.tif", "r+") as file:
        file.build_overviews([2, 4])
    array = af.open("a.tif")
    assert (array.voxel_size, array.units, array.translation) == ((-30, 30), ("meter",) * 2, (4_099_985, 500_015))
    with rasterio.open("a.tif", overview_level=1) as file:
        assert_array_equal(af.open("a.tif", level=2).read(), file.read(1))
        assert by_rioxarray("a.tif", level=2).rio.transform() == file.transform


def test_a_transform_that_cannot_stay_true_is_dropped_with_a_warning():
    source = af.open(geotiff("a.tif", noise((4, 6))))
    for view, options in [(source[[0, 3, 1]], {}), (source, {"voxel_size": 2}), (af.concatenate([source, source]), {})]:
        with pytest.warns(UserWarning, match="leaves out .*spatial:transform"):
            assert "spatial:transform" not in af.open(result(af.plan.copy, view, **options)).attrs
    with pytest.warns(UserWarning, match="leaves out .*resolution"):
        assert dict(
            af.open(result(af.plan.downsample, stored(noise((4, 6)), attrs={"resolution": [4, 4], "a": 1}))).attrs
        ) == {"a": 1}
    Path("s").mkdir()
    for n in range(2):
        geotiff(f"s/{n}.tif", noise((4, 6)), UTM @ Affine.translation(6 * n, 0))
    with pytest.warns(UserWarning, match=r"1\.tif lies elsewhere"):
        assert "spatial:transform" not in af.open("s").attrs


def test_a_slice_that_lies_elsewhere_warns_when_read_if_there_are_too_many_to_compare_at_once(monkeypatch):
    monkeypatch.setattr("arrayflow.array.slices.MOST_CHECKED", 1)
    Path("s").mkdir()
    for n in range(3):
        geotiff(f"s/{n}.tif", noise((4, 6)), UTM @ Affine.translation(6 * (n == 2), 0))
    stack = af.open("s")
    with warnings.catch_warnings(action="error"):
        stack[:2].read()
    with pytest.warns(UserWarning, match=r"2\.tif lies elsewhere"):
        assert_array_equal(stack[2].read(), tifffile.imread("s/2.tif"))


FLIPPED = np.array([[-2, 0, 0, 90], [0, 2, 0, -126], [0, 0, 3, -72], [0, 0, 0, 1.0]])


@pytest.mark.parametrize(
    "affine",
    [FLIPPED, FLIPPED[[2, 0, 1, 3]], nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.3, 0.1)) @ FLIPPED],
)
def test_nibabel_places_what_is_made_of_a_nifti_image(affine):
    nibabel.save(nibabel.Nifti1Image(noise((6, 8, 10, 2), "f4"), affine), "a.nii")
    source, array = nibabel.load("a.nii"), af.open("a.nii")

    def affine_of(url):
        return np.array(af.open(url).attrs["affine"])

    assert_allclose(affine_of(result(af.plan.copy, "a.nii")), source.affine)
    assert_allclose(affine_of(result(af.plan.reduce, "a.nii", dim="t")), source.affine)
    assert_allclose(
        affine_of(result(af.plan.copy, array[1:, ::2, ::-1])), source.slicer[1:, ::2, ::-1].affine, atol=1e-5
    )
    halved = nibabel.affines.from_matvec(2 * np.eye(3), [0.5] * 3)
    assert_allclose(affine_of(result(af.plan.downsample, "a.nii", factors=2)), source.affine @ halved)
    image = result(af.plan.pyramid, "a.nii", levels=2, factors=2)
    assert (af.open(image).dims, validated(image) is not None) == (tuple("tzyx"), True)
    assert_allclose(affine_of(f"{image}/1"), (source.affine @ halved)[:, [2, 1, 0, 3]])
    if affine is FLIPPED:
        assert (array.voxel_size[:3], array.translation[:3]) == ((-2, 2, 3), (90, -126, -72))
        assert (af.open(image, level=1).voxel_size[1:], af.open(image, level=1).translation[1:]) == (
            (6, 4, -4),
            (-70.5, -125, 89),
        )


def resolution(source, **options):
    target = result(af.plan.copy, source, format="precomputed", **options)
    return json.loads(Path(target, "info").read_text())["scales"][0]["resolution"]


@pytest.mark.parametrize("unit", ["micron", "microns", "um", "\\u00B5m", "Micrometre"])
def test_imagej_leaves_out_a_spacing_of_one(unit):
    tifffile.imwrite(
        "a.tif", noise((3, 4, 5)), imagej=True, resolution=(4, 4), metadata={"axes": "ZYX", "unit": unit, "xorigin": 8}
    )
    assert resolution("a.tif") == [250, 250, 1000]
    assert af.open("a.tif").translation == (0, 0, -2)


def test_units_in_their_usual_spellings():
    for name, spellings in {
        "micrometer": ["µm", "μm", "Microns", " micrometres"],
        "angstrom": ["Å", "Angstroms"],
        "second": ["s", "secs", "Seconds"],
        "millisecond": ["ms"],
    }.items():
        assert set(map(spelled_out, spellings)) == {name}
    assert (nanometers("Mm"), nanometers("pixel"), spelled_out("furlong")) == (None, None, "furlong")


def test_units_that_differ_between_axes():
    source = stored(noise((8, 8, 8)), dims="zyx", voxel_size=(1, 250, 250), units=("microns", "nm", "nanometers"))
    image = result(af.plan.pyramid, source, levels=4)
    assert [af.open(image, level=n).shape for n in range(4)] == [(8, 8, 8), (8, 4, 4), (8, 2, 2), (4, 1, 1)]
    assert [axis["unit"] for axis in ome(image)["multiscales"][0]["axes"]] == ["micrometer", "nanometer", "nanometer"]
    assert resolution(source) == [250, 250, 1000]
    (plan := af.plan.measure(stored(np.ones((1, 1, 1), "u1"), like=source), "t.parquet")).run()
    assert plan.output["physical_size"].to_pylist() == [250 * 250 * 1000]


def channel(label, colour):
    return {"label": label, "color": colour, "window": {"min": 0, "max": 255, "start": 3, "end": 200}}


@pytest.mark.parametrize(("version", "format"), [("0.4", "zarr2"), ("0.4", "zarr3"), ("0.5", "zarr2")])
def test_a_pyramid_carries_channels_and_labels(version, format):
    channels, cells = (
        [channel("DAPI", "0000FF"), channel("GFP", "00FF00")],
        np.kron(noise((1, 4, 4)), np.ones((2, 2), "u1")),
    )
    colours = [{"label-value": 1, "rgba": [255, 0, 0, 255]}]
    ome_zarr("a.zarr", noise((2, 8, 8)), "cyx", version, scale=[1, 0.5, 0.5], omero={"channels": channels})
    ome_labels("a.zarr", "cells", cells, "cyx", version, scale=[1, 0.5, 0.5], image_label={"colors": colours})
    plan = af.plan.pyramid("a.zarr", "b.ome.zarr", levels=2, format=format)
    plan.run()
    assert (plan.output.shape, plan.run().tasks_run, ome("b.ome.zarr")["omero"]["channels"]) == ((2, 8, 8), 0, channels)
    assert (ome("b.ome.zarr/labels")["labels"], ome("b.ome.zarr/labels/cells")["image-label"]["colors"]) == (
        ["cells"],
        colours,
    )
    assert validated("b.ome.zarr").labels is not None
    assert_array_equal(af.open("b.ome.zarr/labels/cells", level=1).read(), cells[:, ::2, ::2])

    for key, labels in [(np.s_[1:, 2:, ::-1], ["GFP"]), (np.s_[1, 2:, ::-1], ["GFP"])]:
        part = result(af.plan.pyramid, af.open("a.zarr")[key], levels=2)
        assert [each["label"] for each in ome(part)["omero"]["channels"]] == labels
        assert_array_equal(af.open(f"{part}/labels/cells").read().squeeze(), cells[0, 2:, ::-1])
        assert af.open(f"{part}/labels/cells").translation == af.open(part).translation
    with pytest.warns(UserWarning, match="labels 'cells' .* are left out"):
        swapped = result(af.plan.pyramid, af.open("a.zarr").isel(c=[1, 0]), levels=2)
    assert ome(swapped)["omero"]["channels"] == channels[::-1]


def test_carried_labels_give_way_to_those_of_another_step():
    ome_labels(ome_zarr("a.zarr", noise((8, 8)), "yx"), "cells", noise((8, 8), seed=1), "yx")
    for _ in range(2):
        image = af.plan.pyramid("a.zarr", "b.zarr", levels=2)
        af.plan.overlay(np.ones((8, 8), "u1"), image, name="cells").run()
        af.plan.pyramid("a.zarr", "b.zarr", levels=2).run()
        assert af.open("b.zarr/labels/cells").read().all()
    af.plan.pyramid("a.zarr", "b.zarr", levels=2, chunks=4, overwrite=True).run()
    assert_array_equal(af.open("b.zarr/labels/cells").read(), noise((8, 8), seed=1))


def test_channels_and_the_stage_position_of_an_ome_tiff():
    metadata = {
        "axes": "CYX",
        "PhysicalSizeX": 0.5,
        "PhysicalSizeY": 0.5,
        "Channel": {"Name": ["DAPI", "mCherry"], "Color": [0xFFFF, -16776961]},
        "Plane": {"PositionX": [1.5, 1.5], "PositionXUnit": ["mm", "mm"], "PositionY": [-20, -20]},
    }
    tifffile.imwrite("a.ome.tif", noise((2, 8, 8), "uint16"), metadata=metadata)
    for source in ("a.ome.tif", af.plan.copy("a.ome.tif", "plain.zarr")):
        validated(url := result(af.plan.pyramid, source, levels=2))
        assert [(each.label, each.color) for each in validated_channels(url)] == [
            ("DAPI", "0000FF"),
            ("mCherry", "FF0000"),
        ]
        assert af.open(url).translation == (0, -20, 1500)


def validated_channels(url):
    from ome_zarr_models.common.omero import Omero

    return Omero.model_validate(ome(url)["omero"]).channels


@pytest.mark.parametrize(("letter", "name"), [("E", "wavelength"), ("H", "lifetime"), ("A", "angle"), ("R", "tile")])
def test_other_axes_keep_their_names_and_are_no_space(letter, name):
    tifffile.imwrite("a.ome.tif", noise((4, 8, 8)), photometric="minisblack", metadata={"axes": f"{letter}YX"})
    assert af.open("a.ome.tif").dims == (name, "y", "x")
    validated(image := result(af.plan.pyramid, "a.ome.tif", levels=2))
    assert ome(image)["multiscales"][0]["axes"][0]["type"] != "space"
    for source in (
        "a.ome.tif",
        image,
        result(af.plan.copy, "a.ome.tif"),
        result(af.plan.copy, "a.ome.tif", format="n5"),
    ):
        assert af.open(source).downsampled(2).shape == (4, 4, 4)


def test_ome_zarr_says_what_an_axis_is_by_its_type():
    source = ome_zarr("a.zarr", noise((2, 2, 4, 4)), [("frame", "time"), ("stain", "channel"), "y", "x"])
    assert af.open(result(af.plan.pyramid, source, levels=2), level=1).shape == (2, 2, 2, 2)


@pytest.mark.parametrize("dims", ["zyx", "tczyx"])
def test_ome_zarr_0_6(dims):
    sizes, shifts = [1, 1, 2, 0.5, 0.5][-len(dims) :], [0, 0, 10, 20, 30][-len(dims) :]
    group = zarr.open_group(ome_zarr("a.zarr", noise((2,) * len(dims)), dims, "0.6"))
    attributes = group.attrs["ome"]
    image = attributes["multiscales"][0]
    image["coordinateSystems"] = [{"name": "physical", "axes": image.pop("axes")}]
    steps = [{"type": "scale", "scale": sizes}, {"type": "translation", "translation": shifts}]
    ends = {"input": {"path": "0"}, "output": {"name": "physical"}}
    image["datasets"][0]["coordinateTransformations"] = [{"type": "sequence", "transformations": steps, **ends}]
    group.attrs["ome"] = attributes
    array = af.open("a.zarr")
    assert (array.dims, list(array.voxel_size), list(array.translation)) == (tuple(dims), sizes, shifts)
    with pytest.raises(af.PlanError, match=r"0\.6"):
        af.plan.pyramid("a.zarr", levels=2)
    steps.append({"type": "affine"})
    for version, message in (("0.6", r"0\.6, with a transformation of the type 'affine'"), ("0.7", r"OME-Zarr 0\.7")):
        group.attrs["ome"] = attributes | {"version": version}
        with pytest.raises(af.ConfigError, match=message):
            af.open("a.zarr")


def test_a_target_in_ome_zarr_that_will_be_none_is_warned_of():
    source = stored(noise((4, 4)), dims="yx")
    tifffile.imwrite("flim.ome.tif", noise((2, 5, 4, 4)), metadata={"axes": "CHYX"}, photometric="minisblack")
    for build in (
        lambda: af.plan.copy(source, "a.ome.zarr"),
        lambda: af.plan.segment(source, "a.ome.zarr/"),
        lambda: af.plan.pyramid(source, "a.ome.zarr", format="n5"),
        lambda: af.plan.pyramid(source.to_xarray(), "a.ome.zarr"),
        lambda: af.plan.pyramid("flim.ome.tif", "a.ome.zarr"),
    ):
        with pytest.warns(UserWarning, match="will be no (valid )?OME-Zarr image"):
            build()


def test_a_stack_of_scenes_shrinks_only_as_a_map():
    Path("s").mkdir()
    for n in range(4):
        geotiff(f"s/{n}.tif", noise((8, 8)))
    validated(image := result(af.plan.pyramid, "s", levels=3))
    assert af.open(image, level=2).shape == (4, 2, 2)
    assert af.open(result(af.plan.copy, "s")).downsampled().shape == (4, 4, 4)


def test_a_geotiff_whose_metadata_is_corrected_is_followed():
    values = np.array([[100, 100], [100, -9999]], "i2")
    geotiff("a.tif", values)
    af.plan.pyramid("a.tif", "a.zarr", levels=2).run()
    geotiff("a.tif", values, UTM @ Affine.translation(1, 0))
    af.plan.pyramid("a.tif", "a.zarr", levels=2).run()
    assert by_rioxarray("a.zarr").rio.transform() == UTM @ Affine.translation(1, 0)
    geotiff("a.tif", values, nodata=-9999)
    with pytest.warns(UserWarning, match="another fill_value"):
        af.plan.pyramid("a.tif", "a.zarr", levels=2).run()
    assert af.open("a.zarr", level=1).read().item() == 100
    af.plan.downsample("a.tif", "b.zarr", factors=2).run()
    with pytest.raises(af.PlanError, match="overwrite=True"):
        af.plan.downsample("a.tif", "b.zarr", factors=(1, 2))


def test_a_place_that_is_not_read_is_warned_of():
    tifffile.imwrite("a.tif", noise((4, 4)))
    Path("a.tif.aux.xml").write_text("<PAMDataset><Metadata/></PAMDataset>")
    af.open("a.tif")
    for name, text in (("a.tfw", "30 0 0 -30 0 0"), ("a.tif.aux.xml", "<PAMDataset><GeoTransform/></PAMDataset>")):
        Path(name).write_text(text)
        with pytest.warns(UserWarning, match=f"is read without {name}"):
            af.open("a.tif")
    xr.Dataset({"v": (("y", "x"), noise((4, 4)))}).rio.write_crs(32633).to_netcdf("a.nc")
    with pytest.warns(UserWarning, match="CRS .* spatial_ref.*variables="):
        af.plan.copy("a.nc/v", "a.zarr")


def test_the_channels_of_an_imagej_stack():
    ramp = np.arange(256, dtype="u1")
    tables = [np.stack([ramp * 0, ramp * 0, ramp]), np.stack([ramp, ramp, ramp * 0])]
    metadata = {"axes": "ZCYX", "LUTs": tables, "Labels": ["DAPI", "YFP"] * 3}
    tifffile.imwrite("a.tif", noise((3, 2, 4, 4)), imagej=True, metadata=metadata)
    channels = validated_channels(result(af.plan.pyramid, "a.tif", levels=2))
    assert [(each.label, each.color) for each in channels] == [("DAPI", "0000FF"), ("YFP", "FFFF00")]
