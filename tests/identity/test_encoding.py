"""The hashes here were made by the first release. If one changes, users' finished work runs again."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from arrayflow.array.coding import Coding
from arrayflow.array.downsampling import Downsampler
from arrayflow.geometry import Box, Frame, Grid
from arrayflow.geometry.selection import Line
from arrayflow.identity.arrays import array_checksum
from arrayflow.identity.encoding import Named, checksum, digest, encode
from arrayflow.identity.fingerprint import fingerprint
from arrayflow.ops.xarray_map.results import ResultVariable
from arrayflow.samples.schema import Field

BOX = Box((0, -2), (4, 6))
DIGESTS = [
    ((None, True, -7, 2.5, 1j, "a'é", b"x", range(0, 9, 2)), "0957b5399da3ca4be35289c69614ac98"),
    ([(), (1,), {"b": [1], "a": {}}], "626cc36df338335a0646ddac422f9ec2"),
    (BOX, "42d4b5cd485aef935829fd7a83902e9b"),
    (Grid(BOX, (2, 3), (0, 0)), "88453191b52aa63a5387c6db1db76b55"),
    (Frame(("y", None), (0.5, 1.0), ("nm", None), (0.0, 3.0)), "8df3493370c2aa41efcb83de125fbf40"),
    (Line(1, range(3)), "8a6159b588ac31b6dd3472ee251130a4"),
    (Downsampler("mean", float("nan"), False), "7b72a5b4172a341705b05eef36142b53"),
    (
        Coding(np.dtype("i2"), np.dtype("u2"), (np.int16(-1),), np.float32(0.1), 273.0),
        "e57b325e4e8bd8652be233813c05c7ea",
    ),
    (Field("image", "uint8", 3, 0, ("cat",), ""), "e5b7083aeb0a748d8e352b1577ef115b"),
    (ResultVariable(("t",), {"dtype": np.dtype("f4")}), "7ecbcc2670f1715be552c0b723ad7b27"),
    (
        [np.True_, np.uint64(2**63), np.float16(1000), np.float32(1e6), np.float64(1e-5), np.float32("nan")],
        "62cacd348b86be216ab24a327c40a401",
    ),
    (
        [np.dtype("f8"), np.dtype(">i2"), np.dtype("i2").newbyteorder("<"), np.dtype("M8[ns]")],
        "31eb156bbb189b153a88547ab20d2e4e",
    ),
]
FINGERPRINTS = [
    ({"sigma": (1.0, 2.0), "dtype": "float32", "whole": False}, "84c8c397e7e9f4b3cdfedd33e93f89d9"),
    ([np.arange(6.0).reshape(2, 3).T, b"x", {3, 1}, np.float32(2)], "1358daca72727a056f3d1ed3847d4985"),
    ([np.negative, None], "86874296fccc3ae01f0de5917f69ba2f"),
]


@pytest.mark.parametrize(("value", "expected"), DIGESTS, ids=[expected[:6] for _, expected in DIGESTS])
def test_digests_are_those_of_the_release(value, expected):
    assert digest(value) == expected
    with np.printoptions(legacy="1.13", precision=2):
        assert digest(value) == expected


@pytest.mark.parametrize(("value", "expected"), FINGERPRINTS, ids=["keywords", "data", "ufunc"])
def test_fingerprints_of_plain_values_are_those_of_the_release(value, expected):
    assert fingerprint(value) == expected


def test_a_class_and_its_fields_can_be_renamed():
    @dataclasses.dataclass
    class Extent:
        low: tuple
        high: tuple

        HASHED_AS = "Box(start={low}, stop={high})"

    assert digest(Extent((0, -2), (4, 6))) == digest(BOX)
    assert digest(Named(halo=1, per=())) == digest((1, ()))


def test_a_class_of_ours_with_no_encoding_is_refused():
    with pytest.raises(TypeError, match="HASHED_AS"):
        digest([type("Window", (), {"__module__": "arrayflow.plan"})()])


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()


@given(
    st.recursive(LEAVES, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner))
    | st.sampled_from(["?", "i1", "u8", "f2", "f4", "f8"]).map(np.dtype).flatmap(arrays.from_dtype)
)
def test_the_text_is_what_repr_gave(value):
    assert encode(value) == repr(value)


@pytest.mark.parametrize("shape", [(), (0, 3), (700_000,), (3, 400, 500), (900, 700)])
def test_the_checksum_of_an_array_is_that_of_its_bytes(shape):
    values = np.asarray(np.random.default_rng(0).random(shape))
    for each in (values, values.T, values.astype("M8[s]"), np.flip(values)):
        assert array_checksum(each) == checksum(each.tobytes())


@pytest.mark.parametrize("kind", ["plain", "transposed", "strided", "masked", "mapped"])
def test_a_large_array_is_hashed_without_a_copy(kind):
    values = np.lib.format.open_memmap("a.npy", "w+", "f8", (2048, 2048)) if kind == "mapped" else np.ones((2048, 2048))
    held = {"transposed": values.T, "strided": values[:, ::2], "masked": np.ma.array(values, mask=values < 0)}.get(
        kind, values
    )
    tracemalloc.start()
    try:
        before = fingerprint(lambda block: block * held[0, 0])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < values.nbytes / 8
    values[-1, -2] = 7
    assert fingerprint(lambda block: block * held[0, 0]) != before
