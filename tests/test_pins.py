"""constraints.txt pins every package, for the tests and for both sides of a Dataflow job."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import CHECKOUT, python

pytestmark = pytest.mark.install

CONSTRAINTS = CHECKOUT / "constraints.txt"


def pins(text, **environment):
    """The version of each package in a requirements file, for this Python or the one that `environment` describes."""
    requirements = [Requirement(line) for line in text.splitlines() if not line.startswith("#")]
    return {
        canonicalize_name(each.name): str(each.specifier).removeprefix("==")
        for each in requirements
        if not each.marker or each.marker.evaluate(environment)
    }


@pytest.mark.parametrize(("version", "extra"), [("3.11", "bench"), ("3.12", "dev"), ("3.13", "dev")])
def test_the_pins_satisfy_pyproject_and_leave_no_package_free(version, extra):
    flags = [f"--python={sys.executable}", f"--python-version={version}", "--no-annotate"]
    flags += [f"--extra={extra}", f"--constraint={CONSTRAINTS}"]
    resolved = pins(python("-m", "uv", "pip", "compile", CHECKOUT / "pyproject.toml", *flags).stdout)
    pinned = pins(CONSTRAINTS.read_text(), python_version=version)
    assert "apache-beam" in resolved
    assert resolved == {name: pinned.get(name) for name in resolved}


def test_the_workers_image_gets_the_versions_of_the_launcher():
    """Without Docker: this copies the Dockerfile's files, and makes a dry run of its pip command."""
    dockerfile = (CHECKOUT / "pipelines" / "Dockerfile").read_text().replace("\\\n", "").replace("/tmp/", "image/")
    admitted = (CHECKOUT / "pipelines" / "Dockerfile.dockerignore").read_text().split()
    python("-m", "build", "--wheel", "--outdir", "dist", CHECKOUT)
    shutil.copy(CONSTRAINTS, ".")
    *sources, folder = re.search(r"^COPY (.*)", dockerfile, re.MULTILINE)[1].split()
    os.makedirs(folder)
    for source in sources:
        assert f"!{source}" in admitted
        shutil.copy(*Path().glob(source), folder)

    environment = os.environ | dict(re.findall(r"^ARG (\w+)=(.*)", dockerfile, re.MULTILINE))
    command = re.search(r"^RUN (.*)", dockerfile, re.MULTILINE)[1].replace("--no-cache-dir", "")
    # uv takes pip's flags, and needs only the packages' metadata, where pip would download them all.
    dry_pip = 'pip() { "$0" -m uv pip "$@" --dry-run --python="$0" --python-version=$PYTHON --target=empty 2>&1; }'
    script = ["sh", "-c", f"{dry_pip}; {command}", sys.executable]
    done = subprocess.run(script, env=environment, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stdout

    workers = pins("\n".join(re.findall(r"^ \+ (\S+==\S+)$", done.stdout, re.MULTILINE)))
    pinned = pins(CONSTRAINTS.read_text(), python_version=environment["PYTHON"])
    assert {"apache-beam", "cloudpickle", "gcsfs", "numpy", "xarray"} <= set(workers)
    assert workers == {name: pinned.get(name) for name in workers}
    extras = re.search(r"\.whl\)(\[.*?\])", command)[1]
    launcher = f"pip install '.{extras}' 'apache-beam[gcp]' --constraint constraints.txt"
    assert launcher in (CHECKOUT / "pipelines" / "README.md").read_text()
