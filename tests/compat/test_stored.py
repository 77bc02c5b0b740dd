"""A release writes, and today's code opens all of it, runs no task again and applies nothing twice."""

import functools
import json
import os

import pytest

import arrayflow as af
from tests.compat.releases import RELEASES, search_path
from tests.compat.scenarios import SCENARIOS
from tests.servers import Server, Web
from tests.support import CHECKOUT, counting, python, stored

pytestmark = [pytest.mark.compat, pytest.mark.parametrize("release", RELEASES)]


def run_with(code, *arguments, **options):
    return python(*arguments, env={**os.environ, "PYTHONPATH": search_path(code)}, **options)


@pytest.fixture(scope="session")
def outcome(extracted, tmp_path_factory):
    """Gives what came of `write` or `check` for a scenario, or with no scenario for the whole program."""

    @functools.cache
    def perform(release):
        folder, programs = tmp_path_factory.mktemp(f"written-{release}"), {}
        for action, code in (("write", extracted(release)), ("check", CHECKOUT)):
            programs[action] = run_with(code, "-m", "tests.compat.scenarios", action, code, cwd=folder, check=False)
        return folder, programs

    def read(release, action, scenario=""):
        folder, programs = perform(release)
        path = folder / scenario / f"{action}.json"
        assert path.exists(), f"`{action}` ended early with {programs[action].returncode}:\n{programs[action].stderr}"
        return json.loads(path.read_text())

    return read


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_todays_code_takes_over(outcome, release, scenario):
    written = outcome(release, "write", scenario)
    if written.get("lacks") in af.plan.__all__:
        pytest.skip(f"af.plan.{written['lacks']} is newer than {release}")
    if written["error"]:
        pytest.fail(f"the release could not write this scenario:\n{written['error']}", pytrace=False)
    if error := outcome(release, "check", scenario)["error"]:
        pytest.fail(f"today's code fails on what {release} wrote:\n{error}", pytrace=False)


def test_the_scenarios_use_every_builder_of_the_release(outcome, release):
    assert outcome(release, "write")["unused"] == []


READ_THROUGH_THE_CACHE = """
import pathlib, sys
import arrayflow as af

assert pathlib.Path(af.__file__).resolve().parent.parent == pathlib.Path(sys.argv[1]).resolve(), af.__file__
print(af.open(sys.argv[2], cache=af.Cache("1MiB", disk="kept")).read().tolist())
"""


def test_the_cache_on_disk_still_serves(extracted, release):
    values = counting(4, 6)
    stored(values, (2, 3), "a")
    with Server(Web(".")) as web:
        for code, fetches in ((extracted(release), 4), (CHECKOUT, 0)):
            web.reset()
            assert (
                json.loads(run_with(code, "-c", READ_THROUGH_THE_CACHE, code, f"{web.url}/a").stdout) == values.tolist()
            )
            assert len(web.requests("read", "a/c/")) == fetches


WRITE_THREE_OUTPUTS = """
import numpy as np, arrayflow as af

copy = af.plan.copy(np.eye(8, dtype="uint8"), "b.zarr", chunks=4)
af.plan.together(af.plan.pyramid(copy, "p.ome.zarr", levels=2), af.plan.copy(copy, "c.n5")).run()
"""


def test_its_whole_outputs_are_not_called_partly_written(extracted, release):
    run_with(extracted(release), "-c", WRITE_THREE_OUTPUTS)
    for url in ("b.zarr", "p.ome.zarr", "c.n5"):
        assert json.loads(python("-m", "arrayflow", "info", url, "--json").stdout)["partly_written"] is None
