"""Damage gives CorruptDataError, naming the object, or some values. It never crashes, hangs or fills the memory."""

import bz2
import contextlib
import gzip
import json
import lzma
import os
import random
import shutil
import struct
import tracemalloc
import warnings
from pathlib import Path

import compresso
import numcodecs
import pytest
import zarr
import zstandard

import arrayflow as af
from tests.support import noise, outside_data, stored

ROUNDS = 3 * int(os.environ.get("EXAMPLES", 60))
HASHED = {"hash": "murmurhash3_x86_128", "minishard_bits": 1, "shard_bits": 1}
KINDS = {
    "n5": {"format": "n5", "compression": None, "voxel_size": 2, "units": "nm"},
    "n5 zstd": {"format": "n5", "compression": "zstd"},
    "n5 blosc": {"format": "n5", "compression": "blosc"},
    "n5 lz4": None,
    "zarr shards": {"shards": 16, "compression": "gzip"},
    "palettes": {"format": "precomputed", "kind": "labels"},
    "compresso": {"format": "precomputed"},
    "shards": {"sharding": HASHED},
    "jpeg": {"format": "precomputed", "compression": "jpeg"},
    "png": {"format": "precomputed", "compression": "png"},
}
ODD = [
    None,
    True,
    -1,
    0,
    1.5,
    2**31,
    2**63,
    10**30,
    float("nan"),
    "",
    "..",
    "/etc",
    "x",
    [],
    [1],
    [[]],
    {},
    [2**31] * 3,
]


def make(kind):
    if kind == "n5 lz4":
        source = outside_data("formats") / "zarr_implementations/n5-java.n5/lz4"
        os.makedirs("a/0/0")
        for name in ("attributes.json", "0/0/0"):
            shutil.copyfile(source / name, f"a/{name}")
    else:
        stored(noise((12, 10, 9), "uint64" if kind == "palettes" else "uint8", few=True), 8, "a", **KINDS[kind])
    if kind == "compresso":
        edit("a/info", lambda info: info["scales"][0].update(encoding=kind, size=[8, 8, 8]))
        shutil.rmtree("a/1_1_1")
        os.mkdir("a/1_1_1")
        Path("a/1_1_1/0-8_0-8_0-8").write_bytes(compresso.compress(noise((8, 8, 8), few=True)))
    if kind == "shards":  # With a raw index, damage gets past gzip's checksum.
        edit("a/info", lambda info: info["scales"][0]["sharding"].update(minishard_index_encoding="raw"))
        af.open("a", "r+")[...] = noise((12, 10, 9, 1))
    paths = sorted(path for path in Path("a").rglob("*") if path.is_file())
    metadata = next(path for path in paths if path.name == "info" or path.suffix == ".json")
    return metadata, [path for path in paths if path != metadata]


def edit(path, change):
    change(document := json.loads(Path(path).read_text()))
    Path(path).write_text(json.dumps(document))


@contextlib.contextmanager
def little_memory(most=2**25):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most
    finally:
        tracemalloc.stop()


def damaged(data, rng):
    data, at = bytearray(data), min(rng.randrange(len(data)), rng.randrange(len(data)) if rng.random() < 0.7 else 2**30)
    match rng.randrange(5):
        case 0:
            del data[at:]
        case 1:
            data[at] ^= 1 << rng.randrange(8)
        case 2:
            data[at // 4 * 4 : at // 4 * 4 + 4] = rng.choice(
                [b"\xff" * 4, b"\0" * 4, b"\xff\xff\xff\x7f", rng.randbytes(4)]
            )
        case 3:
            data[-rng.randrange(1, min(len(data), 48))] = rng.randrange(256)
        case 4:
            data[rng.randrange(min(len(data), 32))] = rng.randrange(256)
    return data


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_fuzzed_chunks(kind):
    _, paths = make(kind)
    array, rng, refusals = af.open("a")[:12, :12, :12], random.Random(kind), []
    array.read()
    with little_memory():
        for _ in range(ROUNDS):
            whole = (path := rng.choice(paths)).read_bytes()
            path.write_bytes(damaged(whole, rng))
            try:
                array.read()
            except af.CorruptDataError as error:
                refusals.append(str(path) in str(error))
            path.write_bytes(whole)
    assert len(refusals) > ROUNDS // 10
    assert all(refusals)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["n5", "n5 blosc", "palettes", "shards", "jpeg"])
def test_fuzzed_metadata(kind):
    def spoil(value):
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if isinstance(value[key], dict | list) and value[key] and rng.random() < 0.8:
            spoil(value[key])
        elif rng.random() < 0.15:
            del value[key]
        else:
            value[key] = rng.choice(ODD)

    path, _ = make(kind)
    whole, rng, refusals = path.read_bytes(), random.Random(kind), 0
    af.open("a").read()
    with little_memory():
        for _ in range(3 * ROUNDS):
            edit(path, spoil)
            try:
                array = af.open("a")
                array[(slice(12),) * array.ndim].read()
                dict(array.attrs)
            except af.CorruptDataError:
                refusals += 1
            path.write_bytes(whole)
    assert refusals > ROUNDS // 2


def streamed_zstd(data):
    stream = zstandard.ZstdCompressor().compressobj()
    return stream.compress(data) + stream.flush()


BOMBS = {
    "gzip": lambda data: gzip.compress(data, 1),
    "bzip2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": zstandard.compress,
    "zstd stream": streamed_zstd,
    "zstd frames": lambda data: zstandard.compress(data[:4]) + zstandard.compress(data),
    "blosc": numcodecs.Blosc().encode,
}


@pytest.mark.parametrize("kind", BOMBS)
def test_a_block_that_inflates_too_far(kind):
    array = stored(noise((8,)), url="a.n5", compression=kind.split()[0])
    Path("a.n5/0").write_bytes(struct.pack(">HHI", 0, 1, 8) + BOMBS[kind](bytes(2**25)))
    with little_memory(2**23), pytest.raises(af.CorruptDataError, match=r"a\.n5/0 does not decode"):
        array.read()


@pytest.mark.parametrize("compressor", [numcodecs.Zlib(), numcodecs.LZ4(), numcodecs.BZ2(), numcodecs.LZMA(preset=0)])
@pytest.mark.parametrize("filters", [None, [numcodecs.Delta("u1")]])
def test_a_zarr_chunk_that_inflates_too_far(compressor, filters):
    zarr.create_array("a", data=noise((8,)), zarr_format=2, compressors=compressor, filters=filters)
    array = af.open("a", "r+")
    array[0] = 5
    assert array.read().tolist() == zarr.open_array("a")[...].tolist() == [5, *noise((8,))[1:]]
    Path("a/0").write_bytes(compressor.encode(bytes(2**25)))
    with little_memory(2**23), pytest.raises(af.CorruptDataError, match="a/0 does not decode"):
        array.read()


def test_a_gzipped_file_that_inflates_too_far():
    array = stored(noise((2, 2, 2)), url="a", format="precomputed")
    Path("a/1_1_1/0-2_0-2_0-2.gz").write_bytes(gzip.compress(bytes(2**25), 1))
    with little_memory(2**23), pytest.raises(af.CorruptDataError, match=r"0-2\.gz does not decode"):
        array.read()


def test_a_shard_index_that_points_outside():
    _, (shard, *_) = make("shards")
    shard.write_bytes(struct.pack("<QQ", 0, 2**60) * 2 + shard.read_bytes()[32:])
    with pytest.raises(af.CorruptDataError, match=r"0\.shard.*outside the file"):
        af.open("a").read()


@pytest.mark.parametrize("key", ["../b", "x/../../b", "/b", ""])
def test_a_scale_outside_its_volume(key):
    make("png")
    edit("a/info", lambda info: info["scales"][0].update(key=key))
    for attempt in (af.open, af.clean):
        with pytest.raises(af.CorruptDataError, match=r"a/info.*not inside"):
            attempt("a")


def test_an_unknown_codec_is_named():
    make("png")
    edit("a/info", lambda info: info["scales"][0].update(encoding="crackle"))
    stored(noise((4,)), url="b.n5")
    edit("b.n5/attributes.json", lambda dataset: dataset.update(compression={"type": "sz3"}))
    stored(noise((4,)), url="c.zarr")
    edit("c.zarr/zarr.json", lambda array: array["codecs"].append({"name": "packy"}))
    for path, name in [("a", "crackle"), ("b.n5", "sz3"), ("c.zarr", "packy")]:
        with pytest.raises(af.CorruptDataError, match=name), warnings.catch_warnings(action="ignore"):
            af.open(path)
