"""Runs pipelines/dask_slurm.py on a real SLURM of one node, which these tests start and stop."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import scipy.ndimage as ndi

from tests.support import CHECKOUT, assert_same, missing, noise, read_by_all, stored

pytestmark = pytest.mark.slurm

PROGRAMS = ["munged", "slurmctld", "slurmd", "sbatch", "ip", "unshare", "nsenter"]
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=16384
PartitionName=normal Nodes=localhost Default=YES
"""
# This is the first process of its namespace. It ends when its input closes, and the kernel then kills all the others.
DAEMONS = """
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # With 127.0.0.1 alone, getaddrinfo takes IPv4 for not configured.
(umask 077 && head --bytes=128 /dev/urandom >munge.key)
munged --foreground --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" \\
    --pid-file="$PWD/munge.pid" --seed-file="$PWD/munge.seed" &
until munge --no-input --socket=munge.socket >/dev/null; do kill -0 $!; sleep 0.1; done
slurmctld -D &
slurmd -D &
touch started
read -r
"""

SCAN = noise((16, 32, 32), "uint16")
JOB = """
steps:
  denoise: {op: map_blocks, function: "held:median", halo: 1, boundary: reflect, block: 8, memory: 256MiB,
            source: scan.zarr, target: out.zarr}
"""
# While the file `hold` exists, each worker process finishes one block and then stays in its second.
FUNCTION = """
import os, time, zlib
from pathlib import Path
import scipy.ndimage

def median(block):
    if job := os.environ.get("SLURM_JOB_ID"):
        is_held = os.path.exists("hold") and any(Path("calls").glob(f"done-{job}-{os.getpid()}-*"))
        Path("calls", f"{'held' if is_held else 'done'}-{job}-{os.getpid()}-{zlib.crc32(block.tobytes())}").touch()
        if is_held:
            time.sleep(3600)
    return scipy.ndimage.median_filter(block, 3)
"""


class Slurm:
    """Runs commands in the network namespace of the daemons."""

    def __init__(self, daemons, config):
        self._prefix = ["nsenter", f"--target={daemons.pid}", "--net", "--uts", "env", f"SLURM_CONF={config}"]

    def output(self, *command):
        return subprocess.run([*self._prefix, *command], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    @contextmanager
    def launch(self, *flags):
        script = [sys.executable, CHECKOUT / "pipelines" / "dask_slurm.py", "job.yaml", "--interface=lo"]
        with subprocess.Popen([*self._prefix, *script, "--jobs=1", "--cores=2", "--memory=4GiB", *flags]) as launcher:
            try:
                yield launcher
            finally:
                launcher.kill()


def wait_until(condition, process):
    while not condition():  # pytest-timeout bounds the wait.
        assert process.poll() is None
        time.sleep(0.1)


@pytest.fixture
def slurm():
    if absent := [name for name in PROGRAMS if not shutil.which(name)]:
        missing(f"{', '.join(absent)} not on PATH; .ci/run names the Debian packages")
    namespaces = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
    if subprocess.run([*namespaces, "true"]).returncode:
        missing("SLURM runs in namespaces of its own, and making them takes root")
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders make too long a path for a socket.
        config = Path(folder, "slurm.conf")
        config.write_text(CONFIG.format(folder=folder))
        options = {"stdin": subprocess.PIPE, "cwd": folder, "env": os.environ | {"SLURM_CONF": str(config)}}
        with subprocess.Popen([*namespaces, "bash", "-ec", DAEMONS], **options) as daemons:
            cluster = Slurm(daemons, config)
            wait_until(Path(folder, "started").exists, daemons)
            wait_until(lambda: cluster.output("sinfo", "--noheader", "--format=%T") == "idle", daemons)
            yield cluster


@pytest.fixture(autouse=True)
def _job(_own_folder):
    stored(SCAN, 8, "scan.zarr")
    Path("job.yaml").write_text(JOB)
    Path("held.py").write_text(FUNCTION)
    Path("calls").mkdir()


def blocks(state, job):
    return {path.name.rpartition("-")[2] for path in Path("calls").glob(f"{state}-{job}-*")}


def test_a_job_that_is_cancelled_is_replaced_and_only_its_unfinished_blocks_run_again(slurm):
    Path("hold").touch()
    with slurm.launch("--poll=1") as launcher:
        wait_until(lambda: len(blocks("held", "*")) == 2, launcher)
        Path("hold").unlink()
        slurm.output("scancel", slurm.output("squeue", "--noheader", "--format=%A"))
        assert launcher.wait() == 0
    assert_same(read_by_all("out.zarr"), ndi.median_filter(SCAN, 3))

    states = dict(map(str.split, slurm.output("squeue", "-h", "--states=all", "--format=%A %T").splitlines()))
    first, second = sorted(states, key=int)
    assert {states[first], states[second]} <= {"CANCELLED", "COMPLETING", "COMPLETED"}  # The script leaves no job.
    finished, held, replacement = blocks("done", first), blocks("held", first), blocks("done", second)
    assert (len(finished), len(held), len(replacement)) == (2, 2, 30)
    assert held <= replacement
    assert finished.isdisjoint(replacement)


def test_a_job_that_slurm_refuses_ends_the_script(slurm, capfd):
    with slurm.launch("--queue=absent") as launcher:
        assert launcher.wait() == 1
    assert "invalid partition" in capfd.readouterr().err
