"""The names of gcsfs and Dask that we use although they are private, or are missing from the top of their package."""

import ast
import inspect
import threading
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from gcsfs.core import GCSFileSystem
from google.oauth2.credentials import Credentials

import arrayflow

PACKAGE = Path(arrayflow.__file__).parent
GCS, DASK = "stores/gcs_connection.py", "dask.py"
CHECKS = {
    (GCS, "_set_session"): lambda client: inspect.iscoroutinefunction(client._set_session),
    (GCS, "base"): lambda client: client.base == "http://127.0.0.1:1/storage/v1/",
    (GCS, "requests_timeout"): lambda client: client.requests_timeout == 5,
    (GCS, "requester_pays"): lambda client: (client.requester_pays, client.project) == (True, "lab"),
    (GCS, "credentials.credentials"): lambda client: client.credentials.credentials.token == "raw",
    (GCS, "credentials.token"): lambda client: isinstance(client.credentials.token, Credentials),
    (GCS, "credentials.lock"): lambda client: isinstance(client.credentials.lock, type(threading.Lock())),
    (GCS, "credentials.apply"): lambda client: (client.credentials.apply(sent := {}), "authorization" in sent)[1],
    (DASK, "core.normalize_chunks"): lambda _: (
        da.core.normalize_chunks(2, (3,), dtype="u1", previous_chunks=(1,)) == ((2, 1),)
    ),
    ("datasets/dask_chunks.py", "core.concatenate3"): lambda _: da.core.concatenate3([np.ones(1)] * 2).shape == (2,),
    (DASK, "optimization.cull"): lambda _: list(dask.optimization.cull({"a": 1, "b": 2}, ["a"])[0]) == ["a"],
}


@pytest.mark.parametrize(("file", "name"), CHECKS)
def test_a_name_is_still_there(file, name):
    options = {"endpoint_url": "http://127.0.0.1:1", "requests_timeout": 5, "requester_pays": True, "project": "lab"}
    client = GCSFileSystem(token=Credentials("raw"), skip_instance_cache=True, **options)
    problem = f"`{name}` has moved or changed in the installed library; update its use in arrayflow/{file}"
    try:
        assert CHECKS[file, name](client), problem
    except (AttributeError, TypeError) as error:
        pytest.fail(f"{problem} ({error})")


def test_no_other_private_name_is_used():
    files = [PACKAGE / DASK, *PACKAGE.glob("stores/gcs*.py"), PACKAGE / "stores/s3.py", PACKAGE / "stores/http.py"]
    used = {
        (file.relative_to(PACKAGE).as_posix(), node.attr)
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and not node.attr.endswith("__")
        if ast.unparse(node.value) != "self" and node.attr != "_replace"
    }
    assert used <= set(CHECKS), "use a public name, or add a check of the private one to CHECKS"
