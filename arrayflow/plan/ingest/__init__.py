"""The plans that write tables of samples."""
