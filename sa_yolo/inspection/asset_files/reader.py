"""Read all layers of an asset file into one list with unique names."""

import csv
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from sa_yolo.core.errors import UserError
from sa_yolo.inspection.asset_files.asset import Asset
from sa_yolo.inspection.asset_files.formats import FORMAT_NAMES, read_layers
from sa_yolo.inspection.asset_files.layer import AssetFileError, Layer, MissingColumnError
from sa_yolo.inspection.asset_files.layer_reader import ListedAsset, read_layer
from sa_yolo.inspection.notes import format_examples
from sa_yolo.io.crs import CoordinateSystem, load_coordinate_system

_LOGGER = logging.getLogger(__name__)
_FIELDS = ("name", "latitude", "longitude", "criticality")


def read_asset_file(path: Path, columns: Mapping[str, str], crs: str | None) -> list[Asset]:
    """Implement `read_assets`."""
    for field in columns:
        if field not in _FIELDS:
            raise UserError(f"--asset-columns has the unknown field {field!r}. The fields are {', '.join(_FIELDS)}.")
    try:
        system = None if crs is None else load_coordinate_system(str(crs))
    except ValueError as error:
        raise UserError(f"--asset-crs {crs}: {error}. Give a code such as EPSG:27700.") from None
    if not path.is_file():
        raise UserError(f"--assets {path} is not a file. Provide {FORMAT_NAMES}.")
    try:
        layers = _read_valid_layers(path, columns)
        listed_assets = _merge_layers(layers, columns, system)
    except AssetFileError as error:
        raise UserError(f"--assets {path}: {error}") from None
    if not listed_assets:
        raise UserError(
            f"--assets {path} contains no assets. Each must be a row, a point or a polygon; "
            "lines are skipped, and links to other files are not followed."
        )
    assets = _deduplicate_names(listed_assets)
    if names := [repr(asset.name[:60]) for asset in assets if asset.location is None]:
        _LOGGER.warning("--assets: %d asset(s) have no position: %s.", len(names), format_examples(names))
    return assets


def _read_valid_layers(path: Path, columns: Mapping[str, str]) -> list[Layer]:
    try:
        return read_layers(path, columns)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, csv.Error) as error:
        raise AssetFileError(f"it is malformed ({error}). Save it again as {FORMAT_NAMES}.") from None


def _merge_layers(
    layers: list[Layer], columns: Mapping[str, str], system: CoordinateSystem | None
) -> list[ListedAsset]:
    assets = []
    skipped: list[tuple[str, MissingColumnError]] = []
    for layer in layers:
        try:
            assets += read_layer(layer, columns, system) if layer.headers or layer.records else []
        except MissingColumnError as error:
            skipped.append((layer.name, error))
        except AssetFileError as error:
            raise AssetFileError(f"in {layer.name!r}, {error}" if len(layers) > 1 else str(error)) from None
    if skipped and not assets:
        raise skipped[0][1]
    for name, cause in skipped:
        _LOGGER.warning("--assets: skipped %r, because %s", name, cause)
    return assets


def _deduplicate_names(listed_assets: Sequence[ListedAsset]) -> list[Asset]:
    """Drop exact duplicates. Add the line to a name that several lines use, and then a suffix such as ` (2)`."""
    groups = dict(listed_assets)
    group_counts = Counter(name for name, _ in {(asset.name, group) for asset, group in groups.items()})
    name_counts: Counter[str] = Counter()
    unique_assets = []
    renamed = []
    for asset, group in groups.items():
        name = stem = f"{asset.name} ({group})" if group and group_counts[asset.name] > 1 else asset.name
        while name_counts[name]:
            name_counts[stem] += 1
            name = f"{stem} ({name_counts[stem]})"
        name_counts[name] = 1
        unique_assets.append(asset._replace(name=name))
        if name != stem:
            renamed.append(repr(name))
    if renamed:
        _LOGGER.warning(
            "--assets: %d repeated name(s) got a suffix: %s. Choose a unique column with --asset-columns name=COLUMN.",
            len(renamed),
            format_examples(renamed),
        )
    return unique_assets
