# yaml-language-server: $schema=job.schema.json
# Applies a function to each block of a volume.
#
#     SOURCE=scan.tif arrayflow run configs/filter.yaml
steps:
  denoise:
    op: map_blocks
    function: scipy.ndimage:median_filter # module:name, installed or in the working directory
    kwargs: {size: 3}
    halo: 1 # as far as the function looks
    boundary: reflect # what lies beyond the edge
    source: ${SOURCE}
    target: ${OUT:-out}/denoised.zarr
    memory: 512MiB # for each task
    # region: ["20:30", null, null]  # Try it on a part first. The full run keeps the blocks that this finished.
