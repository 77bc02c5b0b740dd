"""xarray-beam, with the blocks, the arithmetic and the zarrs that Dask gets."""

from __future__ import annotations

from typing import Any

from benchmarks.case import LEVELS, Case, Work

# One worker, in this process: with more, the runner would listen on every interface.
FLAGS = ["--runner=FnApiRunner"]


def pyramid(case: Case) -> Work:
    import apache_beam as beam
    import dask.array as da
    import xarray as xr
    import xarray_beam as xbeam
    from zarr.codecs import ZstdCodec

    from benchmarks.tools.dask import BLOCK, window_sum

    def halve(key: Any, block: Any) -> tuple[Any, Any]:
        values = block["0"].values
        windows = values.reshape([size for n in values.shape for size in (n // 2, 2)])
        mean = (window_sum(windows, (1, 3, 5)) / 8).round().astype(values.dtype)
        return key.with_offsets(**{dim: n // 2 for dim, n in key.offsets.items()}), xr.Dataset({"0": (dims, mean)})

    def work() -> None:
        data = da.from_zarr(case.source, chunks=(BLOCK,) * 3)
        chunks = dict(zip(dims, case.chunks, strict=True))
        with beam.Pipeline(argv=FLAGS) as pipeline:
            blocks = pipeline | xbeam.DatasetToChunks(xr.Dataset({"0": (dims, data)}), dict.fromkeys(dims, BLOCK))
            for level in range(LEVELS):
                if level:
                    data, blocks = data[::2, ::2, ::2], blocks | f"halve {level}" >> beam.MapTuple(halve)
                if BLOCK >> level < max(case.chunks):
                    blocks |= f"join {level}" >> xbeam.ConsolidateChunks(chunks)
                template = xbeam.make_template(xr.Dataset({"0": (dims, data)}))
                template["0"].encoding = {"compressors": [ZstdCodec(level=1)]}
                writer = xbeam.ChunksToZarr(f"{case.target}/{level}", template, chunks, zarr_format=3)
                _ = blocks | f"write {level}" >> writer

    dims = ("z", "y", "x")
    return work


def dataset(case: Case) -> Work:
    import apache_beam as beam
    import xarray as xr
    import xarray_beam as xbeam

    from benchmarks.tools.dask import series_encoding

    def work() -> None:
        source = xr.open_zarr(case.source, chunks=None)
        template, encoding = xbeam.make_template(source), series_encoding(source)
        for name, own in encoding.items():
            template[name].encoding = own
        sizes, stored = dict(source.sizes), dict(zip(source.day.dims, encoding["day"]["chunks"], strict=True))
        before, after = sizes | {"time": 32}, stored | {"latitude": 40}
        with beam.Pipeline(argv=FLAGS) as pipeline:
            _ = (
                pipeline
                | xbeam.DatasetToChunks(source, before, split_vars=True)
                | xbeam.Rechunk(sizes, before, after, itemsize=4, max_mem=2**29)
                | xbeam.ChunksToZarr(case.target, template, stored, zarr_format=3)
            )

    return work
