import ast
import gc
import sys

import numpy as np
import pytest

import arrayflow as af
from arrayflow import catalog
from arrayflow.api.parsing import parsed
from arrayflow.identity import sources
from arrayflow.syntax import despite_threads


@pytest.fixture
def _interrupted():
    """Starts a second parse in the middle of the next one, as another thread can during a garbage collection."""
    left = iter(range(3))

    def interrupt(phase, info):
        if sys._getframe(1).f_code is ast.parse.__code__ and next(left, None) is not None:
            ast.parse("1")

    threshold = gc.get_threshold()
    gc.callbacks.append(interrupt)
    gc.set_threshold(1, 10**6, 10**6)
    yield
    gc.set_threshold(*threshold)
    gc.callbacks.remove(interrupt)


@pytest.mark.usefixtures("_interrupted")
class TestAnInterruptedParse:
    def test_of_an_npy_header(self):
        np.save("a.npy", np.arange(3))
        assert af.open("a.npy").read().tolist() == [0, 1, 2]

    def test_of_an_expression(self):
        assert parsed("2 * a + 1", {"a": af.lazy(np.arange(3))}).read().tolist() == [1, 3, 5]

    def test_of_a_users_module(self):
        assert sources._parse.__wrapped__("def double(x): return 2 * x").tree.body[0].name == "double"

    def test_of_the_list_of_operations(self):
        assert catalog._statements.__wrapped__("arrayflow.plan")


def test_other_system_errors_are_raised():
    def fail():
        raise SystemError("something else")

    with pytest.raises(SystemError, match="something else"):
        despite_threads(fail)
