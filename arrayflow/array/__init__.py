"""The array handle: views, reads and the commit loop."""
