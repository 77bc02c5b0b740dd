# yaml-language-server: $schema=job.schema.json
# Appends new steps to an archive, and brings its statistics up to date. Run it for each file that arrives:
# a file that was appended before adds nothing, and the statistics read only what is new.
#
#     DATASET=today.nc arrayflow run configs/daily.yaml
steps:
  archive:
    op: append
    source: ${DATASET}
    target: ${OUT:-out}/archive.zarr # The first run creates it.
    dim: time

  climatology:
    op: reduce
    source: step:archive
    target: ${OUT:-out}/climatology.zarr
    variables: [surface_temperature]
    by: time.month
    method: mean # or sum, min, max, std, count
