"""Connected components and other labellings: found in blocks, and merged into ids for the whole array."""
