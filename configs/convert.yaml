# yaml-language-server: $schema=job.schema.json
# Converts a file or a folder of slices into sharded Zarr, and that into a volume for Neuroglancer.
#
#     SOURCE=scan.tif arrayflow run configs/convert.yaml
steps:
  zarr:
    op: copy
    source: ${SOURCE} # from the environment
    target: ${OUT:-out}/raw.zarr # with a default; it may be a gs:// or s3:// URL
    dims: [z, y, x]
    voxel_size: {z: 290, y: 260, x: 260}
    units: nanometer
    chunks: 32 # what a reader fetches
    shards: [64, 128, 128] # what is stored as one file
    compression: zstd:3

  precomputed:
    op: copy
    source: step:zarr # the output of that step, which runs first
    target: ${OUT:-out}/raw.precomputed
    shards: null
