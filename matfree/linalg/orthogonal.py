"""Orthonormal bases of blocks."""

from collections.abc import Iterator

import numpy as np

from matfree.parallel.columns import Columns
from matfree.parallel.space import Block, Space

DEPENDENT = 1e-12


def orthonormal_range(space: Space, block: Block, floor: float | None = None) -> tuple[Block, np.ndarray]:
    """The left singular vectors of a block whose singular values pass `floor`, and those values. Collective.

    By default the floor is where columns are dependent up to rounding.
    """
    q, r = space.qr(block)
    if r.size == 0:
        return q, np.zeros(0)
    left, values, _ = space.team.once(np.linalg.svd, r, False)
    kept = values > (DEPENDENT * values[0] if floor is None else floor)
    return q @ left[:, kept], values[kept]


def new_directions(basis: Columns, block: Block, floor: float | None = None) -> tuple[Block, np.ndarray]:
    """Orthonormal directions that a block adds to an orthonormal basis, largest first, and their sizes. Collective.

    Directions no larger than `floor` are dropped; by default, those that rounding could have made.
    """
    space = basis.space
    if floor is None:
        floor = DEPENDENT * float(space.norms(block).max(initial=0.0))
    if not basis.count:
        return orthonormal_range(space, block, floor)
    directions, sizes = orthonormal_range(space, block - basis.combine(basis.gram(block)), floor)
    directions = directions[:, : space.size - basis.count]
    # Normalizing magnified what rounding had left along the basis. QR keeps the order of the directions.
    directions, triangle = space.qr(directions - basis.combine(basis.gram(directions)))
    sound = int(np.cumprod(np.diag(triangle) > 0.5).sum())
    return directions[:, :sound], sizes[:sound]


def completing_directions(basis: Columns, width: int) -> Iterator[Block]:
    """Blocks that make an orthonormal basis span its whole space. Append each before asking for the next."""
    space = basis.space
    for start in range(0, space.size, width):
        if basis.count == space.size:
            return
        # Any missing direction has a share of 1/size or more in some unit vector, so this floor cannot lose it.
        units = space.units(range(start, min(start + width, space.size)))
        yield new_directions(basis, units, 0.1 / space.size**0.5)[0] if basis.count else units
