# yaml-language-server: $schema=job.schema.json
# Turns a dataset of maps into one of time series, and writes a coarser one.
#
#     DATASET=sst.nc arrayflow run configs/rechunk.yaml
steps:
  series:
    op: copy
    source: ${DATASET} # a NetCDF file or a Zarr group
    target: ${OUT:-out}/series.zarr
    chunks: {time: -1, latitude: 8, longitude: 64} # -1 is all of it; the others keep theirs

  coarse:
    op: downsample
    source: ${DATASET}
    target: ${OUT:-out}/coarse.zarr
    variables: [surface_temperature] # Their coordinates come along.
    factors: {latitude: 3, longitude: 3} # Missing values are left out of each mean.
