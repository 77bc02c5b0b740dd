import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numcodecs

from arrayflow.formats import libzstd
from arrayflow.formats.bytecodecs import Zstd
from arrayflow.stores.lanes import cores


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
