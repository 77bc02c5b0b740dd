# yaml-language-server: $schema=job.schema.json
# Stitches two skewed stacks, straightens them and lists their spots. The last step needs scikit-image.
#
#     SOURCE=scan.tif arrayflow run configs/lightsheet.yaml
steps:
  stitched: # With no target, it is fused into the next step.
    op: mosaic
    tiles: # two halves of one stack, which stand in for your own tiles
      - {path: "${SOURCE}", select: {2: ":30"}}
      - {path: "${SOURCE}", select: {2: "20:"}}
    positions: [[0, 0], [0, 20]] # on y and x; or leave it to the tiles' own coordinates

  straight:
    op: resample
    source: step:stitched
    target: ${OUT:-out}/straight.zarr
    matrix: [[1, 0, 0], [0, 1, 0], [-0.5, 0, 1]] # Each slice moves half an element further along x.

  spots:
    op: collect
    function: skimage.feature:peak_local_max
    kwargs: {min_distance: 2, threshold_abs: 40000, exclude_border: false}
    halo: 4
    source: step:straight
    target: ${OUT:-out}/spots.parquet
