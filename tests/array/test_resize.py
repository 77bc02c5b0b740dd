from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import arrayflow as af
from arrayflow.array import batch_writer, resizing
from tests.support import assert_same, by_tensorstore, counting, files, fresh, sizes, stored

LAYOUTS = [{}, {"format": "zarr2"}, {"format": "n5"}, {"shards": 6}]


@given(st.lists(sizes(2, 1, 13), min_size=2, max_size=4), st.sampled_from(LAYOUTS))
def test_what_is_cut_off_is_gone(shapes, layout):
    values = counting(*shapes[0])
    array = stored(values, 3, fresh(""), attrs={"a": 1}, **layout)
    for shape in shapes[1:]:
        assert array.resize(shape).shape == array.shape == shape
        values = np.pad(values, [(0, 13)] * 2)[: shape[0], : shape[1]]
        assert_same(by_tensorstore(array.url), values)
    array.resize((0, 0))
    assert not [name for name in files(array.url) if name[-1].isdigit()]
    assert dict(array.attrs) == {"a": 1}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_writer_with_the_old_shape_keeps_what_is_written_beyond_it(layout, monkeypatch):
    old, commit = stored(counting(4), 3, "a", **layout), batch_writer.commit

    def overtaken(*arguments, **options):
        monkeypatch.setattr(batch_writer, "commit", commit)
        af.open("a", "r+").resize(6)[4:] = 9
        return commit(*arguments, **options)

    monkeypatch.setattr(batch_writer, "commit", overtaken)
    old[...] = 7
    assert af.open("a").read().tolist() == [7, 7, 7, 7, 9, 9]
    old.resize(5)
    assert old.shape == (6,)


def test_a_writer_with_the_old_shape_stops_only_where_the_array_has_shrunk():
    old = stored(counting(9), 2, "a")
    af.open("a", "r+").resize(5)
    old[:5] = 7
    with pytest.raises(af.ConflictError, match=r"shrunk to \(5,\)"):
        old[4:6] = 1


def test_a_shrink_that_was_killed_does_not_bring_values_back(monkeypatch):
    array = stored(counting(9), 2, "a")
    with monkeypatch.context() as patch:
        patch.setattr(resizing, "_clear", lambda *_: None)
        array.resize(3)
    assert array.resize(9).read().tolist() == [1, 2, 3, 0, 0, 0, 0, 0, 0]


def test_a_shrink_spares_what_a_later_growth_has_written(monkeypatch):
    array, clear = stored(counting(9), 2, "a"), resizing._clear

    def late(volume, inner, outer):
        if inner == (3,):
            monkeypatch.setattr(resizing, "_clear", clear)
            af.open("a", "r+").resize(7)[5:] = -1
        clear(volume, inner, outer)

    monkeypatch.setattr(resizing, "_clear", late)
    array.resize(3)
    assert af.open("a").read().tolist() == [1, 2, 3, 0, 0, -1, -1]


def test_many_append_at_once(root):
    stored(counting(30), 4, root).resize(1)

    def append(n):
        handles[n].resize(n)[n - 1] = -n

    handles = {n: af.open(root, "r+") for n in range(2, 14)}
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(append, handles))
    assert af.open(root).read().tolist() == [1, *range(-2, -14, -1)]


def test_only_a_whole_writable_array_is_resized():
    array = stored(counting(4, 4), url="a", dims="tx")
    for handle in (array[1:], array.transpose(), af.open("a"), array[[0]]):
        with pytest.raises(af.ConfigError):
            handle.resize((2, 2))
    assert array.resize({"t": 6}).shape == (6, 4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_huge_sparse_array_is_resized_by_what_it_stores(layout):
    array = af.create("a", (10**6, 2 * 10**6), dtype="uint8", chunks=3, **layout)
    array[[5, 6, 7, 999_999], 1_500_000] = 1
    array.resize((7, 2 * 10**6)).resize((10**6, 2 * 10**6))
    assert array[[5, 6, 7, 999_999], 1_500_000].read().tolist() == [1, 1, 0, 0]
