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
    op: gaussian
    sigma: 2
    source: "step:raw"
    target: out/demo/smooth.zarr

  clumps:
    op: segment
    threshold: 8500
    min_size: 500
    source: "step:smooth"
    target: out/demo/clumps.zarr

  # Nuclei that touch are one clump. Each has a middle that is far from the background, with a neck between them.
  depth:
    op: distance
    max_distance: 24
    source: "step:clumps"
    target: out/demo/depth.zarr

  nuclei:
    op: watershed
    invert: true # from the peaks
    min_depth: 2 # A peak that is less than this above its neck is no nucleus of its own.
    min_size: 500
    source: "step:depth"
    mask: "step:clumps"
    target: out/demo/labels.zarr

  overlay:
    op: overlay
    source: "step:nuclei"
    image: "step:scales"
    name: nuclei

  table:
    op: measure
    source: "step:nuclei"
    intensity: "step:raw"
    target: out/demo/nuclei.parquet

  crops:
    op: crops
    source: "step:nuclei"
    image: "step:raw"
    margin: 4
    target: out/demo/crops
