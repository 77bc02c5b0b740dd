"""Runs every row's program in one process, and writes what it saw to `<step>.json` in the row's folder.

The arguments are the step and the folders. In the step `first` the programs have the value A, in `same` nothing has
changed, and in `changed` they have the value B. This file judges nothing, so that each row can fail alone.
"""

import importlib
import json
import os
import runpy
import sys
import traceback
import types
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import arrayflow as af

INPUT = np.arange(1.0, 33.0).reshape(8, 4) / 8
BLOCK, TASKS = (4, 4), 2


@contextmanager
def program():
    """The globals of the program in the working folder, which is run afresh as a script would be."""
    path, main, driver = Path("program.py").resolve(), types.ModuleType("__main__"), sys.modules["__main__"]
    main.__file__ = str(path)
    sys.modules["__main__"] = main
    sys.path.insert(0, str(path.parent))
    importlib.invalidate_caches()
    try:
        with np.printoptions():  # A program may change them, and the next must not see that.
            exec(compile(path.read_text(), str(path), "exec"), vars(main))
            yield vars(main)
    finally:
        sys.path.remove(str(path.parent))
        sys.modules["__main__"] = driver
        for helper in path.parent.glob("helper_*.py"):
            sys.modules.pop(helper.stem, None)


def run(names, source, target):
    """Build a plan of the program's function and run it."""
    options = {key: names[key] for key in ("kwargs", "setup") if key in names}
    seen = {"tasks": None, "refusal": None}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # The collector may close a file that an earlier row left open.
        warnings.simplefilter("ignore", ResourceWarning)
        try:
            seen["tasks"] = af.plan.map_blocks(names["fn"], source, target, block=BLOCK, **options).run().tasks_run
        except af.PlanError as error:
            seen["refusal"] = str(error)
    seen["warnings"] = [str(warning.message) for warning in caught]
    seen["output"] = af.open(target).read().tolist() if Path(target).exists() else None
    return seen


def directly(names):
    """What the program's function gives for the whole input, with no plan."""
    state = {"state": names["setup"]()} if "setup" in names else {}
    return np.asarray(names["fn"](INPUT.copy(), **names.get("kwargs", {}), **state), "float64").tolist()


def observe(step):
    if step == "first":
        for url in ("source.zarr", "in-place.zarr"):
            af.create(url, INPUT.shape, dtype=INPUT.dtype, chunks=BLOCK, durable=False)[...] = INPUT
    if step != "same":
        runpy.run_path("write_data.py")
    seen = {}
    with program() as names:
        seen["plan"] = run(names, "source.zarr", "target.zarr")
        seen["direct"] = directly(names)
    if step != "changed":
        # The program starts again, so that this plan does not see the caches that the calls above have filled.
        with program() as names:
            seen["in place"] = run(names, "in-place.zarr", "in-place.zarr")
    return seen


def main(step, *folders):
    for folder in folders:
        os.chdir(folder)
        try:
            seen = observe(step)
        except Exception:
            seen = {"error": traceback.format_exc()}
        Path(folder, f"{step}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
