"""Keeps a target's chunks as its source grows, where chunks= or shards= has -1 for a whole axis."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from arrayflow.array.levels import if_readable
from arrayflow.array.specs import checked_dims
from arrayflow.errors import ConfigError
from arrayflow.formats.documents import read_document
from arrayflow.formats.layout import MARK
from arrayflow.formats.spec import Spec
from arrayflow.geometry import Dims
from arrayflow.geometry.axes import is_whole, per_axis
from arrayflow.runtime.target import Target
from arrayflow.stores import Store


def with_stored_lengths(options: Mapping[str, Any], store: Store, default_spec: Spec) -> dict[str, Any]:
    """The options, with each -1 in chunks= and shards= replaced by the length that the target was created with."""
    options, wanted = dict(options), _whole_axes(options, default_spec)
    if wanted and not options.get("overwrite"):
        with if_readable():
            for name, sizes in (read_document(store, MARK) or {}).get("wholes", {}).items():
                if name in wanted and len(sizes) == len(default_spec.shape):
                    own = per_axis(name, options[name], _dims(options, default_spec), [None] * len(sizes))
                    kept = {axis: sizes[axis] or -1 for axis in wanted[name]}
                    options[name] = {axis: n for axis, n in enumerate(own) if n is not None} | kept
    return options


def noting_whole_axes(options: Mapping[str, Any], target: Target, default_spec: Spec) -> Target:
    """The target, which will record the lengths that each -1 stood for."""
    spec = target.view.spec
    wholes = {
        name: [n if axis in axes else None for axis, n in enumerate(getattr(spec, name) or ())]
        for name, axes in _whole_axes(options, default_spec).items()
    }
    return replace(target, wholes=wholes)


def _whole_axes(options: Mapping[str, Any], default_spec: Spec) -> dict[str, list[int]]:
    found = {}
    for name in ("chunks", "shards"):
        with suppress(ConfigError):  # Making the spec says what is wrong with it.
            sizes = per_axis(name, options.get(name), _dims(options, default_spec), [None] * len(default_spec.shape))
            found[name] = [axis for axis, size in enumerate(sizes) if is_whole(size) and size == -1]
    return {name: axes for name, axes in found.items() if axes}


def _dims(options: Mapping[str, Any], default_spec: Spec) -> Dims:
    given = options.get("dims")
    return default_spec.frame.dims if given is None else checked_dims(given, len(default_spec.shape))
