# yaml-language-server: $schema=job.schema.json
# Labels the bright objects of a volume, and makes a pyramid of the labels.
#
#     SOURCE=scan.tif THRESHOLD=9000 arrayflow run configs/segment.yaml
steps:
  objects:
    op: segment
    source: ${SOURCE}
    target: ${OUT:-out}/objects.zarr
    threshold: ${THRESHOLD:-9000}
    connectivity: 6 # by faces; 26 joins corners too
    min_size: 1e2 # voxels
    ids: sequential # or stable, so that an edit renames no other object

  scales:
    op: pyramid
    source: step:objects
    target: ${OUT:-out}/objects.ome.zarr
    levels: 3 # by the mode, since these are labels
