"""Access tokens that are refused for a while, and credentials that are wrong."""

import math
import pickle
from pathlib import Path
from types import SimpleNamespace

import google.auth
import numpy as np
import pytest
from google.auth.exceptions import DefaultCredentialsError, RefreshError, TransportError
from google.oauth2.credentials import Credentials

import arrayflow as af
from arrayflow.stores import ABSENT, connection, open_store, retry
from tests.servers import BUCKET, Gcs, Server, Tokens, s3
from tests.support import assert_same, counting, stored

URL = f"gs://{BUCKET}/a"
LONG = 20  # More failures than a request's least tries.


@pytest.fixture(autouse=True)
def _no_waits(monkeypatch):
    monkeypatch.setattr(retry, "POLICY", retry.Backoff(first=0, deadline=60))


@pytest.fixture
def cloud():
    """A private bucket that holds one object, its token server, and a way to open it."""
    with Server(Tokens()) as tokens, Server(Gcs(tokens.backend)) as bucket:
        bucket.backend.store("a/k", b"x")

        def credentials(**changes):
            return Credentials(None, **tokens.options | changes)

        def store(token):
            return open_store(URL, options=bucket.options | {"token": token})

        yield SimpleNamespace(tokens=tokens, bucket=bucket, credentials=credentials, store=store)


def on_a_new_worker(store, monkeypatch):
    monkeypatch.setattr(connection, "_slots", {}, raising=False)
    return pickle.loads(pickle.dumps(store))


@pytest.mark.on("gcs", "moto")
def test_every_request_of_a_plan_outlasts_a_refused_token(place):
    array, refused = stored(counting(16), 2, f"{place.url}/a"), set()

    def every_other(request):
        refused.symmetric_difference_update([(request.action, request.name)])
        return 401 if (request.action, request.name) in refused else None

    place.server.choose = every_other
    plan = af.plan.map_blocks(np.negative, array, f"{place.url}/b", block=16)
    assert plan.run(retries=0).retries
    assert_same(plan.output.read(), -counting(16))


def test_a_refused_token_is_replaced_once_for_all_requests(cloud):
    array = stored(counting(16), 1, f"{URL}/b", storage_options=cloud.bucket.options | {"token": cloud.credentials()})
    cloud.tokens.backend.valid.clear()
    assert_same(array.read(), counting(16))
    assert len(cloud.tokens.log) == 2


def test_the_first_request_of_all_outlasts_a_few_refusals(cloud):
    cloud.bucket.inject(401, times=3)
    assert cloud.store(cloud.credentials()).get("k").data == b"x"


def test_a_token_that_cannot_be_renewed_is_tried_again(cloud):
    cloud.tokens.backend.valid.add("raw")
    cloud.bucket.inject(401)
    assert cloud.store(Credentials("raw")).get("k").data == b"x"


@pytest.mark.parametrize("worker", [False, True])
def test_credentials_that_have_worked_outlast_many_refusals(cloud, monkeypatch, worker):
    store = cloud.store(cloud.credentials())
    store.get("k")
    cloud.bucket.inject(401, times=LONG)
    assert (on_a_new_worker(store, monkeypatch) if worker else store).get("k").data == b"x"
    assert len(cloud.bucket.faults) == LONG


def test_a_busy_token_server_is_waited_for(cloud):
    """For the status 502, google-auth raises a RefreshError that does not say that it is retryable."""
    store = cloud.store(credentials := cloud.credentials())
    store.get("k")
    credentials.token = None
    cloud.tokens.inject(502, times=LONG)
    assert (store.get("k").data, len(cloud.tokens.faults)) == (b"x", LONG)


class FromABusyMachine(Credentials):
    """It fails as the credentials of Compute Engine do while their metadata server is busy."""

    failures = LONG

    def refresh(self, request):
        if self.failures:
            self.failures -= 1
            raise RefreshError("503") from TransportError("503")
        super().refresh(request)


def test_a_busy_metadata_server_is_waited_for_from_the_start(cloud):
    assert cloud.store(FromABusyMachine(None, **cloud.tokens.options)).get("k").data == b"x"


def test_a_worker_that_finds_no_credentials_at_first_looks_again(cloud, monkeypatch):
    answers = [cloud.credentials(), None, None, cloud.credentials()]

    def default(**_):
        if found := answers.pop(0):
            return found, "lab"
        raise DefaultCredentialsError("The metadata server is busy.")

    monkeypatch.setattr(google.auth, "default", default)
    monkeypatch.setattr("gcsfs.credentials.GoogleCredentials.tokens", {})
    store = cloud.store(None)
    store.get("k")
    assert (on_a_new_worker(store, monkeypatch).get("k").data, answers) == (b"x", [])


def test_wrong_or_absent_credentials_fail_soon_with_advice(cloud):
    for token, problem, server, requests in [
        ("anon", "401.*Anonymous caller", cloud.bucket, 1),
        (Credentials("wrong"), "401.*Invalid Credentials", cloud.bucket, 8),
        (cloud.credentials(refresh_token="wrong"), "invalid_grant", cloud.tokens, 8),
    ]:
        server.reset()
        with pytest.raises(af.StoreError, match=f"{problem}.*check which account is logged in"):
            cloud.store(token).get("k")
        assert len(server.log) == requests


def test_a_process_waits_only_once_for_credentials_that_have_stopped_working(cloud, monkeypatch):
    cloud.tokens.backend.valid.add("raw")
    store = cloud.store(Credentials("raw"))
    store.get("k")
    task = pickle.dumps(store)
    cloud.tokens.backend.valid.clear()
    for seconds in (0, 60):  # The first request uses up its time, and the second is given a minute.
        monkeypatch.setattr(retry, "POLICY", retry.Backoff(first=0, deadline=seconds))
        with pytest.raises(af.StoreError, match=r"after 8 tries.*check which account"):
            pickle.loads(task).get("k")


@pytest.mark.on("moto")
def test_an_expired_s3_token_is_read_again_from_its_file(place, monkeypatch):
    def log_in(token):
        keys = f"aws_access_key_id={s3.KEY}\naws_secret_access_key={s3.SECRET}\naws_session_token={token}"
        Path("credentials").write_text(f"[default]\n{keys}\n")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(Path("credentials").resolve()))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    log_in("0")
    store = open_store(place.url, options={"key": None, "secret": None})
    version = store.put("k", b"x", expect=ABSENT)
    for token, look in (("1", store.get), ("2", store.head)):  # The reply to a HEAD does not name its error.
        log_in(token)
        place.server.choose = lambda request, token=token: (
            None if request.headers["X-Amz-Security-Token"] == token else 401
        )
        assert look("k").version == version


@pytest.mark.on("moto")
def test_an_s3_token_that_never_worked_fails_soon_with_advice(place):
    place.server.inject(401, times=math.inf)
    with pytest.raises(af.StoreError, match=r"after 8 tries.*check the credentials"):
        open_store(place.url, options={"token": place.url}).get("k")
