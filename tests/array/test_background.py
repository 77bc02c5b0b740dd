import asyncio
import gc
import threading

import numpy as np
import pytest

import arrayflow as af
from arrayflow.array import background
from arrayflow.array.stored import StoredVolume
from tests.support import assert_same, counting, python, stored


@pytest.fixture
def gate(monkeypatch):
    """Writes wait until it is set."""
    gate, write = threading.Event(), StoredVolume.write
    monkeypatch.setattr(StoredVolume, "write", lambda *arguments: gate.wait() and write(*arguments))
    yield gate
    gate.set()


def test_futures_work_in_a_running_loop(root):
    array = af.create(root, (6, 4), dtype="int32", chunks=4)

    async def main():
        await asyncio.gather(*(array[n].write_async(row) for n, row in enumerate(counting(6, 4))))
        assert_same(array[::2].read_async().result(), counting(6, 4)[::2])
        return await array.read_async()

    assert_same(asyncio.run(main()), counting(6, 4))


def test_the_buffer_is_free_at_once_and_overlapping_calls_keep_their_order(gate):
    array, buffer = af.create("a", (4,), dtype="int32", chunks=2), np.zeros(2, "int32")
    futures = []
    for n in range(60):
        buffer[:] = n
        futures.append(array[n % 3 : n % 3 + 2].write_async(buffer))
    buffer[:], after = -1, array.read_async()
    with pytest.raises(TimeoutError):
        after.result(0.05)
    assert futures[-1].cancel()
    gate.set()
    assert after.result().tolist() == [57, 58, 58, 56]


def test_the_bytes_in_flight_are_bounded(gate, monkeypatch):
    monkeypatch.setattr(background, "MOST_BYTES", 100)
    array, futures = af.create("a", (5, 10), dtype="int32", chunks=(1, 10)), []
    writer = threading.Thread(target=lambda: [futures.append(array[n].write_async(counting(10))) for n in range(5)])
    writer.start()
    writer.join(0.5)
    assert len(futures) <= 2
    gate.set()
    writer.join()
    assert array.write_async(counting(5, 10)).result() is None


def test_errors_reach_the_caller_or_the_log(caplog):
    array = stored(counting(4), url="a")
    with pytest.raises(af.ConfigError, match="broadcast"):
        array.write_async(counting(3))
    af.create("a", (4,), dtype="uint8", overwrite=True)

    async def main():
        await array.read_async()

    with pytest.raises(af.ConflictError):
        asyncio.run(main())
    gc.collect()
    assert "nobody asked" not in caplog.text
    done = python("-c", "import arrayflow as af, shutil; a = af.open('a', 'r+'); shutil.rmtree('a'); a.write_async(1)")
    assert "nobody asked for its result: there is no array" in done.stderr


def test_writes_finish_before_python_exits():
    stored(counting(40), 1, "a")
    python("-c", "import arrayflow as af; a = af.open('a', 'r+'); [a[n:].write_async(n) for n in range(0, 40, 10)]")
    assert af.open("a")[::10].read().tolist() == [0, 10, 20, 30]


def test_callbacks_may_write_and_asyncio_may_wait(monkeypatch):
    monkeypatch.setattr(background, "MOST_WRITES", 2)
    ready, written = threading.Event(), threading.Semaphore(0)
    source = af.virtual(lambda box: ready.wait() and 1, (80,), "uint8", 1, version=1)
    target = af.create("a", (80,), dtype="uint8", chunks=1, durable=False)
    for n in range(80):
        source[n].read_async().add_done_callback(
            lambda read, n=n: target[n].write_async(read.result()).add_done_callback(lambda _: written.release())
        )

    async def main():
        futures = [source[0].read_async()]
        early, _ = await asyncio.wait(futures, timeout=0.01)
        ready.set()
        return len(early), len((await asyncio.wait(futures))[0])

    assert asyncio.run(main()) == (0, 1)
    assert all(written.acquire(timeout=60) for _ in range(80))
    assert target.read().all()


def test_an_array_is_copied_after_the_writes_to_it(gate):
    source, target = (af.create(name, (2,), dtype="uint8") for name in "ab")
    source.write_async(7)
    threading.Timer(0.1, gate.set).start()
    target.write_async(source).result()
    assert target.read().tolist() == [7, 7]
