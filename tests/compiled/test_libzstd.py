import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numcodecs
import numpy as np
import pytest

from arrayflow import compiled
from arrayflow.compiled import libzstd
from arrayflow.formats.bytecodecs import Zstd
from arrayflow.system import cores
from tests.support import python


def test_each_core_compresses_one_large_chunk_at_a_time_and_a_forked_child_waits_for_none(monkeypatch):
    data, parent, frame = bytes(2**20), os.getpid(), libzstd._frame
    entered, may_end = threading.Semaphore(0), threading.Event()

    def held(*arguments):
        if os.getpid() == parent:
            entered.release()
            may_end.wait()
        return frame(*arguments)

    monkeypatch.setattr(libzstd, "_frame", held)
    with ThreadPoolExecutor(cores() + 2) as pool:
        try:
            frames = pool.map(Zstd(1, False).encode, [data] * (cores() + 2))
            assert all(entered.acquire(timeout=60) for _ in range(cores()))
            assert not entered.acquire(timeout=0.1)
            if not (child := os.fork()):
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(20)
                    encoded = ThreadPoolExecutor(1).submit(Zstd(1, False).encode, data).result()
                    os._exit(numcodecs.zstd.decompress(encoded) != data)
                finally:
                    os._exit(2)
        finally:
            may_end.set()
    assert os.waitpid(child, 0)[1] == 0
    assert [numcodecs.zstd.decompress(each) == data for each in frames] == [True] * (cores() + 2)


def test_a_signal_handler_can_wait_for_a_write_while_the_main_thread_is_compressing(monkeypatch):
    data, frame, frames = bytes(2**20), libzstd._frame, []

    def interrupted(*arguments):
        if threading.current_thread() is threading.main_thread():
            frames.append(pool.submit(Zstd(1, False).encode, data).result(timeout=20))
        return frame(*arguments)

    monkeypatch.setattr(libzstd, "cores", lambda: 1)
    monkeypatch.setattr(libzstd, "_frame", interrupted)
    with ThreadPoolExecutor(1) as pool:
        frames.append(Zstd(1, False).encode(data))
    assert [numcodecs.zstd.decompress(each) == data for each in frames] == [True, True]


def test_the_turns_follow_the_cores_that_the_process_has_now(monkeypatch):
    data, frame, count = bytes(2**20), libzstd._frame, cores() + 3
    together = threading.Barrier(count, timeout=20)

    def held(*arguments):
        together.wait()
        return frame(*arguments)

    with ThreadPoolExecutor(count) as pool:
        first = bytes(pool.submit(Zstd(1, False).encode, data).result())
        monkeypatch.setattr(libzstd, "cores", lambda: count)
        monkeypatch.setattr(libzstd, "_frame", held)
        assert [bytes(each) for each in pool.map(Zstd(1, False).encode, [data] * count)] == [first] * count


@pytest.mark.parametrize(("level", "checksum"), [(1, False), (-5, True), (7, True)])
@pytest.mark.parametrize("highest", [1, 9, 256])
def test_python_and_the_compiled_loop_store_the_bytes_of_numcodecs(highest, level, checksum, compiled_loops):
    chunks = np.random.default_rng(0).integers(0, highest, (2, 70_001), "u1")
    expected = [numcodecs.zstd.compress(chunk, level, checksum) for chunk in chunks]
    assert [bytes(libzstd.compress(chunk.data, level, checksum)) for chunk in chunks] == expected
    assert list(map(bytes, compiled.loops.memory.compress(chunks, [True, True], level, checksum))) == expected


def test_a_large_chunk_is_compressed_without_loading_numba():
    program = "import sys, arrayflow.compiled.libzstd as z; z.compress(bytes(2**20), 1, False); print(*sys.modules)"
    assert {"numba", "numcodecs"} & set(python("-c", program).stdout.split()) == {"numcodecs"}


def test_the_loops_in_memory_are_left_out_if_numcodecs_does_not_export_zstd():
    program = "import arrayflow.compiled.libzstd as z, arrayflow.compiled as c; z.load = lambda: None; print(c.load())"
    assert "memory=None" in python("-c", program).stdout
