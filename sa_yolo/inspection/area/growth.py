"""Compare a defect's regions in two registered images."""

import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from sa_yolo.inspection.area.region import Z_SCORE, Region, compute_boundary_error, orient_homography, project_geometry

if TYPE_CHECKING:
    from shapely import Geometry

SizeChange = Literal["larger", "smaller", "no clear change"]

BOX_MARGIN = 1.25**2  # the boxes of an unchanged object differ by less than a quarter in side length
_BOX_NOISE = 2.0  # pixels per side
_REPEATABILITY_ERROR = 0.09  # of one mask's area under another view or light; see benchmarks/findings/growth.py
_MEDIAN_ERROR_PER_DEVIATION = 1.86  # a median's standard error, times sqrt(n), over the median absolute deviation
_MIN_PART_OVERLAP = 0.5  # as a fraction of the smaller region


class AreaRatio(NamedTuple):
    """A later area over an earlier one. The defaults describe a ratio of boxes.

    Args:
        margin: The 95% interval is from `value / margin` to `value * margin`.
        is_mask: Whether two masks were compared, and not two boxes.
        is_lower_bound: Whether the later mask is cut by its image's border, beyond which it may have grown.
    """

    value: float
    margin: float = BOX_MARGIN
    is_mask: bool = False
    is_lower_bound: bool = False

    @property
    def low(self) -> float:
        return self.value / self.margin

    @property
    def high(self) -> float | None:
        return None if self.is_lower_bound else self.value * self.margin

    @property
    def change(self) -> SizeChange:
        """A change is clear if the interval excludes 1."""
        if self.value > self.margin:
            return "larger"
        return "smaller" if self.value < 1 / self.margin and not self.is_lower_bound else "no clear change"


def compare_regions(
    earlier: Region, later: Region, homography: np.ndarray, registration_error: float = 0.0
) -> AreaRatio | None:
    """Return the growth from `earlier` to `later`, or None if no part of both is in both images.

    Masks are compared on the part of the scene that both images show. Unless both have a mask, their boxes are
    compared, which requires images that differ by little rotation.

    Args:
        earlier: The defect in the earlier image.
        later: The defect in the later image.
        homography: (3, 3), from the earlier image's pixels to the later one's.
        registration_error: The relative error of the homography's area scale at the defect.

    Example:
        >>> square = np.float32([[20, 20], [60, 20], [60, 60], [20, 60]])
        >>> regions = [Region((20, 20, 80, 60), [ring], (99, 99)) for ring in (square, square * (1.5, 1) - (10, 0))]
        >>> ratio = compare_regions(*regions, np.eye(3))
        >>> ratio.value, ratio.change
        (1.5, 'larger')
    """
    homography = orient_homography(homography)
    if not (earlier.is_mask and later.is_mask):
        return _compare_boxes(earlier, later, homography)
    inverse = np.linalg.inv(homography)
    earlier_in_later = _clip_geometry(project_geometry(earlier.geometry, homography), later.image_size)
    later_in_earlier = _clip_geometry(project_geometry(later.geometry, inverse), earlier.image_size)
    if earlier_in_later is None or later_in_earlier is None:
        return None
    earlier_part = project_geometry(earlier_in_later, inverse)
    later_part = project_geometry(later_in_earlier, homography)
    assert earlier_part is not None
    assert later_part is not None
    # A leak that grows contains its earlier region, and one that dries lies inside it. The rest is error.
    overlap = earlier_in_later.buffer(0).intersection(later.geometry).area
    mismatch = 1 - overlap / min(earlier_in_later.area, later_part.area)
    error = math.hypot(registration_error, mismatch, *map(compute_mask_error, (earlier_part, later_part)))
    return AreaRatio(later_part.area / earlier_in_later.area, math.exp(Z_SCORE * error), True, later.is_cut)


def compare_box_areas(earlier_area: float, later_area: float) -> AreaRatio:
    """Return the ratio of two box areas in pixels of one view. A change within the boxes' noise is none."""
    is_noise = abs(math.sqrt(later_area) - math.sqrt(earlier_area)) <= _BOX_NOISE
    return AreaRatio(1.0 if is_noise else later_area / earlier_area)


def compute_mask_error(geometry: "Geometry") -> float:
    """Return the relative error with which the area of a mask repeats in another image."""
    return math.hypot(_REPEATABILITY_ERROR, compute_boundary_error(geometry))


def combine_ratios(ratios: Sequence[AreaRatio]) -> AreaRatio:
    """Return the median of several measurements of one change. Those of masks take precedence, and then whole ones.

    Their spread widens the interval. Their count never narrows it below one measurement's, because lighting and a
    model's bias do not average out.
    """
    preferred = max((ratio.is_mask, not ratio.is_lower_bound) for ratio in ratios)
    ratios = [ratio for ratio in ratios if (ratio.is_mask, not ratio.is_lower_bound) == preferred]
    value = statistics.median(ratio.value for ratio in ratios)
    if not ratios[0].is_mask:
        return AreaRatio(value)
    deviation = statistics.median(abs(math.log(ratio.value / value)) for ratio in ratios)
    spread = Z_SCORE * _MEDIAN_ERROR_PER_DEVIATION * deviation / math.sqrt(len(ratios))
    log_margin = math.hypot(math.log(statistics.median(ratio.margin for ratio in ratios)), spread)
    return ratios[0]._replace(value=value, margin=math.exp(log_margin))


def find_connected_parts(
    earlier: Sequence[Region], later: Sequence[Region], homography: np.ndarray
) -> tuple[list[int], list[int]]:
    """Return the indices of the masks that are one leak, which may have split into parts or joined another.

    Pass each side's `Region.from_parts` to `compare_regions`, so that neither counts as a change of area.

    Args:
        earlier: The masks of one class in the earlier image. The first is the leak's.
        later: The same for the later image.
        homography: From the earlier image's pixels to the later one's.
    """
    if len(earlier) == len(later) == 1:
        return [0], [0]
    homography = orient_homography(homography)
    sides = (
        [project_geometry(region.geometry, homography) for region in earlier],
        [region.geometry for region in later],
    )
    indices = ([0], [0])
    pending = [(0, 0), (1, 0)]
    while pending:
        side, index = pending.pop()
        for other_index, other in enumerate(sides[1 - side]):
            if other_index not in indices[1 - side] and _are_overlapping(sides[side][index], other):
                indices[1 - side].append(other_index)
                pending.append((1 - side, other_index))
    return indices


def _are_overlapping(first: "Geometry | None", second: "Geometry | None") -> bool:
    if first is None or second is None:
        return False
    return first.buffer(0).intersection(second.buffer(0)).area >= _MIN_PART_OVERLAP * min(first.area, second.area)


def _clip_geometry(geometry: "Geometry | None", image_size: tuple[int, int]) -> "Geometry | None":
    """Return the part inside an image, or None if it is less than a pixel."""
    import shapely

    if geometry is None:
        return None
    left, top, right, bottom = geometry.bounds
    if min(left, top, image_size[0] - right, image_size[1] - bottom) < 0:
        # Rounding in a projection can make rings that touch cross, which buffer(0) repairs.
        geometry = geometry.buffer(0).intersection(shapely.box(0, 0, *image_size))
    return geometry if geometry.area >= 1 else None


def _compare_boxes(earlier: Region, later: Region, homography: np.ndarray) -> AreaRatio | None:
    centre = (earlier.box[0] + earlier.box[2]) / 2, (earlier.box[1] + earlier.box[3]) / 2
    depth = float(homography[2] @ (*centre, 1))
    if depth <= 0:
        return None
    return compare_box_areas(earlier.box_area * float(np.linalg.det(homography)) / depth**3, later.box_area)
