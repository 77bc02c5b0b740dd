import os
import uuid

import pytest
from hypothesis import HealthCheck, settings

from arrayflow.stores import open_store

# Cloud clients probe a metadata address unless they are told not to. Child processes inherit these.
os.environ.update(NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true")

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


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    """The URL of an empty folder in each kind of writable store."""
    if request.param == "local":
        yield str(tmp_path / "store")
    else:
        url = f"memory://{uuid.uuid4().hex}"
        yield url
        open_store(url).clear()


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


@pytest.fixture(params=["local", "dask", "beam", "beam-processes"])
def engine(request):
    """The keywords of `run` for each engine."""
    if request.param == "dask":
        return {"engine": "dask", "client": request.getfixturevalue("dask_client")}
    if request.param == "beam-processes":
        return {"engine": "beam", "options": request.getfixturevalue("beam_processes")}
    return {"engine": request.param}
