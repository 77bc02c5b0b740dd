# yaml-language-server: $schema=job.schema.json
# Runs your own functions over a volume. These two from scikit-image stand where networks would.
#
#     SOURCE=scan.tif arrayflow run configs/model.yaml
steps:
  bright:
    op: blend
    function: skimage.util:img_as_bool # gets exactly one patch, or with `batch` that many
    source: ${SOURCE}
    target: ${OUT:-out}/bright.zarr
    patch: 32
    overlap: 8
    dtype: uint8 # float32 by default
    # setup: mylab.models:load # once in each worker process; its result is passed as state=
    # depends_on: weights.pt # New weights make the output stale.
    # resources: {GPU: 1}

  objects:
    op: segment_with
    function: skimage.measure:label # labels one block with its halo
    source: step:bright
    target: ${OUT:-out}/instances.zarr
    halo: 8 # about the size of an object
    min_overlap: 0.5
