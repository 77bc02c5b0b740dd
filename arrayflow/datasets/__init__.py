"""Named variables that share dimensions, described the way that NetCDF and the CF conventions do it."""
