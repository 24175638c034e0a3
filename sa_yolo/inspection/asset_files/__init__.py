"""Read a list of towers or bays from a table or a GIS file."""

from collections.abc import Mapping
from pathlib import Path

from sa_yolo.inspection.asset_files.asset import Asset, deserialize_assets, serialize_assets

__all__ = ["Asset", "deserialize_assets", "read_assets", "serialize_assets"]


def read_assets(path: Path, columns: Mapping[str, str] | None = None, crs: str | None = None) -> list[Asset]:
    """Read an asset file, detecting its format from its content, and log which columns were used.

    Args:
        path: A CSV file, a workbook, GeoJSON, KML, KMZ, a GeoPackage, or a shapefile, which may be zipped.
        columns: The header or the column letter for any of `name`, `latitude`, `longitude` and `criticality`.
        crs: The coordinate system, such as "EPSG:27700". By default the file's own, or else WGS 84.

    Returns:
        The assets in WGS 84, with unique names.

    Raises:
        UserError: If the file is invalid or ambiguous.

    Example:
        >>> read_assets(Path("towers.csv"), {"name": "Pole ID"})[0].location  # doctest: +SKIP
        (46.8426, -91.9943)
    """
    from sa_yolo.inspection.asset_files.reader import read_asset_file  # `predict` does not need the GIS libraries

    return read_asset_file(path, columns or {}, crs)
