import numpy as np

from arrayflow.buffers import borrow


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
