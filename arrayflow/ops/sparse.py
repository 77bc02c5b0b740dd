"""When a task may skip its work because nothing is stored where it reads."""

from __future__ import annotations

import numpy as np

from arrayflow.array.view import View


def shares_fill(source: View, target: View) -> bool:
    """Whether the source's fill, cast and reduced in any way, is surely the target's."""
    ours, theirs = np.asarray(source.fill_value), np.asarray(target.fill_value)
    if ours.dtype.kind not in "biuf" or theirs.dtype.kind not in "biuf":
        return False
    if not ours.tobytes().strip(b"\0") and not theirs.tobytes().strip(b"\0"):
        return True
    # A mean of equal floats may round to another.
    exact = ours.dtype.kind != "f" or bool(np.isnan(ours))
    return exact and ours.dtype == theirs.dtype and ours.tobytes() == theirs.tobytes()
