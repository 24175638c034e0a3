"""Detect an asset file's format from its content, and read it into layers."""

import io
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath

from sa_yolo.inspection.asset_files import gdal
from sa_yolo.inspection.asset_files.geojson import read_geojson
from sa_yolo.inspection.asset_files.kml import read_kml
from sa_yolo.inspection.asset_files.layer import MAX_FILE_BYTES, AssetFileError, Layer, check_size
from sa_yolo.inspection.asset_files.tables import read_csv, read_workbook
from sa_yolo.io.tables import decode_text_file

FORMAT_NAMES = "CSV, xlsx, GeoJSON, KML, a shapefile or a GeoPackage"
_ZIP_SIGNATURE = b"PK\3\4"
_XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"
_COMPRESSION_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_WORKBOOK_MEMBERS = ("xl/workbook.xml", "xl/workbook.bin", "content.xml")
_MAX_EXPANDED_BYTES = 4 * MAX_FILE_BYTES  # of the members that are read from one archive
_ARCHIVED_SUFFIXES = ((".kml", ".shp", ".gpkg", ".geojson"), (".csv",))  # in order of preference

_Siblings = Mapping[str, Callable[[], bytes]]  # a function that reads each file, by lower-case name


def read_layers(path: Path, columns: Mapping[str, str]) -> list[Layer]:
    """Read the layers of the file `path`. `columns` helps to find a table's header row."""
    content = _read_file(path)
    if content.startswith(_ZIP_SIGNATURE):
        try:
            return list(_read_archive(content, columns))
        except (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError) as error:
            raise AssetFileError(f"the archive cannot be read ({error}). Extract it, or save it again.") from None
    siblings = {}
    if content.startswith((gdal.SHAPEFILE_SIGNATURE, gdal.GEOPACKAGE_SIGNATURE)):
        siblings = {file.name.lower(): partial(_read_file, file) for file in path.parent.iterdir()}
    return _parse_content(PurePosixPath(path.name), content, siblings, columns)


def _read_file(path: Path) -> bytes:
    check_size(path.stat().st_size)
    return path.read_bytes()


def _read_archive(content: bytes, columns: Mapping[str, str]) -> Iterator[Layer]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_size(sum(member.file_size for member in archive.infolist()), _MAX_EXPANDED_BYTES)
        if any(member.compress_type not in _COMPRESSION_METHODS for member in archive.infolist()):
            raise zipfile.BadZipFile("its compression method is not Deflate")
        names = [name for name in archive.namelist() if not PurePosixPath(name).name.startswith("._")]  # macOS
        if any(name in names for name in _WORKBOOK_MEMBERS):
            yield from read_workbook(content, columns)
            return
        siblings = {name.lower(): partial(archive.read, name) for name in names}
        matches = ([name for name in names if name.lower().endswith(suffixes)] for suffixes in _ARCHIVED_SUFFIXES)
        selected_names = next(filter(None, matches), None)
        if selected_names is None:
            raise AssetFileError(f"the archive contains no supported file. Export the layer as {FORMAT_NAMES}.")
        for name in map(PurePosixPath, selected_names):
            check_size(archive.getinfo(str(name)).file_size)
            for layer in _parse_content(name, archive.read(str(name)), siblings, columns):
                yield layer._replace(name=layer.name or name.stem)


def _parse_content(name: PurePosixPath, content: bytes, siblings: _Siblings, columns: Mapping[str, str]) -> list[Layer]:
    if name.suffix.lower() in gdal.SHAPEFILE_SIDECARS:
        raise AssetFileError(f"it is one part of a shapefile. Pass {name.with_suffix('.shp')}.")
    if content.startswith((gdal.SHAPEFILE_SIGNATURE, gdal.GEOPACKAGE_SIGNATURE)):
        suffixes = gdal.SHAPEFILE_SIDECARS if content.startswith(gdal.SHAPEFILE_SIGNATURE) else gdal.GEOPACKAGE_SIDECARS
        readers = {suffix: siblings.get(str(name.with_suffix(suffix)).lower()) for suffix in suffixes}
        return gdal.read_gdal_layers(name.stem, content, {suffix: read() for suffix, read in readers.items() if read})
    if content.startswith(_XLS_SIGNATURE):
        return list(read_workbook(content, columns))
    text = decode_text_file(content)
    start = text[:4096].lstrip()
    if not text.strip():
        raise AssetFileError("it is empty. Export the list again.")
    if start.startswith("<"):
        return [read_kml(text)]
    if "".join(start.split()).startswith(("{", "[{")) or name.suffix.lower() in (".geojson", ".json"):
        return [read_geojson(text)]
    if start.count("\0") > len(start) // 10:
        raise AssetFileError(f"its format is not supported. Export it as {FORMAT_NAMES}.")
    return [read_csv(text, columns)]
