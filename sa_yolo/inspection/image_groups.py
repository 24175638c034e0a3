"""Group images by camera stop or by directory, for a survey with no asset list."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

import numpy as np

from sa_yolo.core.geodesy import SpatialIndex, apply_offset, compute_offset
from sa_yolo.inspection.asset_files import Asset
from sa_yolo.inspection.survey import SurveyImage

_STOP_RADIUS = 60.0  # metres
_MAX_STOP_DIRECTORY_COUNT = 3  # in a stop's name
_CAMERA_DIRECTORY_PATTERN = re.compile(r"DCIM|\d{3}[A-Z_]{3,5}\d?|DJI_\d+\w*")


class CameraStops:
    """Clusters of the images that have a location.

    Args:
        images: The survey's images.
        directories: The result of `get_directory_names`.

    Attributes:
        stop_by_image: The stop of each image that has a location.
    """

    def __init__(self, images: Sequence[SurveyImage], directories: Mapping[str, str]) -> None:
        self._index = SpatialIndex(_STOP_RADIUS)
        clusters: list[list[SurveyImage]] = []
        for image in images:
            if image.location:
                neighbours = self._index.find_neighbours(image.location)
                if neighbours:
                    clusters[neighbours[0]].append(image)
                else:
                    self._index.add_location(len(clusters), image.location)
                    clusters.append([image])
        has_multiple_directories = len(set(directories.values())) > 1
        self._stops = []
        for ordinal, cluster in enumerate(clusters, 1):
            suffix = f" ({_list_directories(cluster, directories)})" if has_multiple_directories else ""
            self._stops.append(Asset(f"Stop {ordinal}{suffix}", _compute_median_location(cluster)))
        self.stop_by_image = {
            image: stop for stop, cluster in zip(self._stops, clusters, strict=True) for image in cluster
        }

    def find_stop(self, location: tuple[float, float]) -> Asset | None:
        """Return the stop whose first image is nearest to `location`, if one is within the stop radius."""
        return next((self._stops[index] for index in self._index.find_neighbours(location)), None)


def parse_source_path(source: str) -> PurePosixPath:
    return PurePosixPath(source.replace("\\", "/"))


def get_directory_names(images: Sequence[SurveyImage]) -> dict[str, str]:
    """Return each source's directory, relative to the common ancestor. A stream maps to its own address."""
    directories = {}
    for source in dict.fromkeys(image.source for image in images):
        parts = [
            part for part in parse_source_path(source).parent.parts if not _CAMERA_DIRECTORY_PATTERN.fullmatch(part)
        ]
        directories[source] = [source] if "://" in source else parts
    is_level_common = [len(set(level)) == 1 for level in zip(*directories.values(), strict=False)]
    common_depth = [*is_level_common, False].index(False)
    names = {source: "/".join(parts[common_depth:] or parts[-1:]) for source, parts in directories.items()}
    return {source: name or "All photos" for source, name in names.items()}


def _list_directories(images: Sequence[SurveyImage], directories: Mapping[str, str]) -> str:
    """Return the directories of `images`, most frequent first."""
    names = [name for name, _ in Counter(directories[image.source] for image in images).most_common()]
    omitted_count = len(names) - _MAX_STOP_DIRECTORY_COUNT
    return ", ".join(names[:_MAX_STOP_DIRECTORY_COUNT]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def _compute_median_location(images: Sequence[SurveyImage]) -> tuple[float, float]:
    locations = [image.location for image in images if image.location]
    offsets = [compute_offset(locations[0], location) for location in locations]
    latitude, longitude = apply_offset(locations[0], np.median(offsets, axis=0))
    return round(latitude, 7), round(longitude, 7)
