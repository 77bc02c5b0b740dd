"""Scores weather forecasts against the truth, for each variable and lead time. The scores are plain xarray.

    python pipelines/beam_evaluate.py forecasts.zarr truth.zarr out/scores.zarr

The forecasts lie on time (of their start), lead, latitude and longitude. The truth lies on time and the same grid.
Any other flag is Beam's. README.md has those for Dataflow.
"""

from __future__ import annotations

import argparse
from typing import Any

import apache_beam as beam
import numpy as np
import xarray as xr
from apache_beam.options.pipeline_options import PipelineOptions

import arrayflow as af


def scores(forecast: Any, truth: Any) -> Any:
    """The area-weighted RMSE, the bias, and the correlation of the anomalies from the truth's monthly climatology."""
    names = [name for name in forecast.data_vars if name in truth]
    is_verified = (forecast.time + forecast.lead).isin(truth.time).all("lead")
    forecast = forecast[names].isel(time=is_verified)
    valid = forecast.time + forecast.lead

    normal = truth[names].groupby("time.month").mean().sel(month=valid.dt.month).drop_vars("month")
    observed = truth[names].rename(time="valid").sel(valid=valid).drop_vars("valid")

    def mean(values: Any) -> Any:
        return values.weighted(np.cos(np.deg2rad(values.latitude))).mean(("time", "latitude", "longitude"))

    error, predicted, actual = forecast - observed, forecast - normal, observed - normal
    found = {
        "rmse": mean(error**2) ** 0.5,
        "bias": mean(error),
        "acc": mean(predicted * actual) / (mean(predicted**2) * mean(actual**2)) ** 0.5,
    }
    return xr.Dataset({f"{name}_{score}": values[name] for score, values in found.items() for name in names})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("forecast")
    parser.add_argument("truth")
    parser.add_argument("target")
    parser.add_argument("--memory", default="2GiB", help="for each task; a worker runs one on each of its cores")
    args, beam_flags = parser.parse_known_args()

    result = scores(af.open_dataset(args.forecast, decode_timedelta=True), af.open_dataset(args.truth))
    plan = af.plan.copy(result, args.target, memory=args.memory)
    print(plan.explain())
    # A later --runner wins. With none at all, Beam would download one.
    with beam.Pipeline(options=PipelineOptions(["--runner=FnApiRunner", *beam_flags])) as pipeline:
        _ = pipeline | plan.to_beam() | "Print the report" >> beam.Map(print)


if __name__ == "__main__":
    main()
