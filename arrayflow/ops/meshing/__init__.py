"""Surface meshes of labelled objects."""
