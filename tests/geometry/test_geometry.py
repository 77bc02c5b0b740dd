import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import arrayflow as af
from arrayflow.geometry import Box, Grid
from arrayflow.geometry.axes import find_region, per_axis
from arrayflow.geometry.sizes import format_bytes, parse_bytes
from tests.support import sizes


def test_a_box_holds_plain_ints():
    box = Box(np.array([2**40, -3]), np.array([2**41, 2**40]))
    assert {type(n) for n in (*box.start, *box.stop, *box.shape)} == {int}
    assert box.size == 2**40 * (2**40 + 3)


@given(sizes(2, -9, 9), sizes(2, 0, 12), sizes(2, 1, 5), sizes(2, -9, 9))
def test_a_grid_covers_its_bounds_once(origin, shape, cell, anchor):
    grid = Grid(Box.of(shape, origin), cell, anchor)
    covered = np.zeros(shape, int)
    for index in range(grid.count):
        assert grid[index].size
        covered[grid[index].within(grid.bounds)] += 1
    assert (covered == 1).all()
    assert list(grid) == [grid[index] for index in range(grid.count)]


@given(sizes(2, 1, 20), sizes(2, 1, 6), sizes(2, 1, 6), sizes(2, 0, 3))
def test_touched_cells_are_counted_without_listing(shape, chunk, block, halo):
    chunks, blocks = Grid.over(Box.of(shape), chunk), Grid.over(Box.of(shape), block)
    assert chunks.touched_by(blocks, halo) == sum(chunks.restrict(box.grow(halo)).count for box in blocks)


@pytest.mark.parametrize(
    "region",
    [np.s_[2:5, :], np.s_[2:5], np.s_[2:-5, ...], {"y": (2, 5)}, {0: "2:5"}, [[2, 5], None], Box((102, 0), (105, 9))],
)
def test_ways_to_give_a_region(region):
    assert find_region(region, Box((100, 0), (110, 6)), ("y", "x")) == Box((102, 0), (105, 6))


@pytest.mark.parametrize("region", [np.s_[::2], np.s_[20:30], (2, 5), {"q": "1:2"}, ["a:b"], Box((0,), (1,))])
def test_bad_regions_are_refused(region):
    with pytest.raises(af.ConfigError, match="region"):
        find_region(region, Box((0, 0), (10, 6)), ("y", "x"))


def test_an_unknown_axis_gets_the_nearest_name():
    with pytest.raises(af.ConfigError, match="did you mean 'time'"):
        per_axis("chunks", {"tim": 1}, ("time", "x"), [1, 1])


@pytest.mark.parametrize(
    ("text", "size"), [("512MiB", 2**29), ("512 mib", 2**29), ("512MB", 512 * 10**6), ("1e3", 1000), (1.5e3, 1500)]
)
def test_sizes(text, size):
    assert parse_bytes("memory", text) == size


@given(st.integers(1, 2**50))
def test_a_printed_size_is_never_too_small(size):
    assert size <= parse_bytes("memory", format_bytes(size)) <= size * 1.1
