"""Convert between polygon rings and bridged rings, for label formats that have no holes or no parts.

A bridge is an edge that is traversed in both directions. It joins two rings into one, and has no area.
"""

import numpy as np

from sa_yolo.core.polygons import Rings, convert_to_geometry, convert_to_rings


def bridge_parts(rings: Rings) -> Rings:
    """Return one ring for each connected part, with its holes bridged to it.

    Holes run against their exterior, so the even-odd rule, the nonzero rule and the shoelace formula all agree.
    """
    import shapely

    parts = shapely.get_parts(shapely.orient_polygons(convert_to_geometry(rings)))
    return [join_rings(part_rings) for part_rings in map(convert_to_rings, parts) if part_rings]


def bridge_rings(rings: Rings) -> np.ndarray:
    """Return the whole region as one (points, 2) ring, which has no points if the region has no area."""
    return join_rings(bridge_parts(rings))


def join_rings(rings: Rings) -> np.ndarray:
    """Bridge `rings` into one, between nearby vertices. No vertex moves, and no ring changes direction."""
    if len(rings) < 2:
        return rings[0] if rings else np.zeros((0, 2), np.float32)
    if len(rings) > 2:  # join two spatial halves, because adding one ring at a time takes quadratic time
        starts = np.array([ring[0] for ring in rings])
        order = starts[:, np.ptp(starts, 0).argmax()].argsort()
        rings = [join_rings([rings[index] for index in half]) for half in np.array_split(order, 2)]
    first, second = rings
    second_index = _find_nearest_vertex(second, first[_find_nearest_vertex(first, second[0])])
    first_index = _find_nearest_vertex(first, second[second_index])
    loop = [second[second_index:], second[: second_index + 1]]
    return np.concatenate([first[: first_index + 1], *loop, first[first_index:]])


def remove_bridges(ring: np.ndarray) -> Rings:
    """Split a ring at its repeated vertices, and drop the loops with fewer than three. The fill does not change.

    Example:
        >>> outer, hole = [[0, 0], [9, 0], [0, 9]], [[1, 1], [1, 3], [3, 1]]
        >>> [ring.tolist() for ring in remove_bridges(np.array(outer + outer[:1] + hole + hole[:1]))]
        [[[0, 0], [9, 0], [0, 9]], [[1, 1], [1, 3], [3, 1]]]
    """
    points = np.ascontiguousarray(ring, np.float64).view(complex).ravel().tolist()  # hashed faster than tuples
    if len(set(points)) == len(points):
        return [ring] if len(ring) >= 3 else []
    loops = []
    open_path: dict[complex, int] = {}  # each vertex's index in `ring`, in path order
    for index, point in enumerate(points):
        if point in open_path:
            loop = []
            while point in open_path:
                loop.append(open_path.popitem()[1])
            loops.append(loop[::-1])
        open_path[point] = index
    return [ring[loop] for loop in (*loops, list(open_path.values())) if len(loop) >= 3]


def _find_nearest_vertex(ring: np.ndarray, point: np.ndarray) -> int:
    return int(((ring[:, 0] - point[0]) ** 2 + (ring[:, 1] - point[1]) ** 2).argmin())
