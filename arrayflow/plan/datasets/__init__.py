"""Plans for whole datasets. Each variable has an operation of its own, and a bundle makes them one step."""
