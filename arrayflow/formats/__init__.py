"""Metadata, keys and chunk encodings."""
