"""Imports the function that a job file or a command names as `module:function`."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import Any

import cloudpickle

from arrayflow.errors import ConfigError, suggest
from arrayflow.identity.packages import is_installed


def import_function(reference: str) -> Any:
    module, _, name = reference.partition(":")
    if not module or not name:
        raise ConfigError(f"{reference!r} does not name a function; write it as 'package.module:function'")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    before = set(sys.modules)
    try:
        importlib.invalidate_caches()
        loaded = importlib.import_module(module)
    except (Exception, SystemExit) as error:
        raise ConfigError(
            f"cannot import {module!r} ({type(error).__name__}: {error}); "
            "it must be installed, or in the working directory"
        ) from error
    # Workers on other machines lack the modules that are not installed, so those travel with the plan.
    for each in {module, *(set(sys.modules) - before)}:
        if each in sys.modules and not is_installed(each) and sys.modules[each].__name__ == each:
            cloudpickle.register_pickle_by_value(sys.modules[each])
    try:
        return functools.reduce(getattr, name.split("."), loaded)
    except AttributeError:
        public = [each for each in vars(loaded) if not each.startswith("_")]
        raise ConfigError(f"{module!r} has no {name!r}; {suggest(name, public)}") from None
