"""Several hosts. Most tests have them as threads of one process."""

import json
import math
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import arrayflow as af
from arrayflow import checkpoint
from arrayflow.checkpoint import Shard
from arrayflow.checkpoint.folder import Folder
from arrayflow.checkpoint.parameters import Parameter
from arrayflow.checkpoint.partition import Partition
from arrayflow.geometry import Box
from tests.support import assert_same, boxes, by_tensorstore, counting, fresh, noise, python, race, shapes


def part(values, rank, world, axis=0):
    n = values.shape[axis]
    index = (*[slice(None)] * axis, slice(rank * n // world, (rank + 1) * n // world))
    return Shard(values[index], index, values.shape)


def begin(url, trees, world=None, **options):
    trees = trees if isinstance(trees, dict) else dict(enumerate(trees))
    return [checkpoint.save(url, tree, 1, rank=n, world=world or len(trees), **options) for n, tree in trees.items()]


def finish(pendings):
    for pending in pendings:
        pending.result()


def all_fail(pendings, error, message):
    for pending in pendings:
        with pytest.raises(error, match=message):
            pending.result()


HOST = """
import json, sys, numpy as np
from arrayflow import checkpoint
from tests.checkpoint.test_hosts import noise, part
rank, url, options = int(sys.argv[1]), {url!r}, {options!r}
rows, columns, shared = (noise((1200, 1200), "float32", seed) for seed in range(3))
tree = lambda world: dict(rows=part(rows, rank, world), columns=part(columns, rank, world, 1))
print(flush=True); input()
"""
SAVE = "checkpoint.save(url, tree(4) | dict(shared=shared), 7, rank=rank, world=4, storage_options=options).result()"
RESTORE = """
from arrayflow.checkpoint.parameters import _Fixed
load, traces = _Fixed.load, []
_Fixed.load = lambda *args: traces.append(args[-1]) or load(*args)
found = checkpoint.restore(url, like=tree(3), storage_options=options)
assert all((found[name].data == shard.data).all() for name, shard in tree(3).items())
json.dump(sum(trace.counts["bytes_read"] for trace in traces), open(f"read-{rank}", "w"))
"""


@pytest.mark.long
@pytest.mark.on("local", "gcs")
def test_four_processes_save_and_three_read_only_their_parts(place, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    host = HOST.format(url=place.url, options=place.options)
    assert race([host + SAVE] * 4) == [0] * 4
    if place.server:
        writes = Counter(each.name for each in place.server.requests("write", "/c/"))
        assert set(writes.values()) == {1}
        place.server.reset()
    assert race([host + RESTORE] * 3) == [0] * 3
    read, share = [json.loads(Path(f"read-{rank}").read_text()) for rank in range(3)], 2 * 1200 * 400 * 4
    assert all(0.8 * share < count < 1.5 * share for count in read)
    if place.server:
        assert sum(each.sent for each in place.server.requests("read", "/c/")) == sum(read)


@given(st.data(), shapes(0, 3, 9), st.integers(1, 4))
def test_any_partition_is_restored_on_any_other(data, shape, world):
    values, url = counting(*shape), fresh()
    cut = [part(values, n, world, data.draw(st.just(len(shape) - 1))) if shape else values for n in range(world)]
    # One host has all of this one, and the others parts that overlap.
    loose = [
        values,
        *(Shard(values[(*box, ...)], box, shape) for box in (data.draw(boxes(shape)) for _ in range(1, world))),
    ]
    finish(begin(url, [{"cut": cut[n], "loose": loose[n], f"own {n}": n} for n in range(world)], durable=False))
    box = data.draw(boxes(shape))
    found = checkpoint.restore(url, like={"cut": Shard(None, box, shape), "loose": None, f"own {world - 1}": None})
    assert_same(found["cut"].data, values[(*box, ...)])
    assert_same(np.asarray(found["loose"]), np.asarray(values))
    assert found[f"own {world - 1}"] == world - 1


@pytest.mark.parametrize(
    ("shape", "world"),
    [((50257, 768), 8), ((128256, 4096), 7), ((4096, 11008), 4), ((1000, 10), 3), ((10, 7), 3), ((64, 2**22), 64)],
)
def test_chunks_are_few_and_of_a_good_size(shape, world):
    ends = [n * shape[0] // world for n in range(world + 1)]
    held = {n: [Box((ends[n], 0), (ends[n + 1], shape[1]))] for n in range(world)}
    chunks = Partition((), shape, held).chunks(4)
    assert math.prod(chunks) * 4 <= 2**23
    assert Box.of(shape).coarsen(chunks).size <= max(256, math.prod(shape) // 2**14)
    assert not any(end % chunks[0] for end in ends[:-1]) or shape[0] % world


@pytest.mark.on("local", "gcs")
def test_hosts_share_the_border_chunks_of_a_partition_that_nothing_subdivides(root):
    values = noise(100_003, "float32")
    finish(begin(root, [{"w": part(values, n, 3)} for n in range(3)]))
    assert_same(checkpoint.restore(root)["w"], values)
    assert sum(1 for _ in af.stores.open_store(root).walk()) < 30
    for folder in Path(root).glob("data/1/*/w"):
        assert_same(by_tensorstore(folder), values)


def test_replicas_are_written_once_and_spread_over_the_hosts(monkeypatch):
    written, write = [], Parameter.write
    monkeypatch.setattr(
        Parameter, "write", lambda self, box, values: written.append(values[0]) or write(self, box, values)
    )
    finish(begin("c", [[np.full(10, rank) for _ in range(6)] for rank in range(3)]))
    assert Counter(written) == {0: 2, 1: 2, 2: 2}


def test_a_missing_rank_is_named_and_the_next_attempt_takes_nothing_from_this_one():
    def attempt(value, ranks, timeout):
        return begin("c", {n: part(np.full(9, value), n, 3) for n in ranks}, 3, timeout=timeout)

    all_fail(attempt(1, [0, 2], 0.5), TimeoutError, "rank 1 did not begin")
    all_fail(attempt(2, [1], 0.2), af.ArrayflowError, "rank 0 did not begin")
    assert checkpoint.steps("c") == []
    early = attempt(3, [1, 2], 30)
    time.sleep(0.1)
    finish(early + attempt(3, [0], 30))
    assert checkpoint.restore("c").tolist() == [3] * 9
    assert len(list(Path("c/data/1").iterdir())) == 1


def test_a_rank_that_fails_or_hangs_while_writing_stops_all(monkeypatch):
    write, gate = Parameter.write, threading.Event()
    trees = [part(counting(4), n, 2) for n in range(2)]
    monkeypatch.setattr(
        Parameter, "write", lambda self, box, values: 1 / 0 if box.start[0] else write(self, box, values)
    )
    first, second = begin("c", trees)
    all_fail([first], af.ConflictError, "rank 1 gave up the save: division")
    all_fail([second], ZeroDivisionError, "division")
    monkeypatch.setattr(
        Parameter, "write", lambda self, box, values: (not box.start[0] or gate.wait()) and write(self, box, values)
    )
    first, second = begin("c", trees, timeout=1)
    try:
        all_fail([first], TimeoutError, "rank 1 did not finish")
    finally:
        gate.set()
    all_fail([second], TimeoutError, "rank 1 did not finish")
    assert checkpoint.steps("c") == []


def test_a_save_that_is_overtaken_never_publishes(monkeypatch):
    write, reached, gate = Parameter.write, threading.Event(), threading.Event()
    monkeypatch.setattr(
        Parameter,
        "write",
        lambda self, box, values: (values[0] or reached.set() or gate.wait()) and write(self, box, values),
    )
    slow = checkpoint.save("c", np.zeros(4), 1)
    try:
        reached.wait()
        checkpoint.pending._last.clear()  # As another process would have it.
        checkpoint.save("c", np.ones(4), 1).result()
    finally:
        gate.set()
    all_fail([slow], af.ConflictError, "taken over")
    assert checkpoint.restore("c").all()


def test_a_living_rank_of_an_earlier_start_is_kept_out():
    old = begin("c", {1: part(np.zeros(4), 1, 2)}, 2, attempt=0, timeout=30)
    checkpoint.pending._last.clear()
    finish(begin("c", [part(np.ones(4), n, 2) for n in range(2)], attempt=1))
    all_fail(old, af.ExistsError, "already")
    assert checkpoint.restore("c").all()


@pytest.mark.parametrize(
    ("trees", "message"),
    [
        ([{"w": np.ones(2)}, {"w": np.ones(3)}], r"'w' is float64 \(2,\) on rank 0"),
        ([{"rate": 1}, {"rate": 2}], "'rate' differs between ranks 0 and 1"),
        ([{"w": part(np.ones(9), n, 3)} for n in (0, 2)], r"no rank holds \[3:6\] of 'w'"),
    ],
)
def test_trees_that_do_not_fit_together_fail_on_every_rank(trees, message):
    all_fail(begin("c", trees), af.ConfigError, message)
    assert checkpoint.steps("c") == []


def test_ranks_that_start_before_rank_0_are_not_misled_by_a_dead_save():
    dead = Folder(af.stores.open_store("c"))
    dead.replace(dead.record(1), "saving", "0" * 32, world=3, attempt=None)
    dead.home(1, "0" * 32).put("_ranks/offer/2.json", b"{}", expect="")
    pendings = []
    for rank in (1, 2, 0):
        pendings += begin("c", {rank: part(counting(6), rank, 3)}, 3, timeout=30)
        time.sleep(0.2)
    finish(pendings)
    assert_same(checkpoint.restore("c"), counting(6))


def test_ranks_that_disagree_on_the_world_both_say_so():
    all_fail(
        begin("c", {0: 0}, 2, timeout=30) + begin("c", {1: 0}, 3, timeout=30), af.ConfigError, "world=3 here, but 2"
    )


@pytest.mark.on("gcs")
def test_a_save_that_is_under_way_at_exit_can_still_look_up_names(place):
    options = {**place.options, "endpoint_url": place.server.url.replace("127.0.0.1", "localhost")}
    python("-c", f"import arrayflow as af; af.checkpoint.save({place.url!r}, [1], 2, storage_options={options!r})")
    assert checkpoint.restore(place.url) == [1]
