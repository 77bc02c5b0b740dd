"""Tells the user's own modules from installed ones, and finds the versions of installed packages."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import os
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path, PurePath
from types import ModuleType

from arrayflow.identity.encoding import checksum

_STDLIB = sysconfig.get_path("stdlib") + os.sep


def package_of(module: str | None) -> str:
    return str(module or "__main__").partition(".")[0]


def is_standard(module: str | None) -> bool:
    """Whether a module comes with Python or arrayflow. Their versions are no part of a fingerprint."""
    return package_of(module) == "arrayflow" or package_of(module) in sys.stdlib_module_names


def is_installed(name: str | None) -> bool:
    """Whether the imported module of that name is part of Python, arrayflow or an installed package."""
    if not isinstance(name, str) or name == "__main__" or (module := sys.modules.get(name)) is None:
        return False
    package = package_of(name)
    path = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    if path is None:  # It is built in, or a package made it, or the user did with `types.ModuleType`.
        return is_standard(name) or name in sys.builtin_module_names or (package != name and is_installed(package))
    return package == "arrayflow" or _is_installed_path(str(path))


def is_installed_module(module: ModuleType) -> bool:
    name = module.__name__
    return is_installed(name) and getattr(sys.modules[name], "__file__", None) == getattr(module, "__file__", None)


def is_own_package(name: str) -> bool:
    """Whether importing this name would load the user's own code. It imports nothing."""
    package = package_of(name)
    if package in sys.modules:
        return not is_installed(package)
    path = _location(package)
    return not is_standard(package) and os.path.isabs(path) and not _is_installed_path(path)


def origin(module: str) -> tuple[str, str, str]:
    """What stands for an installed module: its name, its package's version and a checksum of its source."""
    if is_standard(module):
        return module, "", ""
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    version = str(getattr(sys.modules.get(package_of(module)), "__version__", ""))
    return module, version, file_checksum(path) if path.endswith(".py") else ""


def imported_version(package: str) -> str:
    version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
    return version if isinstance(version, str) else installed_version(package)


@functools.cache
def installed_version(package: str) -> str:
    """The same whether or not the package is imported. One with no metadata is known by its first file."""
    with suppress(importlib.metadata.PackageNotFoundError, ValueError):
        return importlib.metadata.version(package)
    for distribution in _distributions().get(package, ()):
        return importlib.metadata.version(distribution)
    return file_checksum(_location(package))[:12] or "none"


def environment() -> dict[str, str]:
    """The versions of the packages that are imported and state one."""
    packages = {name: getattr(module, "__dict__", {}) for name, module in sys.modules.copy().items() if "." not in name}
    found = {name: names.get("__version__") for name, names in packages.items() if not name.startswith("__")}
    return {name: version for name, version in sorted(found.items()) if isinstance(version, str)}


@functools.cache
def file_checksum(path: str) -> str:
    """It is read once, since what runs is what was imported."""
    return checksum(Path(path).read_bytes()) if os.path.isfile(path) else ""


_distributions = functools.cache(importlib.metadata.packages_distributions)


def _location(package: str) -> str:
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(package):
            return spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    return ""


@functools.cache
def _is_installed_path(path: str) -> bool:
    return path.startswith(_STDLIB) or not {"site-packages", "dist-packages"}.isdisjoint(PurePath(path).parts)
