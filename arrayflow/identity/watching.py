"""Follows a function and its keywords from the building of a plan through its runs."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from arrayflow.identity.copying import MOST_COPIED_BYTES, copied, is_small
from arrayflow.identity.fingerprint import Fingerprint, Inspection
from arrayflow.identity.objects import PLAIN
from arrayflow.identity.survey import Survey

_cached_under: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_ancestors: dict[str, tuple[str, ...]] = {}  # for a hash that side effects led to: the first and the last before it
_lock = threading.Lock()


class Standing:
    """The fingerprint of a value over time. It follows edits, but not the function's own side effects.

    A function that counts its calls in a list would otherwise be another function after each run.
    """

    def __init__(self) -> None:
        self.fingerprint: Fingerprint | None = None
        self._after_run = ""  # the hash that the last run left

    def update(self, now: Inspection, *, is_running: bool = False, in_place: bool = False) -> Fingerprint:
        found, known = now.fingerprint, self.fingerprint
        if known is None or found.hash == known.hash or not (is_running or found.hash == self._after_run):
            known, self._after_run = found, ""
        if in_place and known is found:
            known = replace(now.for_in_place(), ancestors=_ancestors.get(found.hash, ()))
        self.fingerprint = known
        return known

    def note_side_effects(self, after: Fingerprint) -> None:
        if self.fingerprint and after.hash != (before := self.fingerprint.hash):
            self._after_run = after.hash
            lineage = (*_ancestors.get(before, ()), before)
            _ancestors[after.hash] = (lineage[0], lineage[-1])


class Keywords:
    """A function's `kwargs=`, as they were when the plan was built.

    The function gets the user's own object for as long as nobody else changes it, and from then on a copy.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.values = {
            name: each.copy() if isinstance(each, np.ndarray) else each for name, each in sorted(given.items())
        }
        self._hashes: dict[str, str] = {}
        self._copies: dict[str, Any] = {}
        for name, value in self.values.items():
            # An empty list or dict is there to be filled.
            if not issubclass(type(value), (*PLAIN, np.ndarray)) and not (
                type(value) in (list, dict, set) and not value
            ):
                self._keep(name, Inspection(value))

    def current(self) -> dict[str, Any]:
        for name in [name for name, known in self._hashes.items() if _portable(self.values[name]) != known]:
            del self._hashes[name]
            if name in self._copies:
                self.values[name] = self._copies.pop(name)
            else:
                warnings.warn(
                    f"kwargs[{name!r}] has changed since the plan was built, and the plan uses it as it is now, since "
                    f"it could not be copied or holds over {MOST_COPIED_BYTES >> 20} MiB; give each plan its own",
                    stacklevel=2,
                )
        return dict(self.values)

    def accept_side_effects(self) -> None:
        self._hashes = {name: _portable(self.values[name]) for name in self._hashes}

    def _keep(self, name: str, seen: Inspection) -> None:
        self._hashes[name] = seen.fingerprint.portable
        if is_small(seen.survey):
            (copy,) = copied([seen.value], [seen.survey], code=False, data=True)
            if copy is seen.value or _portable(copy) == self._hashes[name]:
                self._copies[name] = copy


def edited_array(before: Survey, after: Survey) -> bool:
    """Whether a NumPy array that both have seen has other values."""
    arrays = ((key, found) for key, (array, found) in before.checksums.items() if isinstance(array, np.ndarray))
    return any(key in after.checksums and after.checksums[key][1] != found for key, found in arrays)


def refresh_caches(survey: Survey) -> None:
    """`lru_cache` and Numba keep what a function made of its globals, so they start afresh when those change.

    A cache may also hold what it read of a stored array, and nothing here says whether that has changed.
    """
    with _lock:
        for wrapper, found in survey.caches:
            with suppress(TypeError):  # It takes no weak reference.
                before, _cached_under[wrapper] = _cached_under.get(wrapper, found), found
                if hasattr(wrapper, "cache_clear") and (before != found or _holds_arrays(wrapper, survey)):
                    wrapper.cache_clear()
                elif hasattr(wrapper, "recompile") and before != found:
                    wrapper.recompile()


def _holds_arrays(wrapper: object, survey: Survey) -> bool:
    return bool(survey.arrays and Inspection(wrapper, survey.checksums).survey.arrays)


def _portable(value: object) -> str:
    return Inspection(value).fingerprint.portable
