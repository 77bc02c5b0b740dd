"""Many processes that write interleaved elements of one stored object."""

import pytest

import arrayflow as af
from tests.support import assert_same, counting, python, race

READY = "import sys; rank = int(sys.argv[1]); print(flush=True); sys.stdin.readline()\n"
OURS = f"""import arrayflow as af; array = af.open("a.zarr", "r+", durable=False); {READY}
for i in range(rank, len(array), 8): array[i] = i + 1
"""
THEIRS = f"""import tensorstore as ts
array = ts.open({{"driver": "zarr3", "kvstore": {{"driver": "file", "path": "a.zarr"}}}}).result(); {READY}
for i in range(rank, 400, 8): array[i] = i + 1
"""


# Forked once the clients are imported, which takes far longer than the race.
FORKED = """import multiprocessing, arrayflow as af
array = af.open(%r, "r+", durable=False, storage_options=%r)
forks = multiprocessing.get_context("fork"); start = forks.Barrier(8)
def write(rank):
    array[0].read(); start.wait()
    for i in range(rank, len(array), 8): array[i] = i + 1
racers = [forks.Process(target=write, args=(rank,)) for rank in range(8)]
for racer in racers: racer.start()
for racer in racers: racer.join(); assert racer.exitcode == 0
"""
storages = pytest.mark.parametrize("storage", [{"chunks": 400}, {"chunks": 20, "shards": 400}], ids=["chunk", "shard"])


@storages
@pytest.mark.on("local", "gcs", "minio")
def test_eight_processes_lose_nothing(place, storage):
    size = 120 if place.server else 400
    array = af.create(place.url, size, dtype="int32", compression=None, **storage)
    python("-c", FORKED % (place.url, place.options))
    assert_same(array.read(), counting(size))
    assert not place.server or any(request.status == 412 for request in place.server.log)


@pytest.mark.long
@storages
def test_nor_do_tensorstore_processes_among_them(storage):
    array = af.create("a.zarr", 400, dtype="int32", compression=None, **storage)
    assert race([THEIRS, OURS] * 4) == [0] * 8
    assert_same(array.read(), counting(400))
