"""`af.Lazy`, and the NumPy functions that work on it."""
