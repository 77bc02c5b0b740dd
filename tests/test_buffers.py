import os
import threading
import tracemalloc

import numpy as np
import pytest

from arrayflow.buffers import PAGE, aligned, borrow, reusing


def test_memory_comes_back_only_when_its_last_view_is_gone():
    shape = (777, 1001)
    first = borrow(shape, "uint16")
    first[...], address = 7, first.ctypes.data
    kept = [first[5:].T, first.data]
    del first
    while kept:
        other = borrow(shape, "uint16")
        other[...] = 0
        assert (np.asarray(kept.pop()) == 7).all()
    assert address in [each.ctypes.data for each in [borrow(shape, "uint16") for _ in range(6)]]


def test_large_buffers_are_kept_only_meanwhile_and_never_add_up():
    tracemalloc.start()
    try:
        with reusing():
            borrow((10**7,))[...] = 7
            assert tracemalloc.get_traced_memory()[0] >= 10**7
            assert (borrow((10**7 - 1,)) == 7).all()
            tracemalloc.reset_peak()
            for size in (2, 4, 1):
                borrow((size * 10**7,))
            late = borrow((10**7,))
        del late
        now, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert now < 10**6
    assert peak < 4.1e7


@pytest.mark.parametrize(("size", "step"), [(16, 64), (2**20, PAGE)])
def test_only_large_memory_pays_for_a_page(size, step):
    memory = aligned(size)
    assert (len(memory), memory.ctypes.data % step) == (size, 0)
    assert memory.base.nbytes <= size + step


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_keeps_no_buffers_for_the_threads_of_its_parent():
    began, ended = threading.Event(), threading.Event()

    def work():
        with reusing():
            began.set()
            ended.wait()

    (thread := threading.Thread(target=work)).start()
    began.wait()
    if not (child := os.fork()):
        tracemalloc.start()
        borrow((10**7,))
        os._exit(tracemalloc.get_traced_memory()[0] > 10**6)
    ended.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
