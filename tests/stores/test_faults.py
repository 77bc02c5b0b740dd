"""Real gcsfs, s3fs and aiohttp against servers that misbehave."""

import math
import shutil
import socket
import threading
from pathlib import Path

import aiohttp
import numpy as np
import pytest

import arrayflow as af
from arrayflow.stores import ABSENT, open_store, retry
from tests.servers import Place, Server, Web
from tests.support import assert_same, counting, stored

on = pytest.mark.on
pytestmark = on("gcs", "moto")
readable = on("gcs", "moto", "http")
CHUNK = r"(?<!applied)/c/\d+$"
PASSING = [408, 429, 499, 500, 502, 503, "reset", "drop", "cut"]


@pytest.fixture
def source(place):
    """Where 1 to 64 are served, in chunks of 2."""
    stored(counting(64), 2, f"{place.url}/a")
    if place.server:
        place.server.reset()
        yield Place(place.kind, f"{place.url}/a", place.options, place.server)
    else:
        with Server(Web(".")) as server:
            yield Place("http", f"{server.url}/store/a", {}, server)


@readable
@pytest.mark.parametrize("fault", PASSING)
def test_reads_outlast_a_passing_fault(source, fault):
    source.server.inject(fault, "read", "zarr.json", times=2)
    source.server.inject(fault, "read", CHUNK, times=3)
    assert_same(af.open(source.url)[:4].read(), counting(4))
    assert source.server.faults == [fault] * 5


@pytest.mark.parametrize("fault", PASSING)
def test_every_request_of_a_plan_outlasts_a_fault(place, fault):
    array, failed = stored(counting(4), 2, f"{place.url}/a"), set()

    def every_other(request):
        failed.symmetric_difference_update([(request.action, request.name)])
        return fault if (request.action, request.name) in failed else None

    place.server.choose = every_other
    plan = af.plan.map_blocks(np.negative, array, f"{place.url}/b", block=4)
    report = plan.run()
    assert (report.tasks_run, report.objects_written, report.conflicts) == (1, 2, 0)
    assert report.retries or fault in ("reset", "drop")  # aiohttp resends some of those by itself.
    assert_same(plan.output.read(), -counting(4))


@readable
def test_a_reply_that_takes_too_long_is_asked_for_again(source):
    timeout = aiohttp.ClientTimeout(sock_read=0.5)
    impatient = {
        "gcs": {"requests_timeout": timeout},
        "moto": {"config_kwargs": {"read_timeout": 0.5}},
        "http": {"client_kwargs": {"timeout": timeout}},
    }[source.kind]
    array, over = af.open(source.url, storage_options=impatient), threading.Event()
    source.server.inject(lambda _: over.wait(60) and None, "read", CHUNK)
    source.server.inject("slow", "read", CHUNK)
    try:
        assert array[:2].read().tolist() == [1, 2]
    finally:
        over.set()
    assert len(source.server.faults) == 2


@readable
@pytest.mark.parametrize(("fault", "tries"), [(403, 1), (401, 1), (503, 8), ("cut", 8)])
def test_a_failed_read_is_an_error_and_never_fill(source, brief_retries, fault, tries):
    """Case 16."""
    source.server.inject(fault, "read", "/c/1$", times=math.inf)
    shown = "" if fault == "cut" else "ExpiredToken" if (fault, source.kind) == (401, "moto") else fault
    tries = 8 if fault == 401 and source.kind != "http" else tries  # A bucket may take a renewed token.
    with pytest.raises(af.StoreError, match=f"cannot read {source.url}/c/1: .*{shown}"):
        af.open(source.url).read()
    assert len(source.server.faults) == tries

    plan = af.plan.copy(source.url, "b.zarr", block=16)
    with pytest.raises(af.TaskError, match=r"1 task failed.*\n.*\[0:16\].*/c/1") as failure:
        plan.run(retries=1)
    assert isinstance(failure.value.__cause__, af.StoreError)
    assert len(source.server.faults) == tries + (1 if tries == 1 else 3 * tries)
    source.server.reset()
    assert (plan.status(), plan.run().tasks_run) == (af.Status(done=3, stale=0, missing=1), 1)
    assert_same(plan.output.read(), counting(64))


@readable
def test_a_task_outlasts_an_outage_that_its_request_does_not(source, brief_retries):
    source.server.inject(503, "read", "/c/1$", times=10)
    assert af.plan.copy(source.url, "b.zarr", block=64).run().retries == 10
    assert_same(af.open("b.zarr").read(), counting(64))


@on("gcs")
def test_only_the_first_request_waits_out_an_outage(source, monkeypatch):
    array, clock = af.open(source.url), iter(range(10**6))
    monkeypatch.setattr(retry, "POLICY", retry.Backoff(first=0, deadline=100))
    for module in ("retry", "connection"):
        monkeypatch.setattr(f"arrayflow.stores.{module}.time", Clock(clock))
    source.server.inject(503, "read", CHUNK, times=math.inf)
    tries = []
    for _ in range(2):
        with pytest.raises(af.StoreError, match="ARRAYFLOW_RETRY_SECONDS"):
            array[0].read()
        tries.append(len(source.server.faults) - sum(tries))
    assert tries[0] > 50
    assert tries[1] == 8


class Clock:
    """Each look at it takes a second."""

    def __init__(self, ticks):
        self.monotonic, self.sleep = lambda: next(ticks), lambda _: None


@on("gcs")
def test_a_refusal_does_not_wait_for_requests_that_are_being_retried(source, monkeypatch):
    monkeypatch.setattr(retry, "POLICY", retry.Backoff(longest=0.01, deadline=10**6))
    source.server.inject(403, "read", "/c/9$")
    source.server.inject(503, "read", CHUNK, times=math.inf)
    with pytest.raises(af.StoreError, match="403"):
        af.open(source.url).read()


@pytest.mark.parametrize("url", ["gs://bucket/a", "s3://bucket/a", "http"])
def test_an_address_where_nothing_listens_is_not_waited_for(url):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{unused.getsockname()[1]}"
        login = {"gs": {"endpoint_url": address, "token": "anon"}, "s3": {"endpoint_url": address, "anon": True}}
        with pytest.raises(af.StoreError, match=r"after 8 tries.*check the address"):
            af.open(url.replace("http", address), storage_options=login)


@on("gcs")
@pytest.mark.parametrize("fault", [499, lambda _: (503, {}, b'{"error": {"message": "invalid state"}}')])
def test_failures_that_gcsfs_misreads_are_retried(place, fault):
    array = stored([7, 7], 2, place.url)
    place.server.inject(fault, "delete")
    array[...] = 0
    assert array.read().tolist() == [0, 0]


@on("local")
@pytest.mark.parametrize("way", ["simplecache", "zip", "whole", "range"])
def test_a_failure_behind_another_file_system_is_never_fill(root, brief_retries, way):
    stored(counting(4), 2, "a", compression=None)
    shutil.make_archive("a", "zip", ".", "a")
    with Server(Web(".")) as server:
        span = [0, 8] if way == "range" else []
        references = {f"a/c/{n}": [f"{server.url}/a/c/{n}", *span] for n in (0, 1)}
        options = {"fo": {"a/zarr.json": Path("a/zarr.json").read_text(), **references}, "remote_protocol": "http"}
        url = {"simplecache": f"simplecache::{server.url}/a", "zip": f"zip://a::{server.url}/a.zip"}.get(way)

        def read():
            return af.open(url or "reference://a", storage_options=None if url else options).read()

        for status in (403, 503, *([] if way == "simplecache" else [404])):
            server.inject(status, name="c/1|zip$", times=math.inf)
            with pytest.raises(af.StoreError):
                read()
            server.reset()
        server.inject(503, name="c/1|zip$", times=2)
        assert_same(read(), counting(4))


@on("gcs")
def test_an_overwrite_that_stops_half_way_leaves_no_array_with_holes(place):
    af.plan.pyramid(counting(4, 4), place.url, levels=2, chunks=1).run()
    place.server.inject(403, "delete", "/0/c/3/3")
    with pytest.raises(af.StoreError):
        af.create(place.url, 2, dtype="uint8", overwrite=True)
    place.server.settle()
    order = [request.name.partition("/")[2] for request in place.server.requests("delete", r"/c/|/\d/zarr.json$")]
    assert order[:2] == ["0/zarr.json", "1/zarr.json"]


def test_a_denied_write_fails_at_once(place):
    array = stored(counting(2), 2, place.url)
    place.server.inject(403, "write", times=math.inf)
    with pytest.raises(af.StoreError, match=r"cannot write .*403"):
        array[0] = 5
    assert len(place.server.faults) == 1


@on("gcs")
def test_an_outage_does_not_cost_a_level_its_coordinates(place, brief_retries):
    af.plan.pyramid(counting(4, 4), place.url, levels=2).run()
    place.server.inject(503, "read", r"^\w+/zarr.json", times=math.inf)
    with pytest.raises(af.StoreError, match="503"):
        af.open(f"{place.url}/1")


@on("gcs", "moto", "minio")
@pytest.mark.parametrize("how", ["update", "plan"])
@pytest.mark.parametrize("rival", [False, True])
def test_an_own_write_is_not_taken_for_a_conflict(place, how, rival):
    """Case 6. A rival that follows at once leaves no trace of our write but its marker."""
    array = stored(np.zeros(4, "int32"), 4, place.url)

    def apply_then_drop(do):
        do()
        if rival:
            array[3].update(lambda value: value + 10)

    place.server.inject(apply_then_drop, "write", CHUNK)
    if how == "update":
        array.update(lambda part: part + 1)
    else:
        af.plan.map_blocks(lambda block: block + 1, place.url, place.url).run()
    assert 412 in [request.status for request in place.server.requests("write", CHUNK)]
    assert array.read().tolist() == [1, 1, 1, 1 + 10 * rival]


def test_creating_tells_a_lost_reply_from_a_rival(place):
    place.server.inject("drop", "write", "zarr.json")
    af.create(f"{place.url}/a", 4, dtype="uint8")
    place.server.inject(lambda do: (af.create(f"{place.url}/b", 4, dtype="uint8"), do())[1], "write", "zarr.json")
    with pytest.raises(af.ExistsError):
        af.create(f"{place.url}/b", 4, dtype="uint8")


@on("moto")
def test_a_409_does_not_mean_that_the_object_exists(place):
    place.server.inject(409, "write")
    store = open_store(place.url)
    assert store.put("k", b"x", expect=ABSENT) == store.head("k").version


@on("moto", "minio")
def test_s3_stores_fill_where_it_cannot_trust_a_delete(place):
    array = stored([1, 0], 2, place.url)
    place.server.inject(lambda do: (array[1].write(7), do())[1], "write|delete", CHUNK)
    array[0] = 0
    assert array.read().tolist() == [0, 7]
    array[1] = 0
    assert (array.read().tolist(), place.server.requests("delete")) == ([0, 0], [])


@on("minio")
def test_an_update_that_keeps_its_bytes_does_not_hide_behind_the_same_etag(place):
    array = stored([5, 5], 2, place.url)

    def clip(part):
        return np.minimum(part, 5)

    def clip_meanwhile(do):
        place.server.inject(403, "write", "applied")  # It dies before its marker.
        with pytest.raises(af.StoreError):
            array.update(clip, token="clip")
        return do()

    place.server.inject(clip_meanwhile, "write", CHUNK)
    array[0] = 9
    assert len(place.server.requests("write", CHUNK)) == 2  # the first values and the 9, and no tag between them
    array.update(clip, token="clip")
    array[1] = 8
    array.update(clip, token="clip")
    assert array.read().tolist() == [5, 8]


@on("gcs")
def test_metadata_is_written_once_and_a_429_is_retried(place):
    """Case 5."""
    place.server.inject(429, "write", "zarr.json", times=2)
    assert af.plan.copy(stored(counting(64), 1), place.url, block=1).run().tasks_run == 64
    assert [request.status for request in place.server.requests("write", "zarr.json")] == [429, 429, 200]


def gathered(server, action, count):
    """Hold the next requests for chunks until `count` of them are in flight together."""
    barrier = threading.Barrier(count)
    server.inject(lambda do: (barrier.wait(60), do())[1], action, CHUNK, times=count)
    return barrier


@readable
def test_many_requests_are_in_flight(source):
    uses = [("read", lambda: af.open(source.url).read())]
    if source.kind != "http":
        uses.append(("write", lambda: af.open(source.url, "r+").write(7)))
        uses.append(("write", lambda: af.open(source.url, "r+").update(np.negative)))
        uses.append(("write", lambda: af.plan.copy(source.url, f"{source.url}2", block=64).run()))
    for action, use in uses:
        barrier = gathered(source.server, action, 32)
        use()
        assert not barrier.broken
    assert len(source.server.faults) == 32 * len(uses)


@on("gcs")
def test_so_are_many_small_tasks(source):
    barrier = gathered(source.server, "read", 16)
    assert af.plan.copy(source.url, "b.zarr").run().tasks_run == 32
    assert not barrier.broken


@pytest.mark.parametrize("value", ["soon", "-1", "inf"])
def test_a_wrong_retry_setting(monkeypatch, value):
    monkeypatch.setenv("ARRAYFLOW_RETRY_SECONDS", value)
    with pytest.raises(af.ConfigError, match="not a number of seconds"):
        list(retry.attempts())
