import json
import os
from pathlib import Path

import pytest

from tests.support import python

SCRIPT = """
import dataclasses, enum, functools, logging, re, threading
import numba, numpy as np, scipy.ndimage
import helpers
from arrayflow.identity.fingerprint import fingerprint

GAIN = 2
NAMES = {"alpha", "beta", "gamma"}
TABLE = np.arange(5000)
UNUSED = 1
EACH = np.frompyfunc(lambda v: v + 37, 1, 1)
LOCK, LOG, PATTERN = threading.Lock(), logging.getLogger("lab"), re.compile("a+")

class Mode(enum.Enum):
    FAST = 11

@dataclasses.dataclass
class Model:
    bias: float
    def __call__(self, x):
        return x + self.bias * 13

@functools.lru_cache
def cached(n):
    return n + 17

@numba.njit
def compiled(x):
    return x * 19

def recursive(n):
    return recursive(n - 1) if n else 23

def outer(offset):
    model = Model(0.5)
    def fn(x, scale=3, *, power=4, sigma=None):
        with LOCK:  # a comment
            LOG.info("%s", PATTERN)
        inner = [GAIN * 7 for name in NAMES if name in {"one", "two", "three"}]
        x = scipy.ndimage.gaussian_filter(model(x), sigma) + helpers.shift(x) + TABLE[0] + Mode.FAST.value
        return x * scale ** power + offset + len(inner) + cached(1) + compiled(x) + recursive(2) + EACH(x)
    return fn

def build():
    return functools.partial(outer(5), sigma=1.5)
"""
HELPERS = "STEP = 29\ndef shift(x):\n    return x + STEP\ndef other():\n    return 31\n"
CHANGES = [
    ("GAIN = 2", "GAIN = 3"),
    ("GAIN * 7", "GAIN * 8"),
    ("GAIN * 7", "GAIN + 7"),
    ('"gamma"', '"delta"'),
    ("TABLE = np.arange(5000)", "TABLE = np.arange(5000); TABLE[2500] = 0"),
    ("FAST = 11", "FAST = 12"),
    ("Model(0.5)", "Model(0.6)"),
    ("* 13", "* 14"),
    ("+ 37", "+ 38"),
    ("+ 17", "+ 18"),
    ("* 19", "* 20"),
    ("else 23", "else 24"),
    ("STEP = 29", "STEP = 30"),
    ("scale=3", "scale=4"),
    ("power=4", "power=5"),
    ("outer(5)", "outer(6)"),
    ("sigma=1.5", "sigma=2.5"),
    ("gaussian_filter", "uniform_filter"),
]
HARMLESS = [("UNUSED = 1", "UNUSED = 2"), ("# a comment", "# another\n\n"), ("return 31", "return 32")]

DRIVER = """
import json, pathlib, sys
for script, helpers in json.loads(sys.stdin.read()):
    pathlib.Path("helpers.py").write_text(helpers)
    sys.modules.pop("helpers", None)
    names = {"__name__": "__main__"}
    exec(script, names)
    print(names["fingerprint"](names["build"]()))
"""


def fingerprints(edits, seed):
    variants = [(SCRIPT.replace(*edit), HELPERS.replace(*edit)) for edit in edits]
    Path("driver.py").write_text(DRIVER)
    return python(
        "-B", "driver.py", input=json.dumps(variants), env={**os.environ, "PYTHONHASHSEED": seed}
    ).stdout.split()


def test_a_fingerprint_follows_what_a_function_computes_and_nothing_else():
    original, *others = fingerprints([("", ""), *CHANGES, *HARMLESS], "1")
    unchanged = [edit for edit, other in zip(CHANGES + HARMLESS, others, strict=True) if other == original]
    assert unchanged == HARMLESS
    assert fingerprints([("", "")], "2") == [original]


@pytest.mark.long
@pytest.mark.parametrize("name", ["np.negative", "scipy.ndimage.median_filter", "np.clip", "operator.neg"])
def test_library_functions_are_the_same_in_a_new_process(name):
    code = "import operator, numpy as np, scipy.ndimage, arrayflow.identity.fingerprint as f\n"
    code += f"print(f.fingerprint({name}), f.fingerprint(np.abs))"
    (first, other), (second, _) = (python("-c", code).stdout.split() for _ in range(2))
    assert first == second != other
