import os
from pathlib import Path

import numpy as np
import ome_zarr_models.v04
import ome_zarr_models.v05
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import arrayflow as af
from arrayflow.formats.rawcodec import RawCodec
from tests.support import (
    METHODS,
    assert_same,
    boxes,
    counting,
    downsampled,
    files,
    fresh,
    noise,
    read_by_all,
    shapes,
    sizes,
    storage,
    stored,
)


def multiscale(url):
    """The image's metadata, once ome-zarr-models has accepted it."""
    group = zarr.open_group(url, mode="r")
    modern = group.metadata.zarr_format == 3
    (ome_zarr_models.v05 if modern else ome_zarr_models.v04).Image.from_zarr(group)
    image = (group.attrs["ome"] if modern else group.attrs)["multiscales"][0]
    assert sorted(name for name, _ in group.members()) == [level["path"] for level in image["datasets"]]
    return image


@given(st.data(), shapes(2, 5, 24), st.sampled_from(["uint8", "uint64"]), st.sampled_from(METHODS))
def test_each_level_is_tensorstores_downsample_of_the_last(data, shape, dtype, method):
    ndim, values = len(shape), noise(shape, dtype, few=method == "mode")
    origin = data.draw(st.just((0,) * ndim) | sizes(ndim, -9, 9))
    steps = data.draw(st.lists(st.just((2,) * ndim) | sizes(ndim, 1, 3), min_size=1, max_size=4))
    source, url = stored(values, origin=origin, **data.draw(storage(ndim))), fresh()
    options = {"block": data.draw(st.none() | sizes(ndim, 1, 30)), **data.draw(storage(ndim))}
    region = data.draw(st.just(...) | boxes(shape))
    plan = af.plan.pyramid(source, url, factors=steps, method=method, region=region, durable=False, **options)
    plan.run()
    assert len(multiscale(url)["datasets"]) == len(steps) + 1
    written = af.open(url)[region].box
    assert np.count_nonzero(read_by_all(f"{url}/0")) == np.count_nonzero(values[region])
    for level, factors in enumerate([(1,) * ndim, *steps]):
        values, origin = downsampled(values, factors, method, origin) if values.size else (values, None)
        array = af.open(url, level=level)
        if values.size:
            assert (array.origin, array.shape) == (origin, values.shape)
            written = written.coarsen(factors)
            part = written.intersect(array.box).within(array.box)
            assert_same(read_by_all(f"{url}/{level}")[part], values[part])
    assert plan.run().tasks_run == 0


@pytest.mark.parametrize("format", ["zarr2", "zarr3"])
def test_scales_and_translations(format):
    """Case 10, in OME-Zarr."""
    placed = {"dims": "tyx", "voxel_size": (60, 0.35, 0.35), "translation": (0, -20, 0), "units": ("s", "um", "um")}
    source = stored(counting(2, 8, 12), format=format, **placed)
    af.plan.pyramid(source[:, :, 4:], "p.zarr", levels=2).run()
    image = multiscale("p.zarr")
    assert [(axis["type"], axis["unit"]) for axis in image["axes"]] == [
        ("time", "second"),
        *[("space", "micrometer")] * 2,
    ]
    scale, shift = image["datasets"][1]["coordinateTransformations"]
    assert scale["scale"] == [60, 0.7, 0.7]
    assert shift["translation"] == pytest.approx([0, -19.825, 4.5 * 0.35])
    assert af.open("p.zarr", level=1).translation == pytest.approx((0, -19.825, 0.175))
    with pytest.raises(af.NotFoundError, match="0 to 1"):
        af.open("p.zarr", level=2)


def test_the_default_evens_out_voxels_and_stops_at_one_chunk():
    source = af.create("a.zarr", (2, 16, 64, 64), dtype="uint8", chunks=8, dims="czyx", voxel_size=(1, 16, 4, 4))
    af.plan.pyramid(source, "p.zarr").run()
    levels = [af.open("p.zarr", level=n).shape for n in range(len(multiscale("p.zarr")["datasets"]))]
    assert levels == [(2, 16, 64, 64), (2, 16, 32, 32), (2, 16, 16, 16), (2, 8, 8, 8)]


@pytest.mark.parametrize("crop", [np.s_[:, :], np.s_[4:, 8:-1], np.s_[1:, 4:], np.s_[::-1, :]])
def test_chunks_that_need_no_new_encoding_are_copied_as_they_are(crop, monkeypatch):
    values = noise((16, 20))
    values[4:8, 8:12] = 0
    source = stored(values, 4, fill_value=1)
    encodings, encode = [], RawCodec.encode
    monkeypatch.setattr(RawCodec, "encode", lambda *args: (encodings.append(1), encode(*args))[1])
    af.plan.pyramid(source[crop], "p.zarr", levels=1, fill_value=0).run()
    assert_same(read_by_all("p.zarr/0"), values[crop])
    if crop == np.s_[:, :]:
        assert not encodings
        assert not Path("p.zarr/0/c/1/2").exists()


def test_labels_get_the_mode():
    af.plan.pyramid(stored(np.array([[1, 9], [9, 9]], "uint8"), kind="labels"), "p.zarr", levels=2).run()
    assert read_by_all("p.zarr/1").tolist() == [[9]]


@pytest.mark.parametrize("levels", [1, 3, 5])
def test_the_source_is_read_once_and_an_edit_redoes_little(levels):
    source = stored(noise((128, 256)), 4, compression=None)
    plan = af.plan.pyramid(source, "p.zarr", levels=levels, durable=False)
    first = plan.run()
    assert source.nbytes <= first.bytes_read <= 1.1 * source.nbytes
    source[5, 5] = 255 - source[5, 5].read()
    assert plan.run().bytes_read < first.bytes_read / 10


def test_levels_are_added_to_the_sources_own_image():
    values = noise((20, 24))
    af.plan.pyramid(stored(values, 4, voxel_size=3), "p.zarr", levels=2).run()
    zarr.open_group("p.zarr").attrs["lab"] = "ours"
    before = files("p.zarr/0")
    plan = af.plan.pyramid("p.zarr", levels=4)
    plan.run()
    assert files("p.zarr/0") == before
    assert zarr.open_group("p.zarr").attrs["lab"] == "ours"
    assert multiscale("p.zarr")["datasets"][3]["coordinateTransformations"][0]["scale"] == [24, 24]
    assert_same(plan.output.read(), values)
    for _ in range(3):
        values = downsampled(values, (2, 2), "mean")[0]
    assert_same(read_by_all("p.zarr/3"), values)
    assert plan.run().tasks_run == 0


def test_a_plan_that_writes_level_0_can_have_levels_added():
    with pytest.raises(af.PlanError, match="create it with dims="):
        af.plan.pyramid(af.plan.copy(counting(8, 8), "p.zarr/0"))
    base = af.plan.copy(counting(8, 8), "p.zarr/0", chunks=2, dims="yx")
    af.plan.copy(af.plan.pyramid(base, levels=3), "again.zarr").run()
    assert len(multiscale("p.zarr")["datasets"]) == 3
    assert_same(read_by_all("again.zarr"), counting(8, 8))


def test_a_group_of_other_data_is_replaced_only_on_request():
    source = stored(counting(8, 8), 2)
    stored(counting(3), url="p.zarr/theirs")
    with pytest.raises(af.ExistsError, match="overwrite=True"):
        af.plan.pyramid(source, "p.zarr", levels=2)
    af.plan.pyramid(source, "p.zarr", levels=2, overwrite=True).run()
    assert sorted(os.listdir("p.zarr")) == ["0", "1", "zarr.json"]
    assert af.plan.pyramid(source, "p.zarr", levels=2, overwrite=True).run().tasks_run == 0
    with pytest.raises(af.ExistsError, match="earlier output"):
        af.plan.pyramid(source, "p.zarr", levels=2, factors=4)
    with pytest.raises(af.PlanError, match="holds the source"):
        af.plan.pyramid("p.zarr/1", "p.zarr", overwrite=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levels": 0}, "at least 1"),
        ({"levels": 1000}, "limit"),
        ({"levels": 1, "factors": 0}, "at least 1"),
        ({"levels": 4, "factors": [(2, 2, 2)]}, "levels=2"),
        ({"dims": "yxc"}, "transpose"),
        ({"target": None}, "give pyramid a target"),
        ({"source": np.zeros(5)}, "2 to 5 axes"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(af.PlanError, match=message):
        af.plan.pyramid(**{"source": stored(counting(4, 6, 3)), "target": "p.zarr", **options})
    assert not Path("p.zarr").exists()
