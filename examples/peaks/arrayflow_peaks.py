"""Local maxima, as an operation of arrayflow's."""

import numpy as np
import scipy.ndimage
from numpy.typing import NDArray

from arrayflow.extend import Box, Lazy, Need, Node, Reader, node_of, operation


class WindowMaximum(Node):
    """The largest value within `radius` of each element."""

    def __init__(self, source: Node, radius: int) -> None:
        self.radius, self.own_halo = radius, (radius,) * source.ndim
        super().__init__([source], parameters=radius, fill=source.fill)

    def needs(self, box: Box) -> list[Need]:
        return [(0, box.grow(self.own_halo).intersect(self.box))]

    def compute(self, box: Box, read: Reader) -> NDArray[np.generic]:
        ((_, around),) = self.needs(box)
        largest = scipy.ndimage.maximum_filter(read(0, around), 2 * self.radius + 1, mode="nearest")
        return np.asarray(largest[box.within(around)])


@operation
def peaks(source: Lazy, *, radius: int = 1, threshold: float = 0) -> Lazy:
    """Mark the elements that are the largest in their neighbourhood.

    Args:
        source: The image.
        radius: How far the neighbourhood reaches along each axis, in elements.
        threshold: A peak must be greater than this.
    """
    found: Lazy = (source == Lazy(WindowMaximum(node_of(source), radius))) & (source > threshold)
    return found
