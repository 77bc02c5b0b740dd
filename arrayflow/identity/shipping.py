"""Sends a function to a worker, and makes sure that the worker runs the code that was fingerprinted.

Pickle sends a module's functions by name, and the worker's copy of that module may be older. So the worker compares
its copy with the sender's. If they differ it uses a second pickle, which holds the code itself.
"""

from __future__ import annotations

import io
import operator
import pickle
import sys
import threading
import warnings
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from arrayflow.errors import PlanError
from arrayflow.identity import pickling
from arrayflow.identity.bytecode import Uses, uses_of
from arrayflow.identity.copying import Guard
from arrayflow.identity.fingerprint import NoChecksums
from arrayflow.identity.lasting import Outline, Unversioned
from arrayflow.identity.survey import Part
from arrayflow.identity.walk import Checksums, is_own_code

MOST_CODE_BYTES = 2**18
"""A larger second pickle is left out. Beam's job graph has a limit on its size, and holds the function many times."""

Expected = dict[Part, tuple[str, str]]
"""The hash of each part as it is, and without the values that differ in each process."""

_registering = threading.Lock()


@dataclass(frozen=True, slots=True)
class Parcel:
    by_name: bytes
    by_value: bytes | None = None
    hashes: Expected = field(default_factory=dict)  # of what the sender's modules hold
    outlines: Expected = field(default_factory=dict)  # of those parts that no worker may have otherwise

    @classmethod
    def of(cls, value: object, *, checks_values: bool = True) -> Parcel:
        """Without `checks_values`, only the modules' code has to agree."""
        try:
            by_name = pickling.dumps(value)
        except Exception as error:
            raise PlanError(
                f"the function cannot be sent to workers ({error}); open files, locks and models in setup= instead"
            ) from error
        if not any(map(_is_importable, _walked(Outline(NoChecksums()), value).parts)):
            return cls(by_name)
        walk = _walked(Unversioned(), value)
        held = {Part(each.module, each.name): each.value for each in walk.bindings}
        hashes, outlines = (_hashes(kind, value, walk.checksums) for kind in (Unversioned, Outline))
        parts = [part for part in hashes if _is_importable(part)]
        parts = [p for p in parts if p.is_code or (checks_values and not _is_workers_own(p, held.get(p), walk.uses))]
        # The function may have changed a container through another name.
        firm = [
            p for p in parts if p in outlines and not (walk.uses.mutates and type(held.get(p)) in (list, dict, set))
        ]
        by_value = _by_value(value, {part.module for part in hashes})
        return cls(by_name, by_value, {part: hashes[part] for part in parts}, {part: outlines[part] for part in firm})

    def open(self) -> tuple[Any, Guard]:
        """The value, and a guard that tells if this process changes its modules later."""
        checksums: Checksums = {}
        try:
            value = pickle.loads(self.by_name)
            differing = self.hashes and _differences(self.hashes, _hashes(Unversioned, value, checksums))
        except (ImportError, AttributeError):
            if self.by_value is None:
                raise
            differing = "a module"
        if differing and self.by_value is not None:
            value = pickle.loads(self.by_value)
        if differing and (firm := _differences(self.outlines, _hashes(Outline, value, checksums))):
            raise PlanError(
                f"this worker's code is old: {firm} differs from what the plan was made with; restart the workers, "
                "or give them the same module, as with client.upload_file; if each worker is meant to have its own "
                "value, make it in setup=, or pass version="
            )
        if differing and self.by_value is None:
            warnings.warn(f"on this worker, {differing} may differ from what the plan was made with", stacklevel=1)
        walk = _walked(Outline(NoChecksums()), value if self.hashes else None)
        return value, Guard([walk], walk.uses, only_variables=True)


def _is_workers_own(part: Part, value: object, uses: Uses) -> bool:
    """Whether a worker may rightly have filled this cache, or have loaded a model into this variable."""
    name = part.name.rpartition(".")[2]
    if value is None:
        functions = filter(is_own_code, list(vars(sys.modules[part.module]).values()))
        return name in uses.stored or any(name in uses_of(each.__code__).stored for each in functions)
    return name in uses.stored or (name in uses.filled | uses.grown and type(value) in (list, dict, set) and not value)


def _hashes(kind: type[Unversioned], value: object, checksums: Checksums) -> Expected:
    exact, steady = (_walked(kind(checksums, is_steady=each), value).parts for each in (False, True))
    return {part: (found, steady.get(part, found)) for part, found in exact.items()}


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
            return pickling.dumps(value, _LimitedFile())
        except Exception:
            return None
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)


def _is_importable(part: Part) -> bool:
    return part.module != "__main__" and part.module in sys.modules


def _differences(expected: Expected, found: Expected) -> str:
    """A part that differs only as a start time or a process id does is no difference."""
    differing = [part for part, pair in expected.items() if all(map(operator.ne, pair, found.get(part, ("", ""))))]
    return ", ".join(map(str, differing[:3]))


def _walked(walk: Unversioned, value: object) -> Unversioned:
    try:
        walk.visit(value)
    except RecursionError:  # How far it got depends on the stack, so none of it can be compared.
        walk.parts.clear()
    return walk
