# yaml-language-server: $schema=job.schema.json
# Cell nuclei from the Allen Institute for Cell Science: a 60 x 256 x 256 fluorescence stack.
# `make demo` puts the TIFF in place, runs this job and draws the result.
# A step with no target is fused into the steps that read it, or else kept in their scratch.
steps:
  scales:
    op: pyramid
    source: out/demo/nuclei.tif
    target: out/demo/raw.ome.zarr
    chunks: [32, 64, 64]
    dims: [z, y, x]
    levels: 4

  smooth: {op: gaussian, source: "step:scales", sigma: 2}

  bright:
    op: compute
    expression: smooth >= 8500
    inputs: {smooth: "step:smooth"}

  clumps: {op: segment, source: "step:bright", min_size: 500}

  # Nuclei that touch are one clump. Each has a middle that is far from the background, with a neck between them.
  depth: {op: distance, source: "step:clumps", max_distance: 24}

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
    intensity: "step:scales"
    target: out/demo/nuclei.parquet

  crops:
    op: crops
    source: "step:nuclei"
    image: "step:scales"
    margin: 4
    target: out/demo/crops
