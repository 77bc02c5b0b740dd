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
                    os._exit(numcodecs.zstd.decompress(Zstd(1, False).encode(data)) != data)
                finally:
                    os._exit(2)
        finally:
            may_end.set()
    assert os.waitpid(child, 0)[1] == 0
    assert [numcodecs.zstd.decompress(each) == data for each in frames] == [True] * (cores() + 2)
