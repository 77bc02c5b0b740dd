"""Runs the smoke test on the lowest versions that pyproject.toml allows, or on the newest Python and packages.

    python tests/smoke/run.py floors
    python tests/smoke/run.py newest -k dask

Any other argument is pytest's. The environments stay in .venvs/, so a second run is quick.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
FOLDER = CHECKOUT / ".venvs"
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
EXTRAS = set(PROJECT["optional-dependencies"]) - {"all", "bench", "dev", "frameworks"}
TOOLS = ["pytest", "pytest-timeout"]
S3_SERVER = ["moto[s3]", "flask", "flask-cors"]

OLDEST_PYTHON = PROJECT["requires-python"].removeprefix(">=")
NEWEST_PYTHON, PREVIOUS_PYTHON = "3.15", "3.14"
# Beam, h5py and zmesh have no wheels for the newest Python, so the extras that need them run on the one before.
LATE_EXTRAS = {"beam", "demo", "files", "geo", "mesh", "notebooks", "xarray"}
# gcsfs and s3fs need a later fsspec than the core's floor, and a later protobuf than Beam's floor accepts.
BUCKET_EXTRAS = {"gcs", "s3"}


def call(*command, **options):
    if subprocess.run(command, cwd=CHECKOUT, **options).returncode:
        sys.exit(f"this failed: {' '.join(map(str, command))}")


def uv(*arguments):
    program = FOLDER / "uv" / "bin" / "uv"
    if not program.exists():
        venv.create(FOLDER / "uv", with_pip=True)
        call(program.with_name("pip"), "install", "--quiet", "--constraint=constraints.txt", "uv")
    call(program, "--quiet", *arguments, stdout=subprocess.DEVNULL)


def interpreter(version):
    """This interpreter if it has that version, or else one from conda-forge."""
    if version == f"{sys.version_info.major}.{sys.version_info.minor}":
        return sys.executable
    prefix = FOLDER / f"python{version}"
    if not (prefix / "bin" / "python").exists():
        conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
        if conda is None:
            sys.exit(f"Python {version} comes from conda-forge; install micromamba")
        channel = ["--override-channels", "--channel=conda-forge"]
        call(conda, "create", "--quiet", "--yes", f"--prefix={prefix}", *channel, f"python={version}")
    return prefix / "bin" / "python"


def floors_of(parts):
    """The requirements of those extras, or of "core", each with its floor as the only version."""
    lists = PROJECT["optional-dependencies"] | {"core": PROJECT["dependencies"]}
    return [requirement.replace(">=", "==") for part in parts for requirement in lists[part] if ">=" in requirement]


def install(folder, version, extras, floors):
    """Make an environment with arrayflow, those extras and the test tools."""
    python, lowest, pins = folder / "bin" / "python", folder / "floors.txt", folder / "pins.txt"
    uv("venv", "--allow-existing", f"--python={interpreter(version)}", folder)
    # uv's lowest-direct alone settles for a later version of one package if it chose another package first.
    lowest.write_text("\n".join(floors_of(floors)))
    pins.unlink(missing_ok=True)  # Otherwise uv would keep the versions in it.
    # arrayflow's requirements are resolved first and alone, so that the test tools have no say in their versions.
    wanted = ["--resolution=lowest-direct", f"--constraint={lowest}"] if floors else ["--only-binary=:all:"]
    wanted += [f"--python={python}", *(f"--extra={extra}" for extra in sorted(extras))]
    uv("pip", "compile", "pyproject.toml", *wanted, f"--output-file={pins}")
    tools = TOOLS + S3_SERVER * ("s3" in extras)
    uv("pip", "install", f"--python={python}", "--exact", f"--requirement={pins}", "--editable=.", *tools)


def passes(name, version, extras, floors, selection, flags):
    """Install an environment, and run the tests that the marker expression `selection` picks.

    The requirements of the extras in `floors`, or of "core", get their lowest versions.
    """
    folder = FOLDER / name
    install(folder, version, extras, floors)
    environment = os.environ | {
        "SMOKE_FLOORS": ",".join(floors),
        "NUMBA_CACHE_DIR": str(folder / "numba"),  # Another Numba would overwrite the checkout's cache.
    }
    # tests/conftest.py needs all of the extra `dev`. Libraries may warn of each other, but not of arrayflow's calls.
    options = ["--confcutdir=tests/smoke", "--override-ini=filterwarnings=error:::arrayflow", "--disable-warnings"]
    command = [folder / "bin" / "python", "-m", "pytest", "tests/smoke", *options, "-m", selection, *flags]
    status = subprocess.run(command, cwd=CHECKOUT, env=environment).returncode
    return status == 0 or (status == 5 and bool(flags))  # With -k, an environment may have no test to run.


def needing(extras):
    return " or ".join(f"extra(name='{extra}')" for extra in sorted(extras))


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("versions", choices=["floors", "newest"])
    args, flags = parser.parse_known_args()

    if args.versions == "floors":
        others, buckets = EXTRAS - BUCKET_EXTRAS, needing(BUCKET_EXTRAS)
        runs = [
            ("floors", OLDEST_PYTHON, others, {"core", *others}, f"not ({buckets})"),
            ("floors-buckets", OLDEST_PYTHON, EXTRAS, BUCKET_EXTRAS, f"floors or {buckets}"),
        ]
    else:
        late = needing(LATE_EXTRAS)
        runs = [
            (f"newest-{NEWEST_PYTHON}", NEWEST_PYTHON, EXTRAS - LATE_EXTRAS, (), f"not (floors or {late})"),
            (f"newest-{PREVIOUS_PYTHON}", PREVIOUS_PYTHON, EXTRAS, (), late),
        ]
    results = [passes(*run, flags) for run in runs]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
