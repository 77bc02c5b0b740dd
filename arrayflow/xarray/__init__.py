"""arrayflow in xarray: `engine="arrayflow"`, and `.arrayflow` on a Dataset or DataArray.

xarray imports this whenever it looks for backends, so the rest of arrayflow loads only when it is used.
"""

from arrayflow.errors import require

require("xarray", "xarray", "arrayflow.xarray")

from arrayflow.xarray.accessor import Accessor
from arrayflow.xarray.backend import Backend

__all__ = ["Accessor", "Backend"]
