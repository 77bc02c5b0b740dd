"""What another package needs to add a node, or an operation that works in Python, in job files and as a command.

docs/extending.md has a whole example.
"""

from arrayflow.api.lazy import Lazy, node_of
from arrayflow.expr.node import Need, Node, Reader
from arrayflow.geometry import Box
from arrayflow.geometry.axes import Axes, PerAxis
from arrayflow.plan.expressions import operation
from arrayflow.plan.request import Destination, Options, Source
from arrayflow.plan.value_types import CommandDefault, Role, WrittenAs
from arrayflow.stores import Location

__all__ = [
    "Axes",
    "Box",
    "CommandDefault",
    "Destination",
    "Lazy",
    "Location",
    "Need",
    "Node",
    "Options",
    "PerAxis",
    "Reader",
    "Role",
    "Source",
    "WrittenAs",
    "node_of",
    "operation",
]
