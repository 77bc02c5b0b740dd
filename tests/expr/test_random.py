"""Random expressions equal NumPy over random chunks, budgets and engines, also after an edit."""

import os
from unittest import mock

import numpy as np
import pytest

import arrayflow as af
from arrayflow.expr import quantiles
from tests.expr import assert_matches, evaluated, random_data, random_steps
from tests.support import stored

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::numpy.exceptions.ComplexWarning")
EXAMPLES = int(os.environ.get("EXAMPLES", "40"))


def check(seed, **placement):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(2, 13, rng.integers(1, 4)).tolist())
    data = [random_data(rng, each) for each in (shape, shape[rng.integers(len(shape)) :], shape)]
    arrays = [stored(each, tuple(rng.integers(2, 8, each.ndim).tolist())) for each in data]
    steps = random_steps(rng, data, int(rng.integers(1, 7)))
    expected = evaluated(steps, data)
    # Arrays this small would never take the routes for those that do not fit a task.
    with mock.patch.multiple(quantiles, _FEW_BYTES=0, _LONG_ROW=int(rng.choice([1, 8]))):
        expression = evaluated(steps, list(map(af.lazy, arrays)))
        options = {"memory": str(rng.choice(["2MiB", "16MiB", "512MiB"])), "durable": False}
        if rng.random() < 0.5:
            options["chunks"] = tuple(max(n // int(rng.integers(1, 4)), 1) for n in expected.shape)
        plan = af.plan.copy(expression, "out.zarr", **options)
    plan.run(**placement)
    assert_matches(plan.output.read(), expected, steps)
    assert plan.run().tasks_run == 0

    for each, array in zip(data, arrays, strict=True):
        at = tuple(rng.integers(each.shape))
        array[at] = each[at] = 1 if each[at] != 1 else 0
    try:
        expected = evaluated(steps, data)
    except ValueError:  # The edit has made a row all NaN, or a histogram's range infinite.
        return
    plan.run(**placement)
    assert_matches(plan.output.read(), expected, steps)
    part = tuple(slice(int(rng.integers(n)), None, int(rng.integers(1, 3))) for n in expected.shape)
    assert_matches(expression[part].read(), np.asarray(expected[part]), steps)


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_on_threads(seed):
    check(seed, workers=1 + seed % 3)


@pytest.mark.parametrize("seed", range(1000, 1000 + EXAMPLES // 10))
@pytest.mark.parametrize("name", ["dask", pytest.param("beam", marks=pytest.mark.long)])
def test_on_other_engines(seed, name, request):
    check(seed, engine=name, **{"client": request.getfixturevalue("dask_client")} if name == "dask" else {})
