"""Pickles users' functions for workers so that tracebacks there still name their files.

cloudpickle alone replaces the file name of the code that it sends with "<dynamic-code>".
"""

from __future__ import annotations

import io
import marshal
import types
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dumps(value: object, file: io.BytesIO | None = None) -> bytes:
    """The pickle, made in `file` if one is given."""
    _Pickler(file := io.BytesIO() if file is None else file).dump(value)
    return file.getvalue()
