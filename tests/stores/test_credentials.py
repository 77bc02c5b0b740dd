"""Credentials reach their own server and the workers, and nothing else."""

import base64
import json
import logging
import math
import pickle
import traceback
from pathlib import Path

import pytest

import arrayflow as af
from arrayflow.api.array import view_of
from arrayflow.stores import open_store
from tests.servers import Server, Web, s3
from tests.support import assert_same, counting, files, python, stored

SECRET = "s3cr3t/+t0ken"
SIGNS = ("s3cr3t", s3.KEY, s3.SECRET, base64.b64encode(f"me:{SECRET}".encode()).decode())


def assert_clean(*things):
    for thing in things:
        text = "".join(traceback.format_exception(thing)) if isinstance(thing, Exception) else str(thing)
        assert not [sign for sign in SIGNS if sign in text]


def failure(call):
    with pytest.raises(af.ArrayflowError) as caught:
        call()
    return caught.value


@pytest.mark.on("gcs", "moto")
def test_cloud_credentials_show_nowhere(place, caplog, brief_retries):
    caplog.set_level(logging.DEBUG)
    options = {**place.options, "token": SECRET}
    source = stored(counting(4), 2, f"{place.url}/a", storage_options=options)
    plan = af.plan.segment(f"{place.url}/a", f"{place.url}/b", storage_options=options)
    assert_clean(
        source, plan, plan.explain(), plan.run(), plan.status(), vars(plan), vars(view_of(source).volume.store)
    )
    assert all(SECRET in str(request.headers) for request in place.server.log)
    store = open_store(place.url)
    assert_clean(*(store.get(key) for key, _ in store.walk()))
    for status in (401, 403, 503):
        place.server.reset()
        place.server.inject(status, "read|stat", "/c/", times=math.inf)
        errors = failure(source.read), failure(plan.run)
        assert_clean(*errors, *map(pickle.dumps, errors), errors[0].__context__)
    assert "try 1 to read" in caplog.text
    assert_clean(caplog.text)


@pytest.mark.parametrize("where", ["user", "query", "headers"])
def test_http_credentials_are_sent_and_show_nowhere(where, caplog, brief_retries):
    caplog.set_level(logging.DEBUG)
    stored(counting(4), 2, "a.zarr")

    def admit(request):
        return SECRET in (request.query.get("sig"), request.headers["X-Key"]) or SIGNS[-1] in str(request.headers)

    with Server(Web(".", admit=admit)) as server:
        plain, encoded = f"{server.url}/a.zarr", "s3cr3t%2F%2Bt0ken"
        url = {"user": plain.replace("//", f"//me:{encoded}@"), "query": f"{plain}?sig={encoded}"}.get(where, plain)
        options = {"headers": {"X-Key": SECRET}} if where == "headers" else None
        plan = af.plan.copy(url, "b.zarr", storage_options=options)
        array = pickle.loads(pickle.dumps(af.open(url, storage_options=options)))
        assert array.url == plain
        assert_same(array.read(), counting(4))
        assert_clean(array, plan.explain(), plan.run(), files("b.zarr"))
        assert "401" in str(failure(lambda: af.open(plain)))
        for fault in (403, "reset", "cut", lambda _: (302, {"Location": f"{plain}?sig={encoded}"}, b"")):
            server.reset()
            server.inject(fault, times=math.inf)
            assert_clean(failure(lambda: af.open(url, storage_options=options)))
    assert_clean(caplog.text)


@pytest.mark.parametrize("scheme", ["gs", "s3", "http", "nope", " http", "simplecache::http"])
def test_a_url_that_is_refused_is_not_repeated(scheme):
    assert_clean(failure(lambda: af.open(f"{scheme}://me:{SECRET}@127.0.0.1/a")))
    assert_clean(failure(lambda: af.plan.load(f"{scheme}://me:{SIGNS[0]}@127.0.0.1/job.yaml")))


@pytest.mark.parametrize(
    "job",
    [
        f"steps: {{a: {{op: copy, source: a, target: b, storage_options: {SECRET}}}}}",
        f"storage_options: [{SECRET}]\nsteps: {{a: {{op: copy, source: a, target: b}}}}",
        "storage_options: {secret: !s3cr3t x}",
        "storage_options: {secret: *s3cr3t}",
        "steps: {a: {op: copy, source: a, target: b, storage_options: {secret:s3cr3t}}}",
        f"steps: [{{op: copy, storage_options: {{token: {SECRET}}}}}]",
        "steps: {a: {op: copy, source: ['http://127.0.0.1/a?sig=s3cr3t'], target: b}}",
    ],
)
def test_nor_is_a_job_files_mistake(job):
    Path("job.yaml").write_text(job)
    assert_clean(failure(lambda: af.plan.load("job.yaml")))


@pytest.mark.on("moto")
def test_each_service_gets_only_its_own_options(place, gcs_server):

    stored(counting(4), 2, "a.zarr")
    by_scheme = {"s3": place.options, "gs": gcs_server.options}
    other = place.url.replace("s3:", "gs:")
    with Server(Web(".")) as web:
        first = af.plan.copy(f"{web.url}/a.zarr", place.url, storage_options=place.options)
        first.run()
        assert_clean(*(request.headers for request in web.log))
    af.plan.copy(place.url, other, storage_options=by_scheme).run()
    assert_clean(*(request.headers for request in gcs_server.log))
    af.plan.copy(other, "b.zarr", storage_options=gcs_server.options).run()
    assert_same(af.open("b.zarr").read(), counting(4))
    with pytest.raises(af.PlanError, match="by scheme"):
        af.plan.map_blocks(max, [place.url, other], "c.zarr", storage_options=place.options)


@pytest.mark.long
@pytest.mark.on("gcs", "moto")
def test_the_command_line_takes_options_and_exits_quietly(place):
    stored(counting(4), 2, f"{place.url}/a")
    steps = {
        "up": {"op": "copy", "source": f"{place.url}/a", "target": f"{place.url}/b"},
        "down": {"op": "copy", "source": "step:up", "target": "c.zarr"},
    }
    Path("job.yaml").write_text(json.dumps({"storage_options": place.options, "steps": steps}))
    ran = python("-m", "arrayflow", "run", "job.yaml")
    shown = python("-m", "arrayflow", "info", f"{place.url}/b", "--storage-options", json.dumps(place.options))
    assert (ran.stderr, shown.stderr, "(4,)" in shown.stdout) == ("", "", True)
    assert_same(af.open("c.zarr").read(), counting(4))
