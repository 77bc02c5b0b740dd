"""scikit-image, scipy.ndimage and waterz, on the whole volume in memory."""

from __future__ import annotations

import numpy as np
import pyarrow
import pyarrow.parquet
import scipy.ndimage as ndi
import skimage.segmentation

from benchmarks.case import AFFINITIES, INTENSITY, LEAST_AFFINITY, TURN, Case, Work
from benchmarks.tools.tensorstore import loaded, start_writing


def watershed(case: Case) -> Work:
    def work() -> None:
        start_writing(case, "", skimage.segmentation.watershed(loaded(case.source)).view(np.uint32)).result()

    return work


def resample(case: Case) -> Work:
    return lambda: start_writing(case, "", ndi.affine_transform(loaded(case.source), TURN, order=1)).result()


def waterz(case: Case) -> Work:
    from waterz import agglomerate

    def work() -> None:
        fragments = loaded(case.source).astype(np.uint64)
        (objects,) = agglomerate(loaded(case.source + AFFINITIES), [1 - LEAST_AFFINITY], fragments=fragments)
        start_writing(case, "", objects.astype(np.uint32)).result()

    return work


def measure(case: Case) -> Work:
    def work() -> None:
        labels, image = loaded(case.source), loaded(case.source + INTENSITY)
        boxes = {label: box for label, box in enumerate(ndi.find_objects(labels), 1) if box}
        ids, inside = np.array(list(boxes)), labels > 0
        columns = {"label": ids, "size": ndi.sum_labels(inside, labels, ids)}
        for axis, centres in enumerate(np.transpose(ndi.center_of_mass(inside, labels, ids))):
            for end in ("start", "stop"):
                columns[f"{end}_{'zyx'[axis]}"] = [getattr(box[axis], end) for box in boxes.values()]
            columns[f"centroid_{'zyx'[axis]}"] = centres
        figures = {"mean": ndi.mean, "min": ndi.minimum, "max": ndi.maximum, "std": ndi.standard_deviation}
        columns |= {name: figure(image, labels, ids) for name, figure in figures.items()}
        pyarrow.parquet.write_table(pyarrow.table(columns), case.target)

    return work
