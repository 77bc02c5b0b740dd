import json

import pytest

from tests.support import CHECKOUT, python


@pytest.mark.long
def test_a_short_chaos_run_ends_with_the_fault_free_arrays():
    sizes = ["--faults", 100, "--kills", 20, "--engine-trials", 1, "--stores", "local", "gs"]
    counts = json.loads(python("-m", "tests.chaos", *sizes, cwd=CHECKOUT).stdout)
    assert counts["trials that ended right"] >= 10
    crashes = ("kill -9", "Dask worker killed", "block that crashes its worker", "Beam bundle failed")
    for kind in (*crashes, "request: drop", "request: 401", "request: flip", "replies that GCS cached"):
        assert counts[kind] > 0
    assert any(count for kind, count in counts.items() if kind.startswith("disk"))
