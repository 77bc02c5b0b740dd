"""Sends a function to a worker, and makes sure that the worker runs the code that was fingerprinted.

Pickle sends a module's functions by name, and the worker's copy of that module may be older. So the worker compares
its copy with the sender's. If they differ it uses a second pickle, which holds the code itself.
"""

from __future__ import annotations

import io
import pickle
import sys
import threading
import warnings
from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from arrayflow.errors import PlanError
from arrayflow.identity.copying import Guard
from arrayflow.identity.fingerprint import NoChecksums
from arrayflow.identity.lasting import Outline, Unversioned
from arrayflow.identity.survey import Part

MOST_CODE_BYTES = 2**18
"""A larger second pickle is left out. Beam's job graph has a limit on its size, and holds the function many times."""

_registering = threading.Lock()


@dataclass(frozen=True, slots=True)
class Parcel:
    by_name: bytes
    by_value: bytes | None = None
    hashes: dict[Part, str] = field(default_factory=dict)  # of what the sender's modules hold
    outlines: dict[Part, str] = field(default_factory=dict)  # of those parts that no worker may have otherwise

    @classmethod
    def of(cls, value: object, *, checks_values: bool = True) -> Parcel:
        """Without `checks_values`, only the modules' code has to agree."""
        try:
            by_name = cloudpickle.dumps(value)
        except Exception as error:
            raise PlanError(
                f"the function cannot be sent to workers ({error}); open files, locks and models in setup= instead"
            ) from error
        if not any(map(_is_importable, _walked(Outline(NoChecksums()), value).parts)):
            return cls(by_name)
        exact = _walked(Unversioned(), value)
        outline, uses = _walked(Outline(exact.checksums), value), exact.uses
        values = {Part(each.module, each.name): each.value for each in exact.bindings}
        hashes, outlines = {}, {}
        for part in filter(_is_importable, exact.parts):
            held = values.get(part)
            # A worker may well have filled a cache of its own, or have loaded a model into a variable.
            may_grow = uses.mutates and type(held) in (list, dict, set)
            is_empty = held is None or (may_grow and isinstance(held, Sized) and not held)
            if part.is_code or (checks_values and not is_empty and part.name not in uses.stored):
                hashes[part] = exact.parts[part]
                if part in outline.parts and not may_grow:
                    outlines[part] = outline.parts[part]
        return cls(by_name, _by_value(value, {part.module for part in exact.parts}), hashes, outlines)

    def open(self) -> tuple[Any, Guard]:
        """The value, and a guard that tells if this process changes its modules later."""
        try:
            value = pickle.loads(self.by_name)
        except (ImportError, AttributeError):
            if self.by_value is None:
                raise
        else:
            if not self.hashes:
                return value, Guard()
            if not _differences(self.hashes, (walk := _walked(Unversioned(), value)).parts):
                return value, Guard([walk], walk.uses, only_variables=True)
        if self.by_value is not None:
            value = pickle.loads(self.by_value)
        walk = _walked(Unversioned(), value)
        if differing := _differences(self.outlines, _walked(Outline(walk.checksums), value).parts):
            raise PlanError(
                f"this worker's code is old: {differing} differs from what the plan was made with; restart the "
                "workers, or give them the same module, as with client.upload_file"
            )
        if self.by_value is None:
            differing = _differences(self.hashes, walk.parts)
            warnings.warn(f"on this worker, {differing} may differ from what the plan was made with", stacklevel=1)
        return value, Guard([walk], walk.uses, only_variables=True)


class _LimitedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MOST_CODE_BYTES:
            raise OverflowError
        return super().write(data)


def _by_value(value: object, modules: set[str]) -> bytes | None:
    with _registering:
        names = modules - {"__main__"} - cloudpickle.list_registry_pickle_by_value()
        added = [sys.modules[name] for name in names if getattr(sys.modules.get(name), "__name__", None) == name]
        try:
            for module in added:
                cloudpickle.register_pickle_by_value(module)
            cloudpickle.dump(value, file := _LimitedFile())
        except Exception:
            return None
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def _is_importable(part: Part) -> bool:
    return part.module != "__main__" and part.module in sys.modules


def _differences(expected: dict[Part, str], found: dict[Part, str]) -> str:
    return ", ".join([str(part) for part in expected if found.get(part) != expected[part]][:3])


def _walked(walk: Unversioned, value: object) -> Unversioned:
    try:
        walk.visit(value)
    except RecursionError:  # How far it got depends on the stack, so none of it can be compared.
        walk.parts.clear()
    return walk
