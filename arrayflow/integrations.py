"""The only modules that a lower layer loads by name: engines, and what methods such as `to_dask` lead to.

They import the classes whose methods load them, and most need an optional package.
"""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import NamedTuple

from arrayflow.errors import require


class _Integration(NamedTuple):
    module: str
    package: str = ""  # the optional one that it needs
    extra: str = ""  # the extra of arrayflow that installs that package
    purpose: str = ""  # for the error if it is missing


ENGINES = {
    "local": _Integration("engines.local"),
    "dask": _Integration("engines.dask", "distributed", "dask", "The dask engine"),
    "beam": _Integration("engines.beam", "apache_beam", "beam", "The beam engine"),
}
_ALL = {
    **ENGINES,
    "dask arrays": _Integration("dask", "dask.array", "dask", "Making a dask array"),
    "xarray": _Integration("xarray.lazy", "xarray", "xarray", "Making an xarray object"),
    "map rows": _Integration("plan.map_rows"),
}


def load(name: str) -> ModuleType:
    """Import an integration, or say which extra it needs."""
    module, package, extra, purpose = _ALL[name]
    if package:
        require(package, extra, purpose)
    return importlib.import_module(f"arrayflow.{module}")
