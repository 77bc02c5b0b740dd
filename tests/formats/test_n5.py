import json
import struct
from pathlib import Path

import numpy as np
import pytest
import tensorstore as ts
from hypothesis import given
from hypothesis import strategies as st

import arrayflow as af
from arrayflow.formats.spec import N5_DTYPES
from tests.support import (
    assert_same,
    boxes,
    by_tensorstore,
    counting,
    downsampled,
    fresh,
    noise,
    outside_data,
    shapes,
    sizes,
    stored,
    tensorstore_open,
)

COMPRESSIONS = {
    "none": {"type": "raw"},
    "gzip": {"type": "gzip"},
    "gzip:0": {"type": "gzip", "useZlib": True},
    "bzip2": {"type": "bzip2"},
    "xz:1": {"type": "xz", "preset": 1},
    "blosc": {"type": "blosc", "cname": "zstd", "clevel": 3, "shuffle": 2},
    "zstd": {"type": "zstd"},
}


@pytest.mark.parametrize("compression", COMPRESSIONS)
@given(shapes(most=4, side=8), st.sampled_from(N5_DTYPES), st.data())
def test_we_and_tensorstore_read_and_edit_each_others(compression, shape, dtype, data):
    chunks, values = data.draw(sizes(len(shape), 3, 7)), noise(shape, dtype)
    ours, theirs = stored(values, chunks, fresh(".n5"), compression=compression).url, fresh(".n5")
    metadata = {"dimensions": shape, "blockSize": chunks, "dataType": dtype, "compression": COMPRESSIONS[compression]}
    spec = {"driver": "n5", "kvstore": {"driver": "file", "path": theirs}, "metadata": metadata}
    ts.open(spec, create=True, context=ts.Context({"file_io_sync": False})).result()[...] = values
    assert_same(by_tensorstore(ours), values)
    assert_same(af.open(theirs).read(), values)
    box = data.draw(boxes(shape))
    af.open(theirs, "r+", durable=False)[box] = values[box] = 7
    assert_same(by_tensorstore(theirs), values)
    assert_same(af.open(theirs)[box].read(order="F"), values[box])


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("mode", [0, 1])
def test_edge_blocks_are_read_by_their_header(padded, mode):
    values = counting(5, 3, dtype="uint16")
    stored(values, (4, 4), "a.n5", compression=None)
    block = np.pad(values[4:], [(0, 3), (0, 1)], constant_values=99) if padded else values[4:]
    header = struct.pack(">HHII", mode, 2, *block.shape) + struct.pack(">I", block.size) * mode
    Path("a.n5/1/0").write_bytes(header + (block + 1).astype(">u2").tobytes("F"))
    values[4] += 1
    assert_same(af.open("a.n5").read(), values)


def test_javas_lz4_is_only_read():
    with pytest.raises(af.ConfigError, match="lz4, which arrayflow only reads"):
        af.open(outside_data("formats") / "zarr_implementations/n5-java.n5/lz4", "r+")
    plan = af.plan.copy(outside_data("formats") / "zarr_implementations/n5-java.n5/lz4", "copy")
    plan.run()
    assert (plan.output.format, plan.output.compression) == ("n5", "gzip:5")


@pytest.mark.parametrize("name", ["modern", "deprecated"])
def test_the_levels_of_n5_viewer(name):
    group = outside_data("formats") / f"neuroglancer/n5/n5_viewer_multiscale_{name}"
    for level in (af.open(group, level=2), af.open(group, level=-1), af.open(group / "s2")):
        assert (level.shape, level.dims, level.units) == ((3, 5), ("x", "y"), ("nm", "s"))
        assert (level.voxel_size, level.translation) == ((40, 80), (15, 30))
    with pytest.raises(af.NotFoundError, match="0 to 2"):
        af.open(group, level=3)


@pytest.mark.parametrize(
    ("attributes", "sizes", "unit", "first"),
    [
        ({"pixelResolution": {"dimensions": [4, 5, 6], "unit": "um"}}, (4, 5, 6), "um", (0, 0, 0)),
        ({"pixelResolution": [4, 5, 6], "downsamplingFactors": [2, 2, 1]}, (8, 10, 6), None, (2, 2.5, 0)),
        ({"resolution": [4, 5, 6], "offset": [8, 0, 1], "units": "K"}, (4, 5, 6), None, (8, 0, 1)),
        (
            {"transform": {"axes": list("zyx"), "scale": [6, 5, 4], "translate": [3, 2, 1], "units": ["nm"] * 3}},
            (4, 5, 6),
            "nm",
            (1, 2, 3),
        ),
    ],
)
def test_the_coordinates_of_other_tools(attributes, sizes, unit, first):
    stored(counting(2, 3, 4), url="a.n5", voxel_size=9)
    document = json.loads(Path("a.n5/attributes.json").read_text())
    del document["resolution"]
    Path("a.n5/attributes.json").write_text(json.dumps(document | attributes))
    array = af.open("a.n5")
    assert (array.dims, array.voxel_size, array.units[0], array.translation) == (tuple("xyz"), sizes, unit, first)


@pytest.mark.parametrize("added", [False, True])
def test_a_pyramid(added):
    values = noise((20, 18, 9))
    source = stored(values, 4, "a.n5/image/s0", voxel_size=(4, 4, 8), units="nanometer", attrs={"units": "K"})
    plan = af.plan.pyramid(source, None if added else "b.n5", levels=3)
    plan.run()
    group = "a.n5/image" if added else "b.n5"
    assert_same(by_tensorstore(f"{group}/s1"), downsampled(values, (2, 2, 1), "mean")[0])
    assert tensorstore_open(f"{group}/s2").dimension_units == (ts.Unit("16nm"),) * 3
    assert json.loads(Path(f"{group}/s2/attributes.json").read_text())["downsamplingFactors"] == [4, 4, 2]
    assert json.loads(Path(f"{group}/attributes.json").read_text())["scales"] == [[1, 1, 1], [2, 2, 1], [4, 4, 2]]
    assert "n5" in json.loads(Path("a.n5/attributes.json").read_text())
    level = af.open(group, level=2)
    assert (level.voxel_size, level.translation, dict(level.attrs)) == ((16, 16, 16), (6, 6, 4), {"units": "K"})
    assert af.plan.pyramid(source, None if added else "b.n5", levels=3).run().tasks_run == 0


def test_what_n5_cannot_hold():
    for options, match in [
        ({"dtype": "bool"}, "cannot store bool"),
        ({"fill_value": 3}, "always 0"),
        ({"shards": 8}, "no shards"),
        ({"compression": "png"}, "writes no png in n5"),
    ]:
        with pytest.raises(af.ConfigError, match=match):
            af.create("a.n5", (8, 8), **{"dtype": "uint8", **options})
    source = stored(counting(4, 4), url="a.n5")
    assert af.plan.map_blocks(np.isnan, source, "b", dtype=bool).output.format == "zarr3"
    holes = af.create("c.zarr", (4,), dtype="float32", fill_value=np.nan)
    af.plan.copy(holes, "c.n5").run()
    assert np.isnan(by_tensorstore("c.n5")).all()
