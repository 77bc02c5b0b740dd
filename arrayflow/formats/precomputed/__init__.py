"""Neuroglancer precomputed: scales of (x, y, z, channel), with x fastest and cropped edge chunks."""
