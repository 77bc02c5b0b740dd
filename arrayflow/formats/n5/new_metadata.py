"""The metadata of new N5 datasets."""

from __future__ import annotations

from arrayflow.formats.bytecodecs import SHUFFLES
from arrayflow.formats.compression import Compression
from arrayflow.formats.documents import Document
from arrayflow.formats.n5.coordinates import fields
from arrayflow.formats.placement import OURS, record
from arrayflow.formats.spec import Spec


def dataset_document(spec: Spec) -> Document:
    return {
        "dimensions": list(spec.shape),
        "blockSize": list(spec.chunks),
        "dataType": spec.dtype.name,
        "compression": _settings(spec.compression),
        **fields(spec.origin, spec.frame),
        OURS: record(spec),
    }


def _settings(chosen: Compression | None) -> Document:
    if chosen is None:
        return {"type": "raw"}
    if chosen.name == "blosc":
        shuffle = SHUFFLES.index(chosen.shuffle)
        return {"type": "blosc", "cname": chosen.cname, "clevel": chosen.level, "shuffle": shuffle, "blocksize": 0}
    return {"type": chosen.name, {"bzip2": "blockSize", "xz": "preset"}.get(chosen.name, "level"): chosen.level}
