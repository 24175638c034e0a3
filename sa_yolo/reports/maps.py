"""Export findings as GeoJSON and KML."""

import html
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from sa_yolo.inspection.worklist import Worklist
from sa_yolo.io.files import open_atomic, write_json
from sa_yolo.reports.tables import Row, build_asset_rows

GEOJSON_FILE_NAME = "findings.geojson"
KML_FILE_NAME = "findings.kml"
FILE_NAMES = (GEOJSON_FILE_NAME, KML_FILE_NAME)
_INVALID_XML_CHARACTERS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_FINDING_FIELDS = (
    *("priority", "priority_reason", "first_seen", "last_seen", "conflict"),
    *("asset", "piece", "score", "status", "severity", "note", "change", "size_change"),
    *("position_kind", "uncertainty_m", "width_m", "height_m", "source", "time"),
    *("area_kind", "area_px", "area_m2", "area_m2_low", "area_m2_high"),
    *("area_ratio", "area_ratio_low", "area_ratio_high"),
)


def write_maps(directory: Path, worklist: Worklist, rows: Sequence[Row]) -> None:
    """Write all `rows` as GeoJSON, and those that have a position and are open as KML."""
    write_json(
        directory / GEOJSON_FILE_NAME, {"type": "FeatureCollection", "features": [_build_feature(row) for row in rows]}
    )

    root = Element("kml", xmlns="http://www.opengis.net/kml/2.2")
    document = SubElement(root, "Document")
    findings = _add_kml_folder(document, "Findings")
    for row in rows:
        if row["priority"] is not None:
            _add_placemark(findings, f"{row['id']} {row['class']} {row['defect_id']}", row, _FINDING_FIELDS)
    if worklist.assets.is_user_provided:
        assets = _add_kml_folder(document, "Assets")
        for row in build_asset_rows(worklist, rows):
            _add_placemark(assets, row["asset"], row, ("state", "defects", "earlier_defects", "photos"))
    with open_atomic(directory / KML_FILE_NAME) as file:
        file.write(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _build_feature(row: Row) -> dict[str, Any]:
    """Altitude stays a property: GeoJSON requires ellipsoidal height, which most cameras do not record."""
    point = None
    if row["latitude"] is not None:
        point = {"type": "Point", "coordinates": [row["longitude"], row["latitude"]]}
    return {"type": "Feature", "id": row["id"], "geometry": point, "properties": row}


def _add_kml_folder(document: Element, name: str) -> Element:
    kml_folder = SubElement(document, "Folder")
    SubElement(kml_folder, "name").text = name
    return kml_folder


def _add_placemark(kml_folder: Element, name: str, row: Row, fields: Sequence[str]) -> None:
    if row["latitude"] is None:
        return
    placemark = SubElement(kml_folder, "Placemark")
    # Google Earth shows the name and the description as HTML.
    SubElement(placemark, "name").text = _INVALID_XML_CHARACTERS.sub("?", name.replace("<", "\uff1c"))
    lines = [html.escape(f"{field.replace('_', ' ')}: {row[field]}") for field in fields if row[field] is not None]
    SubElement(placemark, "description").text = _INVALID_XML_CHARACTERS.sub("?", "<br>".join(lines))
    SubElement(SubElement(placemark, "Point"), "coordinates").text = f"{row['longitude']},{row['latitude']}"
