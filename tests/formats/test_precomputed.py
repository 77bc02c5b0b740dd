import gzip
import json
import os
from pathlib import Path

import compresso
import numpy as np
import pytest
import scipy.ndimage as ndi
import tensorstore as ts
from hypothesis import given, settings
from hypothesis import strategies as st

import arrayflow as af
from arrayflow.formats.precomputed.morton import Morton
from arrayflow.formats.spec import PRECOMPUTED_DTYPES
from arrayflow.kernels.compresso import decode
from tests.servers import Server, Web
from tests.support import (
    assert_same,
    boxes,
    by_tensorstore,
    counting,
    downsampled,
    files,
    fresh,
    noise,
    repairs,
    sizes,
    stored,
    tensorstore_open,
)

MURMUR = {"hash": "murmurhash3_x86_128", "preshift_bits": 1, "minishard_bits": 1, "shard_bits": 2}
KINDS = {
    "raw": (PRECOMPUTED_DTYPES, (1, 2)),
    "jpeg": (["uint8"], (1, 3)),
    "png": (["uint8", "uint16"], (1, 2, 3, 4)),
    "compressed_segmentation": (["uint32", "uint64"], (1, 2)),
}
HASHINGS = st.none() | st.fixed_dictionaries(
    {"hash": st.sampled_from(["identity", "murmurhash3_x86_128"])}
    | dict.fromkeys(["preshift_bits", "minishard_bits", "shard_bits"], st.integers(0, 5))
)


def volume(values, chunks=4, url=None, **options):
    return stored(values, chunks, url or fresh(""), format="precomputed", **options)


def cloud_volume(path, **options):
    from cloudvolume import CloudVolume

    return CloudVolume(f"file://{os.path.abspath(path)}", progress=False, fill_missing=True, **options)


def on_disk(path):
    return json.loads(Path(path, "info").read_text())


@pytest.mark.long
@pytest.mark.parametrize("encoding", KINDS)
@given(sizes(3, 1, 14), sizes(3, 3, 9), sizes(3, -20, 20), HASHINGS, st.data())
def test_we_and_tensorstore_read_and_edit_each_others(encoding, size, chunks, offset, hashing, data):
    dtype, channels = (data.draw(st.sampled_from(choices)) for choices in KINDS[encoding])
    values = noise((*size, channels), dtype, few=data.draw(st.booleans()))
    ours, theirs = fresh(""), fresh("")
    volume(values, chunks, ours, origin=offset, compression=encoding, sharding=hashing)
    scale = {"size": size, "voxel_offset": offset, "chunk_size": chunks, "encoding": encoding, "resolution": [4, 4, 40]}
    if encoding == "compressed_segmentation":
        scale["compressed_segmentation_block_size"] = data.draw(sizes(3, 1, 9))
    if hashing:
        packed = {name: data.draw(st.sampled_from(["raw", "gzip"])) for name in ("data", "minishard_index")}
        scale["sharding"] = {"@type": "neuroglancer_uint64_sharded_v1", **hashing}
        scale["sharding"] |= {f"{name}_encoding": value for name, value in packed.items()}
    spec = {
        "driver": "neuroglancer_precomputed",
        "kvstore": {"driver": "file", "path": theirs},
        "scale_metadata": scale,
    }
    spec["multiscale_metadata"] = {"type": "image", "data_type": dtype, "num_channels": channels}
    ts.open(spec, create=True, context=ts.Context({"file_io_sync": False})).result()[...] = values

    box, edited = data.draw(boxes(values.shape)), af.open(theirs, "r+", durable=False)
    assert (edited.origin, edited.voxel_size, edited.dims[3]) == ((*offset, 0), (4, 4, 40, 1), "channel")
    assert tensorstore_open(ours).origin == (*offset, 0)
    for path in (ours, theirs):
        assert_same(af.open(path).read(), by_tensorstore(path))
        assert_same(af.open(path)[box].read(order="F"), by_tensorstore(path)[box])
    if encoding != "jpeg":
        assert_same(by_tensorstore(ours), values)
        edited[box] = values[box] = 7
        assert_same(by_tensorstore(theirs), values)


def test_jpeg_is_near_and_follows_its_quality():
    values = ndi.gaussian_filter(noise((32, 32, 8, 1)), 1)
    errors = [np.abs(volume(values, 16, compression=f"jpeg:{q}").read() - values.astype(int)).mean() for q in (30, 95)]
    assert 0 < errors[1] < errors[0] < 8


@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
@pytest.mark.parametrize("labels", [1, 2, 3, 5, 17, 300, 2**31])
def test_palettes_of_every_width(dtype, labels):
    values = (noise((20, 17, 9, 1), dtype) % labels + np.iinfo(dtype).max // 3).astype(dtype)
    assert volume(values, 16, "a", kind="labels").compression == "compressed_segmentation"
    assert_same(by_tensorstore("a"), values)
    assert_same(af.open("a").read(), values)


def test_chunk_names_and_windows_follow_the_voxel_offset():
    volume(np.ones((1, 1, 219, 1), "uint8"), 64, "a", origin=(0, 0, 1))
    assert max(os.listdir("a/1_1_1"), key=lambda name: int(name.split("-")[-1])) == "0-1_0-1_193-220"
    source = volume(np.array([10, 20, 30, 40], "uint8").reshape(4, 1, 1, 1), origin=(1, 0, 0))
    af.plan.downsample(source, "b", factors={"x": 2}).run()
    assert (by_tensorstore("b").ravel().tolist(), tensorstore_open("b").origin[0]) == ([10, 25, 40], 0)


def test_morton_codes_leave_out_the_bits_that_a_power_of_two_lacks():
    assert [Morton((4, 4, 1)).id(*cell) for cell in [(2, 0, 0), (3, 3, 0)]] == [4, 15]


def test_shards_are_boxes():
    values = noise((40, 20, 9, 1))
    assert volume(values, 4, "a", shards=(16, 8, 8), compression="gzip").shards == (16, 8, 8, 1)
    assert tensorstore_open("a").chunk_layout.write_chunk.shape == (16, 8, 8, 1)
    assert_same(by_tensorstore("a"), values)
    with pytest.raises(af.ConfigError, match=r"pass shards=\{'x': 8, 'y': 8, 'z': 4\}"):
        volume(values, 4, shards=(4, 16, 4))


def test_what_precomputed_cannot_hold():
    for options, match in [
        ({"dtype": "float64"}, "cannot store float64"),
        ({"compression": "jpeg", "kind": "labels"}, "lossy"),
        ({"compression": "gzip"}, "only inside shards"),
        ({"compression": "compressed_segmentation"}, "uint32 or uint64"),
        ({"dims": "tyx"}, "rename them"),
        ({"units": "second"}, "lengths"),
        ({"sharding": {"hash": "md5"}}, "md5"),
        ({"sharding": {"shardbits": 2}}, "shard_bits"),
    ]:
        with pytest.raises(af.ConfigError, match=match):
            af.create("a", (8, 8, 8), format="precomputed", **{"dtype": "uint8", **options})
    assert not os.path.exists("a")
    with pytest.raises(af.ConfigError, match="depend on its size"):
        volume(counting(4, 4, 4, 1)).resize((8, 4, 4, 1))


def test_axes_are_placed_by_name():
    values = counting(5, 6, 7)
    source = stored(values, (2, 3, 4), dims="zyx", voxel_size=(0.04, 0.004, 0.004), units="um", translation=(0.4, 0, 0))
    plan = af.plan.copy(source, "a", format="precomputed", region={"z": (1, 4)})
    plan.run()
    values[[0, 4]] = 0
    assert_same(by_tensorstore("a"), values.T[..., None])
    assert_same(plan.output.read(), values.T[..., None])
    scale = on_disk("a")["scales"][0]
    assert (scale["resolution"], scale["voxel_offset"], scale["chunk_sizes"]) == ([4, 4, 40], [0, 0, 10], [[4, 3, 2]])
    assert af.open(plan.output.url).shape == af.open(f"precomputed://{os.path.abspath('a')}").shape == (7, 6, 5, 1)


@pytest.mark.parametrize("format", ["precomputed", "n5"])
@pytest.mark.parametrize("version", ["zarr2", "zarr3"])
def test_coordinates_survive_a_trip_through_ome_zarr(format, version):
    def places(array):
        return {
            dim: (array.voxel_size[n], array.translation[n] + array.origin[n] * array.voxel_size[n])
            for n, dim in enumerate(array.dims)
            if dim in "xyz"
        }

    values = noise((9, 8, 7))
    stored(values, 4, "a", format=format, origin=(-7, 13, 1), voxel_size=(4, 5, 40), units="nm")
    af.plan.pyramid("a", "b.ome.zarr", levels=2, factors=2, format=version).run()
    image, expected = af.open("b.ome.zarr"), {"x": (4, -28), "y": (5, 65), "z": (40, 40)}
    assert (image.dims[-3:], places(image)) == (tuple("xyz" if format == "n5" else "zyx"), expected)
    for level in (0, 1):
        af.plan.copy(af.open("b.ome.zarr", level=level), f"c{level}", format=format).run()
        assert places(af.open(f"c{level}")) == places(af.open("b.ome.zarr", level=level))
    back = af.open("c0")
    assert_same((back[..., 0] if format == "precomputed" else back).transpose("x", "y", "z").read(), values)


@pytest.mark.parametrize("layout", [{}, {"shards": 8}, {"sharding": MURMUR}])
@pytest.mark.parametrize("added", [False, True])
def test_a_pyramid_adds_scales(layout, added):
    values, origin = noise((21, 18, 9, 1), "uint32", few=True), (-7, 13, 1, 0)
    volume(values, 4, "a", origin=origin, voxel_size=(4, 4, 8), kind="labels", attrs={"mesh": "m"}, **layout)
    path, arguments = "a" if added else "b", ("a",) if added else ("a", "b")
    af.plan.pyramid(*arguments, levels=3).run()
    assert [scale["key"] for scale in on_disk(path)["scales"]] == ["4_4_8", "8_8_8", "16_16_16"]
    assert ("mesh" in on_disk(path)) == added
    for level, factors in enumerate([(1, 1, 1, 1), (2, 2, 1, 1), (2, 2, 2, 1)]):
        values, origin = downsampled(values, factors, "mode", origin)
        assert_same(by_tensorstore(path, scale_index=level), values)
        assert af.open(path, level=level).origin == origin
    assert af.open(path, level=2).translation == (6, 6, 4, 0)
    again = af.plan.pyramid(*arguments, levels=3)
    assert (again.run().tasks_run, again.verify().ok, af.clean(path).temporary) == (0, True, 0)


def test_a_plan_keeps_off_other_volumes():
    source = volume(counting(4, 4, 4, 1))
    volume(counting(4, 4, 4, 1), url="full")
    af.create("empty", (4, 4, 4, 1), dtype="int32", format="precomputed")
    af.plan.copy(source, "ours", voxel_size=2).run()
    af.plan.copy(source[:3], "smaller").run()
    before = files()
    for path in ("full", "empty", "ours", "smaller"):
        with pytest.raises(af.ExistsError):
            af.plan.copy(source, path)
    with pytest.raises(af.PlanError, match="overlaps"):
        af.plan.downsample("full", "full", overwrite=True)
    assert files() == before
    for path in ("full", "empty", "ours", "smaller"):
        af.plan.copy(source, path, overwrite=True).run()
        assert sorted(os.listdir(path)) == ["1_1_1", "info"]
        assert_same(by_tensorstore(path), source.read())


@repairs
@settings(max_examples=25)
@given(sizes(3, 5, 12), HASHINGS.filter(bool), st.data())
def test_a_task_writes_each_hashed_shard_once(size, hashing, data):
    values, path = noise(size, "uint16") | 1, fresh("")
    source = stored(values, data.draw(sizes(3, 3, 8)), dims="zyx")
    plan = af.plan.copy(source, path, chunks=3, sharding=hashing, durable=False)
    report, shards = plan.run(), list(Path(path).glob("*/*.shard"))
    assert (report.objects_written, report.conflicts) == (len(shards), 0)
    assert_same(by_tensorstore(path), values.T[..., None])
    source[0, 0, 0] = values[0, 0, 0] ^ 2
    shards[-1].write_bytes(b"cut")
    assert not plan.verify().ok
    assert plan.run().objects_written <= 2
    assert_same(by_tensorstore(path), source.read().T[..., None])
    assert plan.run().tasks_run == 0


def test_every_operation_writes_hashed_shards():
    values = noise((17, 12, 9, 1))
    source, options = volume(values, url="a", sharding=MURMUR), {"durable": False}
    halo = {"halo": (1, 1, 1, 0), "kwargs": {"size": (3, 3, 3, 1)}, **options}
    slices = stored(values[..., 0], (1, -1, -1), dims="xyz")
    part = np.zeros_like(values)
    part[3:11] = values[3:11]
    for plan, expected in [
        (af.plan.map_blocks(ndi.maximum_filter, source, "b", **halo), ndi.maximum_filter(values, (3, 3, 3, 1))),
        (af.plan.downsample(source, "c", factors=2), downsampled(values, (2, 2, 2, 1), "mean")[0]),
        (af.plan.segment(source, "d", threshold=170, **options), ndi.label(values >= 170)[0].astype("uint32")),
        (af.plan.copy(slices, "e", chunks=(4, 2, 2), sharding=MURMUR, **options), values),
        (af.plan.copy(source, "f", region={"x": (3, 11)}), part),
        (af.plan.map_blocks(lambda block: block // 2, "a", "a"), values // 2),
    ]:
        report, path = plan.run(), Path(plan.output.url).parent
        assert on_disk(path)["scales"][0]["sharding"]["hash"] == MURMUR["hash"]
        assert report.objects_written == len(list(path.glob("*/*.shard")))
        assert_same(by_tensorstore(path), expected)
        assert plan.run().tasks_run == 0
    for _ in range(2):
        source[2:9].update(lambda block: block + 1, token="once")
    assert_same(by_tensorstore("a")[2:9], values[2:9] // 2 + 1)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "uint16"},
        {"dtype": "uint8", "compression": "png"},
        {"dtype": "uint8", "compression": "gzip", "shards": 16},
        {"dtype": "uint64", "kind": "labels"},
        {"dtype": "uint32", "kind": "labels", "sharding": MURMUR},
    ],
)
def test_cloudvolume_reads_ours(options):
    values = noise((30, 20, 17, 1), options["dtype"], few=True)
    af.plan.pyramid(
        values, "a", levels=2, factors=2, format="precomputed", chunks=8, origin=(-7, 13, 1), **options
    ).run()
    for level in (0, 1):
        assert_same(np.asarray(cloud_volume("a", mip=level)[:, :, :]), af.open("a", level=level).read())
    assert_same(af.open("a").read(), values)


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [("raw", "gzip"), ("raw", "zstd"), ("raw", "br"), ("compressed_segmentation", "gzip"), ("compresso", "gzip")],
)
def test_we_read_and_edit_cloudvolumes(encoding, compress):
    from cloudvolume import CloudVolume

    values = noise((20, 12, 9, 1), "uint32", few=True)
    info = CloudVolume.create_new_info(
        1, "segmentation", "uint32", encoding, [4, 4, 40], [3, -2, 1], [20, 12, 9], chunk_size=[8, 8, 4]
    )
    theirs = cloud_volume("a", info=info, compress=compress)
    theirs.commit_info()
    theirs[:, :, :] = values
    if compress == "br":
        with pytest.raises(af.CorruptDataError, match="brotli"):
            af.open("a").read()
        return
    plan = af.plan.copy("a", "b.zarr")
    plan.run()
    assert_same(plan.output.read(), values)
    if encoding == "compresso":
        with pytest.raises(af.ConfigError, match="only reads"):
            af.open("a", "r+")
        return
    af.open("a", "r+")[:9] = values[:9] = 0
    af.open("a", "r+")[10:17, 3] = values[10:17, 3] = 5
    assert_same(np.asarray(theirs[:, :, :]), values)
    plan.run()
    assert_same(plan.output.read(), values)


def test_gzipped_chunks_over_http():
    values = counting(8, 4, 4, 1)
    volume(values, url="a")
    first, second = sorted(Path("a/1_1_1").iterdir())
    for path in (first, second):
        path.write_bytes(gzip.compress(path.read_bytes()))
    first.rename(f"{first}.gz")
    with Server(Web(".")) as server:
        assert_same(af.open(f"{server.url}/a").read(), values)


@pytest.mark.parametrize("sharding", [None, {**MURMUR, "preshift_bits": 6, "minishard_bits": 6, "shard_bits": 16}])
def test_a_patch_of_a_huge_volume_fetches_only_its_own_chunks(sharding):
    patch, where = noise((100, 100)), np.s_[17_000:17_100, 20_000:20_100, 21_000, 0]
    options = {"dtype": "uint8", "chunks": 64, "format": "precomputed", "sharding": sharding}
    af.create("a", (34_432, 39_552, 41_408, 1), **options)[where] = patch
    own = {path for path in files("a") if path != "a/info"}
    with Server(Web(".")) as server:
        array = af.open(f"{server.url}/a")
        assert len(server.log) <= 5
        array[0, 0, 0].read()
        server.log.clear()
        assert_same(array[where].read(), patch)
        fetched = [request.name for request in server.log if request.name != "a/info"]
    assert set(fetched) == own
    assert len(fetched) == 9 if sharding is None else len(fetched) <= 18


@pytest.mark.long
@given(sizes(3, 1, 12), st.sampled_from(["uint8", "uint16", "uint32", "uint64"]), st.data())
def test_compresso_decodes_as_its_library_does(size, dtype, data):
    values = np.asfortranarray(noise(size, dtype, few=data.draw(st.booleans())).repeat(data.draw(st.integers(1, 3)), 0))
    values[-1, -1] = np.iinfo(dtype).max
    options = {"steps": data.draw(st.sampled_from([(4, 4, 1), (8, 8, 1), (4, 4, 2), (5, 3, 1)]))}
    options |= {"connectivity": data.draw(st.sampled_from([4, 6])), "random_access_z_index": data.draw(st.booleans())}
    assert_same(decode(compresso.compress(values, **options), values.shape[::-1], values.itemsize).T, values)


def test_only_added_levels_inherit_jpeg():
    source = volume(noise((8, 8, 8, 1)), url="a", compression="jpeg")
    assert af.plan.map_blocks(np.sign, source, "b").output.compression is None
    af.plan.pyramid("a", levels=2, factors=(2, 2, 1)).run()
    assert (af.open("a", level=1).compression, af.open("a", level=1).shape) == ("jpeg:75", (4, 4, 8, 1))


def test_a_pyramid_lists_no_scale_of_an_earlier_one_and_resumes():
    volume(counting(8, 8, 8, 1), url="a")
    for arguments in (("a", "b"), ("a",)):
        af.plan.pyramid(*arguments, levels=3).run()
        runs = [
            af.plan.pyramid(*arguments, levels=2, factors=(2, 2, 1), kind="labels", overwrite=True).run() for _ in "12"
        ]
        assert [scale["key"] for scale in on_disk(arguments[-1])["scales"]] == ["1_1_1", "2_2_1"]
        assert runs[1].tasks_run == 0


def test_no_target_lands_among_the_chunks_of_another_array():
    source = volume(counting(8, 8, 8, 1))
    af.plan.pyramid(source, "a", levels=2).run()
    stored(counting(4, 4), 2, "b.n5")
    before = files()
    with pytest.raises(af.ExistsError, match="another volume"):
        af.plan.downsample(source, "a", factors=2)
    for target in ("a/1_1_1", "a/8_8_8", "a/1_1_1/x", "b.n5/0", "b.n5/0/7"):
        with pytest.raises(af.PlanError, match=r"place of a scale|inside the array"):
            af.plan.copy(source, target, overwrite=True)
    assert files() == before
