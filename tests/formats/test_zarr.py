import hashlib
import json
import os
import warnings
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import arrayflow as af
from arrayflow.compiled import libzstd
from arrayflow.formats.bytecodecs import Zstd
from arrayflow.formats.rawcodec import RawCodec
from arrayflow.formats.zarr.fast import fast_v3
from arrayflow.formats.zarr.general import GeneralCodec, type_document
from tests.support import (
    FLOATS,
    INTEGERS,
    assert_same,
    boxes,
    counting,
    fresh,
    noise,
    outside_data,
    read_by_all,
    shapes,
    storage,
    stored,
    tensorstore_open,
)

DTYPES = st.sampled_from([*INTEGERS, *FLOATS, "complex64", "complex128"])
COMPRESSIONS = st.sampled_from(
    [None, "zstd", "gzip:1", "blosc", {"name": "blosc", "cname": "zstd", "shuffle": "bitshuffle"}]
)
BYTE_CODECS = [
    {"name": "zstd", "configuration": {"level": 3, "checksum": True}},
    {"name": "gzip", "configuration": {"level": 2}},
    {
        "name": "blosc",
        "configuration": {"cname": "lz4", "clevel": 5, "shuffle": "shuffle", "typesize": 4, "blocksize": 0},
    },
    {"name": "crc32c"},
]


@given(st.data(), shapes(0, 4), DTYPES, COMPRESSIONS, st.sampled_from([0, 1]))
def test_others_read_what_we_write(data, shape, dtype, compression, fill):
    values, expected = noise(shape, dtype), np.full(shape, fill, dtype)
    array = af.create(
        fresh(), shape, dtype=dtype, compression=compression, fill_value=fill, **data.draw(storage(len(shape)))
    )
    for _ in range(2):
        part = data.draw(boxes(shape))
        array[part] = expected[part] = values[part]
    assert_same(read_by_all(array.url), expected)


@given(
    st.data(), shapes(), DTYPES, st.sampled_from(["little", "big"]), st.lists(st.sampled_from(BYTE_CODECS), max_size=3)
)
def test_the_fast_path_and_zarr_read_each_other(data, chunks, dtype, endian, steps):
    orders = data.draw(st.lists(st.permutations(range(len(chunks))), max_size=2))
    codecs = [{"name": "transpose", "configuration": {"order": order}} for order in orders]
    codecs += [{"name": "bytes", "configuration": {"endian": endian}}, *steps]
    chunk = noise(chunks, dtype)
    fast = fast_v3(codecs, chunks, chunk.dtype)
    general = GeneralCodec(type_document(chunk.dtype, 0, 3), chunks, np.dtype(dtype), codecs)
    assert isinstance(fast, RawCodec)
    assert_same(fast.decode(general.encode(chunk)).astype(dtype), chunk)
    assert_same(general.decode(fast.encode(chunk)), chunk)


@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2, "order": "F", "dtype": ">i4", "compressors": numcodecs.Zlib()},
        {"zarr_format": 2, "compressors": numcodecs.Blosc(shuffle=-1), "fill_value": None},
        {"zarr_format": 2, "filters": [numcodecs.Delta("i4")], "compressors": numcodecs.BZ2()},
        {"chunk_key_encoding": {"name": "v2", "separator": "."}},
        {"chunk_key_encoding": {"name": "default", "separator": "."}},
        {"shards": {"shape": (4, 6), "index_location": "start"}},
        {"serializer": zarr.codecs.ShardingCodec(chunk_shape=(1, 3)), "compressors": None, "shards": (4, 6)},
    ],
)
def test_we_read_and_change_what_zarr_wrote(options):
    expected = counting(7, 9)
    theirs = zarr.create_array("a.zarr", shape=(7, 9), chunks=(2, 3), **{"dtype": "i4", **options})
    theirs[...] = expected
    ours = af.open("a.zarr", "r+")
    assert_same(ours.read(), expected)
    ours[1:6, 2:7] = expected[1:6, 2:7] = 0
    np.testing.assert_array_equal(theirs[...], expected)


def test_we_read_shards_that_tensorstore_wrote():
    array = af.create("a.zarr", (9, 20), dtype="int32", chunks=(2, 3), shards=(4, 9))
    expected = np.zeros((9, 20), "int32")
    tensorstore_open("a.zarr")[1:8, 4:].write(counting(7, 16)).result()
    expected[1:8, 4:] = counting(7, 16)
    assert_same(array.read(), expected)


@pytest.mark.parametrize("format", ["zarr2", "zarr3"])
@pytest.mark.parametrize(
    "values",
    [
        np.array(["a", "", "\N{SNOWMAN}s"], np.dtypes.StringDType()),
        np.array(["2020-01-01", "NaT", "1970-01-01"], "M8[s]"),
        np.array([np.nan, -0.0, np.inf], "float32"),
    ],
)
def test_other_values_survive_a_copy(format, values):
    copied = af.plan.copy(stored(values, 2, format=format), "b.zarr", chunks=1)
    copied.run()
    assert (
        zarr.open_array("b.zarr")[...].tolist().__repr__()
        == copied.output.read().tolist().__repr__()
        == repr(values.tolist())
    )


def test_the_arrays_of_other_implementations():
    folder = outside_data("formats")
    lines = [json.loads(line) for line in (folder / "expected.jsonl").read_text().splitlines()]
    assert len(lines) == 146
    for line in lines:
        with warnings.catch_warnings(action="ignore"):  # zarr warns of codecs and types outside its spec
            values = af.open(folder / line["path"], format=line["format"]).read()
        assert list(values.shape) == line["shape"], line
        if "values" in line:
            text = [item.decode() if isinstance(item, bytes) else item for item in values.reshape(-1).tolist()]
            assert text == np.ravel(line["values"]).tolist(), line
        else:
            assert hashlib.sha256(values.tobytes()).hexdigest()[:16] == line["sha256"], line


@pytest.mark.parametrize("format", ["zarr2", "zarr3"])
def test_arrays_make_and_join_groups(format):
    stored(counting(3, 4), url="g.zarr/a/raw", format=format, attrs={"by": "us"})
    af.plan.segment("g.zarr/a/raw", "g.zarr/labels").run()
    stored(counting(2), url="g.zarr/a/more")
    members = dict(zarr.open_group("g.zarr", mode="r").members(max_depth=None))
    assert sorted(members) == ["a", "a/more", "a/raw", "labels"]
    assert members["a/raw"].attrs.asdict() == {"by": "us"}
    with pytest.raises(af.NotFoundError, match=r"is a group.*a, labels"):
        af.open("g.zarr")
    with pytest.raises(af.ConfigError, match="inside the array"):
        af.create("g.zarr/labels/c/5", (1,), dtype="uint8")


@pytest.mark.parametrize("format", ["zarr2", "zarr3"])
def test_attributes_and_coordinates(format):
    placed = {
        "dims": ("y", "x"),
        "origin": (-7, 3),
        "voxel_size": (0.5, 2.0),
        "units": ("nm", None),
        "translation": (1.0, 0.0),
    }
    af.create("a.zarr", (2, 3), dtype="uint8", format=format, kind="labels", **placed)
    first, second = af.open("a.zarr", "r+").attrs, af.open("a.zarr", "r+").attrs
    first["one"] = np.float32(1.5)
    second.update(two=[1, {"a": None}], three=3)
    del second["three"]
    array = af.open("a.zarr")
    assert array.attrs == {"one": 1.5, "two": [1, {"a": None}]}
    assert zarr.open_array("a.zarr").attrs["one"] == 1.5
    assert {name: getattr(array, name) for name in placed} == placed
    assert array.kind == "labels"
    assert tensorstore_open("a.zarr").domain.labels == (("y", "x") if format == "zarr3" else ("", ""))
    for attrs, key, value in [(first, "x", object()), (first, "arrayflow", 1), (array.attrs, "x", 1)]:
        with pytest.raises(af.ConfigError):
            attrs[key] = value


@pytest.mark.parametrize("format", ["zarr2", "zarr3"])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_scalar_and_empty_arrays(format, shape):
    values = np.full(shape, 7, "int16")
    plan = af.plan.map_blocks(np.negative, af.plan.copy(stored(values, format=format), "b.zarr"), "c.zarr")
    assert plan.run().tasks_run == 2 * values.size
    assert_same(read_by_all("c.zarr"), np.asarray(-values))


@pytest.mark.parametrize("compression", [None, "zstd", "gzip", "blosc"])
@pytest.mark.parametrize("shards", [None, 200])
@pytest.mark.parametrize("damage", ["cut off", "emptied", "too small", "too large"])
def test_a_damaged_chunk_is_an_error_that_names_it(compression, shards, damage):
    array = stored(noise(200, "uint16"), 100, "a.zarr", compression=compression, shards=shards)
    array.read()  # Leaves good values in the reused buffer, which must not show through.
    chunk = Path("a.zarr/c/0")
    if damage.startswith("too"):
        size = 50 if damage == "too small" else 400
        other = stored(noise(2 * size, "uint16"), size, compression=compression, shards=shards and 2 * size)
        chunk.write_bytes(Path(other.url, "c/0").read_bytes())
    else:
        os.truncate(chunk, chunk.stat().st_size // 2 if damage == "cut off" else 0)
    with pytest.raises(af.CorruptDataError, match=r"a\.zarr/c/0"):
        array.read()


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda text: text[:40], "JSON"),
        (lambda text: "[]", "JSON object"),
        (lambda text: text.replace('"attributes": {}', '"attributes": []'), "JSON object"),
        (lambda text: text.replace("zstd", "squeeze9"), "squeeze9"),
        (lambda text: text.replace('"shape"', '"form"'), "metadata"),
        (lambda text: text.replace('"attributes": {}', '"attributes": {"arrayflow": {"version": 2}}'), "upgrade"),
    ],
)
def test_damaged_metadata(edit, named):
    stored(counting(4), url="a.zarr")
    Path("a.zarr/zarr.json").write_text(edit(Path("a.zarr/zarr.json").read_text()))
    with pytest.raises(af.CorruptDataError, match=named):
        af.open("a.zarr")


@pytest.mark.parametrize("is_exported", [True, False])
@pytest.mark.parametrize(("level", "checksum"), [(1, False), (0, True), (-5, False), (7, True)])
@pytest.mark.parametrize("highest", [1, 9, 256])
def test_a_large_chunk_is_compressed_as_numcodecs_would(highest, level, checksum, is_exported, monkeypatch):
    if not is_exported:
        monkeypatch.setattr(libzstd, "load", lambda: None)
    data = np.random.default_rng(0).integers(0, highest, 2**20 + 3, "u1")
    assert bytes(Zstd(level, checksum).encode(data.data)) == numcodecs.zstd.compress(data, level, checksum)


@pytest.mark.parametrize("settings", [{"level": 3.0}, {"checksum": None}])
def test_odd_zstd_settings_work_for_large_chunks_too(settings):
    values = np.random.default_rng(0).integers(0, 9, 2**20, "u1")
    af.create("a", values.shape, dtype="u1", chunks=values.shape, format="zarr2", compression="zstd")
    document = json.loads(Path("a/.zarray").read_text())
    document["compressor"] |= settings
    Path("a/.zarray").write_text(json.dumps(document))
    af.open("a", mode="r+")[...] = values
    assert numcodecs.zstd.decompress(Path("a/0").read_bytes()) == values.tobytes()
