"""The names that stand for arrayflow's own code in the fingerprint of a user's function that holds it.

Editing or moving our code must not make a user's finished work run again.
"""

from __future__ import annotations

import re
import types

from arrayflow.identity.packages import package_of

_PUBLIC_PACKAGES = ("beam", "checkpoint", "dask", "plan", "samples", "xarray")
_PRIVATE = re.compile(r"(^|\.)(_(?!_\w+__$)|<)")

# A release hashed each class with the name of its module, so a module that has moved keeps that name.
_RELEASED_AS = {"arrayflow.api.array": "arrayflow.array.handle", "arrayflow.api.plan": "arrayflow.runtime.plan"}


def hashed_module(module: str) -> str:
    """The name under which a module is hashed."""
    return _RELEASED_AS.get(module, module)


def public_name(function: types.FunctionType) -> str | None:
    """What users call one of our functions or methods, such as "arrayflow.plan.copy" or "arrayflow.Array.read".

    It is None for a private or a nested function. Those count by their code, since builders compute values with them.
    """
    module = str(function.__module__)
    if package_of(module) != "arrayflow" or _PRIVATE.search(function.__qualname__):
        return None
    package = [name for name in module.split(".")[1:2] if name in _PUBLIC_PACKAGES]
    return ".".join(["arrayflow", *package, function.__qualname__])
