# yaml-language-server: $schema=job.schema.json
# Cell nuclei from the Allen Institute for Cell Science: a 60 x 256 x 256 fluorescence stack.
# `make demo` puts the TIFF in place, runs this job and draws the result.
steps:
  raw:
    op: copy
    source: out/demo/nuclei.tif
    target: out/demo/raw.zarr
    chunks: [32, 64, 64]
    dims: [z, y, x]

  scales:
    op: pyramid
    source: "step:raw"
    target: out/demo/raw.ome.zarr
    levels: 4

  smooth:
    op: map_blocks
    function: "scipy.ndimage:gaussian_filter"
    kwargs: {sigma: 1}
    halo: 4 # The filter reaches four sigmas.
    source: "step:raw"
    target: out/demo/smooth.zarr

  # Nuclei touch, so a threshold alone would join them. Shrink them apart, label the cores, and grow them back.
  shrunk:
    op: map_blocks
    function: "scipy.ndimage:minimum_filter"
    kwargs: {size: [3, 19, 19]}
    halo: [1, 9, 9]
    source: "step:smooth"
    target: out/demo/shrunk.zarr

  cores:
    op: segment
    threshold: 7500
    min_size: 100
    source: "step:shrunk"
    target: out/demo/cores.zarr

  nuclei:
    op: map_blocks
    function: "scipy.ndimage:maximum_filter"
    kwargs: {size: [3, 19, 19]}
    halo: [1, 9, 9]
    source: "step:cores"
    target: out/demo/labels.zarr
