"""Explain an asset list that matches no image: swapped axes, a wrong sign, or another area."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sa_yolo.core.geodesy import LatLon, compute_great_circle_distances
from sa_yolo.inspection.asset_files import Asset

if TYPE_CHECKING:
    from sa_yolo.inspection.asset_locator import AssetLocator

_MAX_SAMPLE_COUNT = 200  # of image locations
_MAX_FIT_DISTANCE = 1000.0  # metres; a correction that brings an asset this near to an image is not a coincidence


def explain_unmatched_assets(
    assets: Sequence[Asset], locator: "AssetLocator", image_locations: Sequence[LatLon], radius: float
) -> str:
    """Return the warning for a survey with no image within `radius` metres of an asset.

    Args:
        assets: The assets that have a location.
        locator: The index of `assets`.
        image_locations: The images' locations; not empty.
        radius: The distance within which an image belongs to an asset.
    """
    samples = image_locations[:: len(image_locations) // _MAX_SAMPLE_COUNT + 1]
    asset_locations = np.array([asset.location for asset in assets])
    distance, index = min(
        (distances.min(), int(distances.argmin()))
        for distances in (compute_great_circle_distances(sample, asset_locations) for sample in samples)
    )
    length = f"{distance:,.0f} m" if distance < 10_000 else f"{distance / 1000:,.0f} km"
    summary = f"No image is within {radius:g} m of any asset. The nearest, {assets[index].name}, is {length} away."
    if distance > _MAX_FIT_DISTANCE:
        for is_swapped, latitude_sign, longitude_sign in itertools.product((False, True), (1, -1), (1, -1)):
            # Applying the error to the images finds the same matches as correcting the assets.
            locations = np.multiply(samples, (latitude_sign, longitude_sign))[:, :: -1 if is_swapped else 1].tolist()
            if any(abs(row[0]) <= 90 and locator.find_within(tuple(row), _MAX_FIT_DISTANCE) for row in locations):
                return f"{summary} {_describe_correction(is_swapped, latitude_sign, longitude_sign)}"
    return f"{summary} Check that --assets lists this site, and name its coordinate system with --asset-crs."


def _describe_correction(is_swapped: bool, latitude_sign: int, longitude_sign: int) -> str:
    corrections = ["latitude and longitude swapped"] if is_swapped else []
    if latitude_sign < 0:
        corrections.append("the sign of the latitude changed (south is negative)")
    if longitude_sign < 0:
        corrections.append("the sign of the longitude changed (west is negative)")
    remedy = "Correct the file, or name its columns with --asset-columns." if is_swapped else "Correct the file."
    return f"The assets would fit with {', and '.join(corrections)}. {remedy}"
