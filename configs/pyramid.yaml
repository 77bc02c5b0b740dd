# yaml-language-server: $schema=job.schema.json
# Writes a multiscale OME-Zarr image of a volume, and one small array to look at.
#
#     SOURCE=scan.tif LEVELS=5 arrayflow run configs/pyramid.yaml
steps:
  scales:
    op: pyramid
    source: ${SOURCE}
    target: ${OUT:-out}/raw.ome.zarr
    levels: ${LEVELS:-4} # with level 0
    chunks: 64
    method: mean # mode for labels

  thumbnail:
    op: downsample
    source: step:scales # level 0
    target: ${OUT:-out}/thumbnail.zarr
    factors: {z: 4, y: 8, x: 8}
    method: max # keeps small bright things in sight
