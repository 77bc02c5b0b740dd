"""The released versions, as git's history has them."""

import io
import os
import subprocess
import tarfile

from tests.support import CHECKOUT, missing

# A later release is one more commit in this list.
RELEASES = ["4bd3a9d"]


def git(*arguments):
    """What the command prints, or None where there is no git, no history or no such commit."""
    try:
        return subprocess.run(["git", "-C", CHECKOUT, *arguments], capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        return None


def extract(release, folder):
    archive = git("archive", release, "arrayflow", "README.md", "configs", "docs", "pipelines")
    if archive is None:
        missing(f"git's history lacks the release {release}; in a shallow clone, run `git fetch --unshallow`")
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in filter(tarfile.TarInfo.isfile, tar):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(tar.extractfile(member).read())
    return folder


def files_with(pattern, *globs):
    """Each release with each of its files that has a matching line.

    A release with no such file is listed once, with None, so that a test reports it.
    """
    pairs = []
    for release in RELEASES:
        found = git("grep", "--files-with-matches", "-e", pattern, release, "--", *(f":(glob){each}" for each in globs))
        names = [line.partition(":")[2] for line in (found or b"").decode().splitlines()]
        pairs += [(release, name) for name in names or [None]]
    return pairs


def search_path(code):
    """The PYTHONPATH with which arrayflow comes from that folder, and the tests from this checkout."""
    return os.pathsep.join([str(code), str(CHECKOUT)])
