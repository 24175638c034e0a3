"""Read shapefiles and GeoPackages with GDAL.

GDAL opens only a private copy, under a fixed name and with a verified signature. So a file cannot select a driver that
opens other files or addresses, such as VRT, and SQLite writes no journal beside the user's file.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import shapely

from sa_yolo.inspection.asset_files.layer import AssetFileError, Layer

SHAPEFILE_SIGNATURE = b"\0\0\x27\x0a"
GEOPACKAGE_SIGNATURE = b"SQLite format 3\0"
SHAPEFILE_SIDECARS = (".shx", ".dbf", ".prj", ".cpg")
GEOPACKAGE_SIDECARS = (".gpkg-wal",)  # has the edits of a GIS program that is still open


def read_gdal_layers(name: str, content: bytes, sidecars: Mapping[str, bytes]) -> list[Layer]:
    """Return each layer that has geometry.

    Args:
        name: The layer name of a shapefile.
        content: The content of the .shp or .gpkg file.
        sidecars: The content of the files with the same stem, by lower-case suffix.
    """
    try:
        import pyogrio
        from pyogrio.errors import DataLayerError, DataSourceError
    except ImportError:
        raise AssetFileError(
            "a shapefile or a GeoPackage needs pyogrio. Run `pip install pyogrio`, or export the layer as GeoJSON."
        ) from None

    is_shapefile = content.startswith(SHAPEFILE_SIGNATURE)
    assert is_shapefile or content.startswith(GEOPACKAGE_SIGNATURE)
    if is_shapefile and (missing := [suffix for suffix in (".shx", ".dbf") if suffix not in sidecars]):
        raise AssetFileError(f"the shapefile has no {' or '.join(missing)} file. Keep all of its files together.")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "assets.shp" if is_shapefile else "assets.gpkg")
        path.write_bytes(content)
        for suffix, sidecar in sidecars.items():
            path.with_suffix(suffix).write_bytes(sidecar)
        source = str(path) if is_shapefile else f'GPKG:"{path}"'  # the prefix excludes the generic SQLite driver
        layers = []
        try:
            for layer_name, geometry_type in pyogrio.list_layers(source):
                if geometry_type is not None:
                    metadata, _, geometries, fields = pyogrio.raw.read(source, layer=layer_name, force_2d=True)
                    properties = [
                        {header: field.item(index) for header, field in zip(metadata["fields"], fields, strict=True)}
                        for index in range(len(geometries))
                    ]
                    features = zip(properties, shapely.from_wkb(geometries, on_invalid="fix"), strict=True)
                    layers.append(Layer.from_features(name if is_shapefile else layer_name, features, metadata["crs"]))
        except (DataSourceError, DataLayerError) as error:
            cause = str(error).replace(source, name).replace(str(path), name)
            raise AssetFileError(f"it cannot be read ({cause}). Export the layer again.") from None
    return layers
