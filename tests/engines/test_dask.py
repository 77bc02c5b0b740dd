import itertools
import os
import threading
import time
from pathlib import Path

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
import xarray as xr
from dask.utils import key_split
from hypothesis import given
from hypothesis import strategies as st

import arrayflow as af
import arrayflow.dask
from arrayflow.dask import store
from tests.datasets import weather
from tests.support import assert_same, boxes, counting, fresh, read_by_all, shapes, sizes, storage, stored


def test_to_dask_has_the_arrays_values_and_chunks(dask_client):
    values = counting(10, 12)
    array = stored(values, 4, dims="yx")
    assert array[1:, ::-1].to_dask().chunks == ((3, 4, 2), (4, 4, 4))
    assert array.to_dask({"x": -1, "y": 5}).chunks == ((5, 5), (12,))
    assert_same(
        dask_client.compute(array[1:, ::-1].to_dask()[2:, [5, 0]] * 2).result(), values[1:, ::-1][2:, [5, 0]] * 2
    )
    assert (array[3, 3].to_dask().compute(), array[:0].to_dask().compute().shape) == (values[3, 3], (0, 12))
    with pytest.raises(af.ConfigError, match="chunks='auto'"):
        af.create("huge.zarr", (10**6, 10**6), dtype="u1", chunks=100).to_dask()


def test_the_token_changes_when_the_arrays_identity_does():
    array, twin = (stored(counting(4, 4), 2, url) for url in ("a.zarr", "b.zarr"))
    assert dask.base.tokenize(array.to_dask()) == dask.base.tokenize(af.open(os.path.abspath("a.zarr")).to_dask())
    np.save("a.npy", counting(4, 4))
    views = [array, twin, array.T, array[::-1], array[:2], array[2:], array.astype("f4"), af.open("a.npy")]
    views += [array.downsampled(2, method) for method in ("min", "max")]
    views += [af.virtual(lambda box, n=n: n, 4, "u1") for n in (1, 2)]
    names = [view.to_dask().name for view in views]
    np.save("a.npy", counting(4, 4) + 1)
    names.append(af.open("a.npy").to_dask().name)
    names.append(stored(counting(4, 4), 2, "a.zarr", overwrite=True).to_dask().name)
    names.append(af.open("a.zarr", "r+").resize((4, 6)).to_dask().name)
    assert len(set(names)) == len(names)


@given(st.data(), shapes(fewest=0, side=10))
def test_store_writes_each_object_once_whatever_the_chunks(monkeypatch, data, shape):
    monkeypatch.setattr(arrayflow.dask, "_BLOCK_BYTES", data.draw(st.sampled_from([1, 2**27])))
    expected, region = np.asarray(-counting(*shape)), data.draw(boxes(shape))
    target = stored(expected, **data.draw(storage(len(shape))))
    values = counting(*expected[region].shape)
    written, write = [], af.Array.write
    with monkeypatch.context() as patch:
        patch.setattr(af.Array, "write", lambda part, block: (written.append(part.box), write(part, block)))
        store(da.from_array(values, data.draw(sizes(len(shape), 1, 5))), target, region=region or None)
    expected[region] = values
    assert_same(read_by_all(target.url), expected)
    objects = [box.coarsen(target.shards or target.chunks) for box in written]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(objects, 2))


def test_stores_that_share_objects_keep_their_parts_on_a_cluster(dask_client):
    target, x = stored(np.full(15, -1), 3), da.arange(1, 13, chunks=2)
    writes = [
        store(x[:6], target, region=slice(1, 7), compute=False),
        store(x[6:], target.url, region=slice(7, 13), compute=False),
    ]
    writes += [store(x, url, compute=False, chunks=5, format="zarr2") for url in ("one.zarr", "two.zarr")]
    assert (target.read() == -1).all()
    assert dask_client.gather(dask_client.compute(writes)) == [None] * 4
    assert read_by_all(target.url).tolist() == [-1, *range(1, 13), -1, -1]
    assert read_by_all("one.zarr").tolist() == read_by_all("two.zarr").tolist() == list(range(1, 13))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones(4), "takes a dask array"),
        (da.ones(5), "give a region"),
        (da.ones(4)[da.ones(4) > 0], "compute_chunk_sizes"),
        (da.full(4, 0.5), "0.5 would change"),
        (da.ma.masked_equal(da.arange(4), 1), "masked"),
        (da.ones(4).map_blocks(lambda block: block[:1], dtype=float), "declares a chunk"),
    ],
)
def test_store_refuses_what_would_be_stored_wrongly(x, message):
    target = stored(counting(4), 4)
    with pytest.raises(af.ConfigError, match=message):
        store(x, target)
    assert_same(target.read(), counting(4))


def test_the_dashboard_gets_readable_names():
    labels = af.plan.segment(stored(counting(8, 8), 2, "scan.zarr"), fresh())
    graphs = [
        labels.to_dask(),
        af.plan.copy(weather(), fresh()).to_dask(),
        af.open("scan.zarr").to_dask(),
        store(af.open("scan.zarr").to_dask(), "b.zarr", compute=False),
    ]
    names = {key_split(key) for graph in graphs for key in graph.dask}
    names |= {name.partition("-")[0] for name in names}
    assert {"segment_label", "segment_write", "copy", "read_scan_zarr", "write_b_zarr"} <= names


@pytest.mark.long
def test_workers_may_join_and_leave_during_a_run():
    def signed(block, folder=Path.cwd()):  # noqa: B008
        (folder / f"worker-{os.getpid()}").touch()
        while len(list(folder.glob("worker-*"))) < 2 and block[0] > 4:
            time.sleep(0.05)
        return block + 1

    plan = af.plan.copy(af.plan.map_blocks(signed, stored(counting(64), 1), "b.zarr"), "c.zarr")
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        distributed.LocalCluster(n_workers=1, **settings) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        (first,) = cluster.workers

        def replace_the_worker():
            while not list(Path().glob("worker-*")):
                time.sleep(0.05)
            cluster.scale(2)
            while len(list(Path().glob("worker-*"))) < 2:
                time.sleep(0.05)
            cluster.sync(cluster.scale_down, [first])

        (thread := threading.Thread(target=replace_the_worker, daemon=True)).start()
        plan.run("dask", client=client)
        thread.join()
    assert_same(read_by_all("c.zarr"), counting(64) + 1)


def test_store_never_overwrites_what_its_array_reads():
    source = stored(counting(8), 2, "a.zarr")
    for target, options in ((source, {}), ("a.zarr", {"overwrite": True, "chunks": 3})):
        with pytest.raises(af.ConfigError, match="overwrite under it"):
            store(source.to_dask()[::-1] + 1, target, **options)
    store(source[:4].to_dask(), source, region=slice(4, 8))
    assert read_by_all("a.zarr").tolist() == [1, 2, 3, 4] * 2


READS = {
    "optimized": lambda array: dask.optimize(array.to_dask()[::-1])[0],
    "optimized twice": lambda array: dask.optimize(dask.optimize(array.to_dask() + 1)[0][::-1] * 2)[0],
    "one block, fused": lambda array: dask.optimize(array.to_dask(-1)[::-1] + 1)[0],
    "through delayed blocks": lambda array: da.concatenate(
        [da.from_delayed(block, (2,), "int32") for block in array.to_dask()[::-1].to_delayed()]
    ),
    "from_array": lambda array: da.from_array(array, 2, name=False)[::-1],
    "inlined": lambda array: da.from_array(array, 2, name=False, inline_array=True)[::-1],
    "a delayed method": lambda array: da.from_delayed(dask.delayed(array[::-1].read)(), (8,), "int32"),
    "xarray": lambda array: xr.open_dataarray(array.url, engine="arrayflow", chunks={}).data[::-1],
}


@pytest.mark.parametrize("way", READS)
def test_store_finds_what_its_array_reads_in_any_graph(way):
    source = stored(counting(8), 2, "a.zarr", dims="x")
    for target, options in ((source, {}), ("a.zarr", {"overwrite": True})):
        with pytest.raises(af.ConfigError, match="overwrite under it"):
            store(READS[way](source), target, **options)
    assert_same(read_by_all("a.zarr"), counting(8))


def test_store_ignores_tasks_that_its_array_does_not_need():
    source, target = stored(counting(8), 2), stored(-counting(8), 2)
    store(dask.optimize(source.to_dask(), target.to_dask())[0], target)
    assert_same(target.read(), counting(8))


def test_store_warns_when_a_function_holds_its_target():
    target = stored(counting(8), 2)
    x = da.ones(8, dtype="int32", chunks=2).map_blocks(lambda block: block * target.shape[0], dtype="int32")
    with pytest.warns(UserWarning, match="may read it while this overwrites it"):
        store(x, target)
    assert target.read().tolist() == [8] * 8


@pytest.mark.long
def test_our_own_workers_print_no_traceback_for_a_heartbeat_that_is_cut_short(capfd):
    def cut_a_heartbeat(block):
        worker, failed = distributed.get_worker(), threading.Event()

        async def closed():
            del worker.get_metrics
            worker.loop.add_callback(failed.set)
            raise distributed.comm.CommClosedError("Stream is closed")

        worker.get_metrics = closed
        return block + failed.wait(60)

    af.plan.map_blocks(cut_a_heartbeat, np.zeros(1, "u1"), "out", dtype="u1").run(engine="dask", workers=1)
    assert af.open("out").read().tolist() == [1]
    assert "Traceback" not in capfd.readouterr().err
