"""The metadata of new Zarr arrays and groups."""

from __future__ import annotations

from typing import Any

from arrayflow.errors import ConfigError
from arrayflow.formats.bytecodecs import SHUFFLES
from arrayflow.formats.documents import Document
from arrayflow.formats.spec import Spec
from arrayflow.formats.zarr import general
from arrayflow.formats.zarr.attributes import placement_attributes
from arrayflow.formats.zarr.shards import INDEX_CODECS


def array_documents(spec: Spec, attributes: Document) -> dict[str, Document]:
    """By key, in the order to write them: the last one makes the array exist."""
    version = 3 if spec.format == "zarr3" else 2
    try:
        document = general.type_document(spec.dtype, spec.fill_value, version)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Zarr v{version} cannot store dtype {spec.dtype}; choose another ({error})") from error
    attributes = {**attributes, **placement_attributes(spec)}
    document["shape"] = list(spec.shape)
    if version == 2:
        # With "/", no folder holds more than one row of chunks.
        document |= {"chunks": list(spec.chunks), "order": "C", "dimension_separator": "/"}
        document["compressor"] = _compressor_v2(spec)
        document["fill_value"] = document["fill_value"] if spec.declares_fill else None
        return {".zattrs": attributes, ".zarray": document} if attributes else {".zarray": document}

    codecs = document["codecs"] + _compressors_v3(spec)
    if spec.shards is not None:
        inner = {"chunk_shape": list(spec.chunks), "codecs": codecs, "index_codecs": INDEX_CODECS}
        codecs = [{"name": "sharding_indexed", "configuration": {**inner, "index_location": "end"}}]
    document["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": list(spec.object_shape)}}
    document |= {"codecs": codecs, "attributes": attributes}
    if any(spec.frame.dims):
        document["dimension_names"] = list(spec.frame.dims)
    return {"zarr.json": document}


def _compressor_v2(spec: Spec) -> Document | None:
    chosen = spec.compression
    if chosen is None:
        return None
    if chosen.name != "blosc":
        return {"id": chosen.name, "level": chosen.level}
    shuffle = SHUFFLES.index(chosen.shuffle)
    return {"id": "blosc", "cname": chosen.cname, "clevel": chosen.level, "shuffle": shuffle, "blocksize": 0}


def _compressors_v3(spec: Spec) -> list[Document]:
    chosen = spec.compression
    if chosen is None:
        return []
    settings: dict[str, Any] = {"level": chosen.level}
    if chosen.name == "zstd":
        settings["checksum"] = False
    elif chosen.name == "blosc":
        settings = {"cname": chosen.cname, "clevel": chosen.level, "shuffle": chosen.shuffle, "blocksize": 0}
        settings["typesize"] = min(spec.dtype.itemsize, 255)
    return [{"name": chosen.name, "configuration": settings}]
