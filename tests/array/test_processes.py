"""Many processes that write interleaved elements of one stored object."""

import pytest

import arrayflow as af
from tests.support import assert_same, counting, race

READY = "import sys; rank = int(sys.argv[1]); print(flush=True); sys.stdin.readline()\n"
OURS = f"""import arrayflow as af; array = af.open("a.zarr", "r+", durable=False); {READY}
for i in range(rank, 400, 8): array[i] = i + 1
"""
THEIRS = f"""import tensorstore as ts
array = ts.open({{"driver": "zarr3", "kvstore": {{"driver": "file", "path": "a.zarr"}}}}).result(); {READY}
for i in range(rank, 400, 8): array[i] = i + 1
"""


@pytest.mark.parametrize("storage", [{"chunks": 400}, {"chunks": 20, "shards": 400}], ids=["chunk", "shard"])
@pytest.mark.parametrize("tensorstores", [0, 4])
def test_eight_processes_lose_nothing(storage, tensorstores):
    array = af.create("a.zarr", 400, dtype="int32", compression=None, **storage)
    codes = [THEIRS] * tensorstores + [OURS] * (8 - tensorstores)
    assert race(codes) == [0] * 8
    assert_same(array.read(), counting(400))
