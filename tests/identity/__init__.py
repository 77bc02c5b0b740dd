"""Checks, from the outside, that a function runs again exactly when its result may have changed."""
