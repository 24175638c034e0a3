"""An asset, and its stored form."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sa_yolo.core.geodesy import LatLon


class Asset(NamedTuple):
    """A tower, a bay, or a group of images that substitutes for one.

    Args:
        name: Unique within its list.
        location: A point of the asset, or None if the list gives no position.
        rings: The closed boundaries of all its polygons and their holes, filled by the even-odd rule.
        criticality: A higher value ranks its defects higher.
        points: Its points, if it has any besides `location`.
    """

    name: str
    location: LatLon | None = None
    rings: Sequence[Sequence[LatLon]] = ()
    criticality: float | None = None
    points: Sequence[LatLon] = ()


def serialize_assets(assets: Sequence[Asset]) -> list[dict[str, Any]]:
    """Return one JSON object per asset, without the fields that have their default value."""
    return [
        {
            field: _convert_sequences(value, list)
            for field, value in asset._asdict().items()
            if value is not None and value != ()
        }
        for asset in assets
    ]


def deserialize_assets(values: Sequence[Any]) -> list[Asset]:
    """Invert `serialize_assets`. Also accepts the `[name, location, polygon]` lists of findings.json version 1."""
    assets = []
    for value in values:
        if not isinstance(value, dict):
            name, location, polygon, *_ = value
            value = {"name": name, "location": location, "rings": [polygon] if polygon else []}
        assets.append(Asset(**{field: _convert_sequences(content, tuple) for field, content in value.items()}))
    return assets


def _convert_sequences(value: Any, sequence_type: type) -> Any:
    if isinstance(value, list | tuple):
        return sequence_type(_convert_sequences(item, sequence_type) for item in value)
    return value
