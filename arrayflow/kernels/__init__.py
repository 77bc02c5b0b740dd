"""NumPy in, NumPy out: compiled, cached on disk, and run with the GIL released.

Numba is slow to import, so plans import these modules only when a task needs them.
"""
