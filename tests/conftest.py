import errno
import os
import shutil
import uuid

import fsspec.config
import pytest
from hypothesis import HealthCheck, settings

from arrayflow import compiled
from arrayflow.engines import local
from arrayflow.stores import open_store, retry
from tests.servers import BUCKET, OFFLINE, Gcs, Place, Server, s3
from tests.support import missing

os.environ.update(OFFLINE)  # Child processes inherit these.
os.environ[compiled.SETTING] = "0"  # Left to itself, it would depend on which tests ran before.
os.environ[local.SETTING] = "0"  # And this on the machine's cores and its speed.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("EXAMPLES", 60)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Each test works in a folder of its own, so it can use short relative paths."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", f"{tmp_path}-cache")


@pytest.fixture
def compiled_loops(monkeypatch):
    """The compiled loops are on, here and in child processes."""
    compiled.expect(0)
    loops = compiled.load()
    if not all(loops):
        missing("the compiled loops need Linux and a numcodecs that exports zstd")
    monkeypatch.setattr(compiled, "loops", loops)
    monkeypatch.setenv(compiled.SETTING, "1")


@pytest.fixture(scope="session")
def gcs_server():
    with Server(Gcs()) as server:
        yield server


@pytest.fixture(scope="session")
def moto_server():
    with s3.moto() as server:
        yield server


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    if not shutil.which("minio"):
        missing("MinIO is not on PATH; `make minio` installs it")
    with s3.minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def place(request, tmp_path, monkeypatch):
    """An empty folder in each kind of store that the test's mark `on` names."""
    kind, name = request.param, uuid.uuid4().hex
    if kind in ("gcs", "moto", "minio"):
        server = request.getfixturevalue(f"{kind}_server")
        place = Place(kind, f"{'gs' if kind == 'gcs' else 's3'}://{BUCKET}/{name}", server.options, server)
        # As defaults, so that a test needs to pass them only to other processes.
        monkeypatch.setitem(fsspec.config.conf, place.url[:2], place.options)
        yield place
        server.reset()
    elif kind == "memory":
        yield Place(kind, f"memory://{name}")
        open_store(f"memory://{name}").clear()
    else:
        if kind == "compiled":
            request.getfixturevalue("compiled_loops")
        if kind == "sidecars":
            for call in ("getxattr", "setxattr"):
                monkeypatch.setattr(os, call, _not_supported)
        yield Place(kind, str(tmp_path / "store"))


def _not_supported(*_):
    raise OSError(errno.ENOTSUP, "Operation not supported")


@pytest.fixture
def root(place):
    return place.url


def pytest_generate_tests(metafunc):
    if "place" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("on")
        kinds = marker.args if marker else ["local", "memory", "gcs"]
        if (path := metafunc.definition.path).name != "test_contract.py":  # The servers are slow, S3's most of all.
            slow = ["moto", "minio"] + ["gcs"] * (path.parent.name != "stores" and "local" in kinds)
            kinds = [pytest.param(k, marks=pytest.mark.long) if k in slow else k for k in kinds]
        metafunc.parametrize("place", kinds, indirect=True)


@pytest.fixture
def brief_retries(monkeypatch):
    """Eight tries with no wait, in place of a minute of them."""
    monkeypatch.setattr(retry, "POLICY", retry.Backoff(first=0, deadline=0))


@pytest.fixture(scope="session")
def dask_client():
    import distributed

    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0", resources={"GPU": 1}
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def beam_processes(monkeypatch):
    """Beam's flags for two worker processes. Its servers ask for every interface, and get loopback."""
    import grpc._server

    listen = grpc._server._Server.add_insecure_port
    monkeypatch.setattr(
        grpc._server._Server,
        "add_insecure_port",
        lambda server, address: listen(server, f"localhost:{address.rpartition(':')[2]}"),
    )
    return ["--runner=FnApiRunner", "--direct_running_mode=multi_processing", "--direct_num_workers=2"]


@pytest.fixture(
    params=[
        "local",
        "dask",
        "beam",
        *(pytest.param(f"{each}-processes", marks=pytest.mark.long) for each in ("local", "beam")),
    ]
)
def engine(request, monkeypatch):
    """The keywords of `run` for each engine."""
    if request.param == "dask":
        return {"engine": "dask", "client": request.getfixturevalue("dask_client")}
    if request.param == "local-processes":
        monkeypatch.setenv(local.SETTING, "1")
        return {"engine": "local", "workers": 2}
    if request.param == "beam-processes":
        return {"engine": "beam", "options": request.getfixturevalue("beam_processes")}
    return {"engine": request.param}
