"""The volume that the benchmarks run on."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import arrayflow as af

CHECKOUT = Path(__file__).resolve().parent.parent
FLYEM = Path(os.environ.get("ARRAYFLOW_TEST_DATA", CHECKOUT.parent / "shared" / "data")) / "flyem" / "slices"


def load(source: str, shape: tuple[int, ...]) -> NDArray[Any]:
    """A folder of PNG slices, or anything that `af.open` reads, mirrored out or cut to `shape`."""
    if slices := sorted(Path(source).glob("*.png")):
        from PIL import Image

        data = np.stack([np.asarray(Image.open(path)) for path in slices])
    else:
        data = af.open(source)[tuple(map(slice, shape))].read()
    data = data[tuple(map(slice, shape))]
    return np.pad(data, [(0, want - have) for want, have in zip(shape, data.shape, strict=True)], "symmetric")
