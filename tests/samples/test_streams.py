import io
import sys
import tracemalloc
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from arrayflow import samples
from tests.support import assert_same, noise


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    table = samples.create(
        tmp_path_factory.mktemp("t"), {"n": "class_label", "x/data": "generic"}, chunk_size=20_000, durable=False
    )
    table.extend({"n": n, "x/data": noise(5000 + n % 2, seed=n)} for n in range(1003))
    table.commit()
    return table


def numbers(stream):
    return [n for each in stream for n in np.ravel(each["n"]).tolist()]


def loaded(stream, workers):
    """In the order of PyTorch's loader."""
    parts = []
    for worker in range(workers):
        info = types.SimpleNamespace(id=worker, num_workers=workers)
        loader = types.SimpleNamespace(get_worker_info=lambda info=info: info)
        # Not mock.patch.dict, which empties sys.modules for a moment, under the imports of other threads.
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "torch.utils.data", loader)
            parts.append(list(stream))
    return numbers(part[turn] for turn in range(max(map(len, parts))) for part in parts if turn < len(part))


@given(
    st.booleans(),
    st.integers(1, 4),
    st.integers(1, 3),
    st.sampled_from([None, 7]),
    st.integers(0, 40),
    st.sampled_from([0, 5, 300, 1003]),
)
def test_ranks_and_workers_cover_the_rows_once_and_resume_anywhere(table, shuffle, world, workers, batch, taken, count):
    options = {
        "shuffle": shuffle,
        "world": world,
        "batch": batch,
        "columns": "n",
        "buffer": "3MB",
        "order": np.arange(count),
    }
    ranks = [loaded(table.stream(rank=rank, **options), workers) for rank in range(world)]
    everything = [n for rank in ranks for n in rank]
    assert (sorted(everything) if shuffle else everything) == list(range(count))
    assert np.ptp(list(map(len, ranks))) <= 1
    start = taken * (batch or 1) + (workers == 1) * 3
    resumed = table.stream(start=start, **options)
    assert loaded(resumed, workers) == ranks[0][start:]
    assert len(resumed) == len(list(resumed))


def test_a_seed_fixes_an_order_that_mixes_the_whole_table(table):
    first, again, other = (
        numbers(table.stream(shuffle=True, seed=seed, buffer="2MB", columns=names))
        for seed, names in ((1, None), (1, "n"), (2, "n"))
    )
    assert first == again != other
    assert abs(np.corrcoef(first, np.arange(1003))[0, 1]) < 0.15
    assert np.mean(np.abs(np.diff(first)) < 10) < 0.05


def test_filters_orders_and_batches(table):
    odd = table.filter(lambda row: row["n"] % 200 == 1, columns=["n"])
    assert numbers(odd) == numbers(table.stream(order=odd)) == odd["n"] == list(range(1, 1003, 200))
    assert numbers(table.stream(order=[5, -1, 5])) == [5, 1002, 5]
    assert next(iter(odd.stream(batch=4, columns=["x"])))["x/data"].shape == (4, 5001)
    ragged = next(iter(table.stream(batch=2)))["x/data"]
    assert [each.tolist() for each in ragged] == [noise(5000 + n, seed=n).tolist() for n in range(2)]


@pytest.mark.long
@pytest.mark.parametrize("batch", [1, 3, 50])
@pytest.mark.parametrize(("mode", "shape"), [("L", (20, 30)), ("RGB", (20, 30, 3)), ("CMYK", (20, 30, 4))])
def test_a_batch_holds_the_rows_however_each_is_stored(batch, mode, shape):
    def given_as(n):
        values = noise(shape, seed=n)
        if n % 4 > 1:
            return values * (n % 4 == 2)
        Image.frombytes(mode, (30, 20), values.tobytes()).save(file := io.BytesIO(), "TIFF" if n % 4 else "JPEG")
        return file.getvalue()

    kinds = {"image": "image", "n": "class_label", "text": "text", "some": "generic", "none": "generic"}
    table = samples.create("t", kinds | {"tiled": "generic", "list": "sequence[generic]"}, chunk_size=5000)
    for n in range(70):
        row = {"image": given_as(n), "n": n, "text": str(n), "tiled": np.full(700, n / 2), "list": [n, n]}
        table.append(row | ({"some": np.zeros((0, 2), "int16")} if n != 4 else {}))
    for at, found in zip(range(0, 70, batch), table.stream(batch=batch), strict=True):
        rows = slice(at, at + batch)
        for name in ("image", "n", "tiled", *([] if at <= 4 < at + batch else ["some"])):
            assert_same(found[name], np.stack(table[name][rows]))
        assert all(found[name] == table[name][rows] for name in ("text", "none", "list"))
        assert [each is None for each in found["some"]] == [n == 4 for n in range(70)[rows]]


@pytest.mark.parametrize("kind", ["appended", "assigned", "compressible"])
def test_memory_stays_near_the_buffer(kind):
    table = samples.create("t", {"a": "generic"}, durable=False, strict=False)
    if kind == "assigned":
        table["a"][999] = noise(1)
        table.commit()
    for n in range(1000):
        table["a"][n] = noise(40_000, seed=n) * (kind != "compressible")
    stream = table.stream(shuffle=True, buffer="4MB")
    tracemalloc.start()
    try:
        assert sum(row["a"].size for row in stream) == 40_000_000
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()


def test_drop_last_gives_every_rank_as_many_full_batches(table):
    for rank in range(2):
        stream = table.stream(order=np.arange(103), rank=rank, world=2, batch=17, drop_last=True, columns="n")
        assert [len(each["n"]) for each in stream] == [17] * len(stream) == [17] * 3


@pytest.mark.frameworks
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_pytorchs_workers_share_a_stream(table, context):
    from torch.utils.data import DataLoader

    stream = table.stream(shuffle=True, batch=10, columns="n", start=30)
    assert numbers(DataLoader(stream, batch_size=None, num_workers=2, multiprocessing_context=context)) == loaded(
        stream, 2
    )
    assert sorted(numbers(DataLoader(table.stream(shuffle=True, columns="n"), batch_size=64))) == list(range(1003))
