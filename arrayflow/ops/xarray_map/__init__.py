"""A function on blocks of an xarray Dataset."""
