# yaml-language-server: $schema=job.schema.json
# From slices of electron microscopy to neurons. The settings suit 8-bit FIB-SEM with voxels of 10 nm.
#
#     SOURCE=slices arrayflow run configs/neurons.yaml
steps:
  image:
    op: pyramid
    source: ${SOURCE}
    target: ${OUT:-out}/em.ome.zarr
    dims: [z, y, x]
    voxel_size: 10
    units: nanometer
    chunks: 32
    shards: 128

  fine: {op: gaussian, source: "step:image", sigma: 1.5}
  coarse: {op: gaussian, source: "step:image", sigma: 3}
  boundaries: # Membranes are darker than what lies around them. A trained network does this far better.
    op: compute
    expression: "clip(0.5 + (coarse - fine) / 128, 0, 1)"
    inputs: {fine: "step:fine", coarse: "step:coarse"}
    target: ${OUT:-out}/boundaries.zarr

  fragments:
    op: watershed
    source: step:boundaries
    target: ${OUT:-out}/fragments.zarr
    min_depth: 0.1

  neurons: # It also keeps each fragment's neuron, in neurons.zarr.parquet.
    op: agglomerate
    source: step:fragments
    boundaries: step:boundaries
    target: ${OUT:-out}/neurons.zarr
    threshold: 0.46

  contacts:
    op: region_graph
    source: step:neurons
    boundaries: step:boundaries
    target: ${OUT:-out}/contacts.parquet

  table:
    op: measure
    source: step:neurons
    intensity: step:image
    target: ${OUT:-out}/neurons.parquet

  large: # Specks make poor meshes. The others keep their ids.
    op: relabel
    source: step:neurons
    min_size: 1000
    table: ${OUT:-out}/sizes.parquet

  meshes: # To look at them: arrayflow view out/em.ome.zarr out/neurons.zarr out/meshes
    op: mesh
    source: step:large
    target: ${OUT:-out}/meshes
