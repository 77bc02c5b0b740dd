# yaml-language-server: $schema=job.schema.json
# From a noisy volume to a table of its objects, with those that touch split apart.
#
#     SOURCE=scan.tif THRESHOLD=9000 arrayflow run configs/objects.yaml
steps:
  clean:
    op: median # or gaussian, with sigma
    source: ${SOURCE}
    target: ${OUT:-out}/clean.zarr
    size: 3

  closed:
    op: morphology
    source: step:clean
    target: ${OUT:-out}/closed.zarr
    operation: close # fills dark specks; also erode, dilate and open
    radius: 1

  depth:
    op: distance
    source: step:closed
    target: ${OUT:-out}/depth.zarr
    threshold: ${THRESHOLD:-9000}
    max_distance: 20 # in the voxel size's units; over the radius of the largest object

  middles:
    op: segment
    source: step:depth
    target: ${OUT:-out}/middles.zarr
    threshold: 2 # deeper than the necks between objects

  split:
    op: watershed
    source: step:depth
    seeds: step:middles # or min_depth, with no seeds
    mask: step:depth
    invert: true
    target: ${OUT:-out}/split.zarr

  proofread:
    op: relabel
    source: step:split
    target: ${OUT:-out}/proofread.zarr
    mapping: {2: 1, 3: 0} # joins two and drops one; or the path of a Parquet table

  table:
    op: measure
    source: step:proofread
    intensity: ${SOURCE}
    target: ${OUT:-out}/objects.parquet

  crops:
    op: crops # a table of samples, to train on
    source: step:proofread
    image: ${SOURCE}
    margin: 4
    target: ${OUT:-out}/crops
