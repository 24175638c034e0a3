"""The stored state of a view. Its coordinates are the pixels of its first image."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


class Reference(NamedTuple):
    """One appearance of a view, such as by day or by night.

    Args:
        slot: Identifies its stored texture.
        size: The original image's width and height.
        to_view: The homography from that image's pixels to the view's.
        sharpness: Relative to the view's sharpest reference, so that a gradual loss of focus accumulates.
    """

    slot: int
    size: list[int]
    to_view: list[list[float]]
    sharpness: float = 1.0


@dataclass
class CameraView:
    """One direction of a camera, such as a preset.

    Args:
        index: Unique within the camera, from 0.
        references: The most recently matched one first.
        signature: Its latest image's `compute_signature`, as bytes in hexadecimal.
        is_established: Whether it is expected, so that seeing it does not mean that the camera has moved.
        may_be_cover: Whether it began as a loss of all texture, which is a cover unless it recurs as a preset does.
        visit_count: The number of runs of consecutive images that have shown it.
        longest_visit: The length of the longest run before the current one.
        last_sequence: The camera's image count when it was last seen.
        last_reference_count: `image_count` when a reference was last added.
        defect_boxes: Where defects are or were, whose texture is not part of the background.
    """

    index: int
    size: list[int]
    references: list[Reference] = field(default_factory=list)
    signature: str = ""
    is_established: bool = False
    may_be_cover: bool = False
    image_count: int = 0
    visit_count: int = 0
    longest_visit: int = 0
    last_sequence: int = 0
    last_reference_count: int = 0
    defect_boxes: list[list[float]] = field(default_factory=list)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "CameraView":
        return replace(cls(**data), references=[Reference(*values) for values in data["references"]])
