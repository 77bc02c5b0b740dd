"""Takes each row of the table through three processes: with the value A, with A again, and with B.

`pytest tests/identity -k NAME` runs only the rows that it selects.
"""

import json
import os

import numpy as np
import pytest

from tests.identity import driver
from tests.identity.kinds import KINDS
from tests.support import python

pytestmark = pytest.mark.long

STEPS = ["first", "same", "changed"]


def run_rows(kinds, request, root):
    """Run the rows that are selected in the requesting module, each in the folder of its name under the root."""
    items = [item for item in request.session.items if item.path == request.path and hasattr(item, "callspec")]
    folders = {item.callspec.params["name"]: root / item.callspec.params["name"] for item in items}
    for seed, step in enumerate(STEPS, 1):
        if step != "same":
            for name, folder in folders.items():
                folder.mkdir(exist_ok=True)
                for file, text in kinds[name].files(name, changed=step == "changed").items():
                    (folder / file).write_text(text)
        python("-B", driver.__file__, step, *folders.values(), env={**os.environ, "PYTHONHASHSEED": str(seed)})
    return root


def assert_close(found, expected, message):
    # A model in single precision may round a block differently from the whole input.
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, equal_nan=False, err_msg=message)


def check_row(kind, folder):
    first, same, changed = steps = [json.loads((folder / f"{step}.json").read_text()) for step in STEPS]
    for step, seen in zip(STEPS, steps, strict=True):
        assert "error" not in seen, f"the step {step} raised:\n{seen['error']}"

    # These come first, since a row that breaks them proves nothing about fingerprints.
    assert_close(same["direct"], first["direct"], "the row's result differs between processes")
    assert not np.allclose(changed["direct"], first["direct"], rtol=1e-3), "the row gives the same for A and B"
    assert not np.allclose(first["direct"], driver.INPUT, rtol=1e-3), "the row leaves its input as it is"

    for step, seen in zip(STEPS, steps, strict=True):
        plan = seen["plan"]
        assert plan["refusal"] is None, f"the step {step} was refused"
        assert plan["tasks"] == (0 if step == "same" and not kind.opaque else driver.TASKS), f"tasks in the step {step}"
        assert_close(plan["output"], seen["direct"], f"the output of the step {step}")
        assert len(plan["warnings"]) == (1 if kind.opaque else 0), f"warnings in the step {step}: {plan['warnings']}"
        if kind.opaque:
            assert kind.opaque in plan["warnings"][0]
            assert "version=" in plan["warnings"][0]

    once, again = first["in place"], same["in place"]
    assert (once["refusal"], once["tasks"]) == (None, driver.TASKS)
    assert_close(once["output"], first["direct"], "the first run in place")
    assert again["output"] == once["output"], "the second run in place changed the data"
    if kind.opaque:
        assert again["refusal"], "the second run in place was not refused"
        assert "again=True" in again["refusal"]
        assert "version=" in again["refusal"]
    else:
        assert (again["refusal"], again["tasks"]) == (None, 0)
        assert once["warnings"] == again["warnings"] == []


@pytest.fixture(scope="module")
def rows(request, tmp_path_factory):
    return run_rows(KINDS, request, tmp_path_factory.mktemp("kinds"))


def test_the_table_has_at_least_sixty_kinds():
    assert len(KINDS) >= 60


@pytest.mark.parametrize("name", KINDS)
def test_only_a_change_reruns(name, rows):
    """Case 28 is in the rows for SciPy's distributions and for dicts made from sets, and in the rows for PyTorch."""
    check_row(KINDS[name], rows / name)
