"""Assets from GeoJSON, KML, shapefiles and GeoPackages."""

import json
import shutil
import sqlite3
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import shapely
from shapely.geometry import mapping

from sa_yolo.core.errors import UserError
from sa_yolo.inspection.asset_files import Asset, read_assets
from sa_yolo.inspection.asset_locator import AssetLocator

KML = """<?xml version="1.0"?><kml xmlns="http://www.opengis.net/kml/2.2"><Document xsi:schemaLocation="a"><Folder>
<Placemark><name>line</name><LineString><coordinates>1,1 2,2</coordinates></LineString></Placemark>
<Placemark><name>Tür 1</name>{}</Placemark>
</Folder></Document></kml>"""
KML_POINT = KML.format("<Point><coordinates> -70.25, 46.5,0 </coordinates></Point>")
# A square with a hole, and a second square.
BAY = shapely.MultiPolygon(
    [
        shapely.box(7, 46, 7.003, 46.003) - shapely.box(7.001, 46.001, 7.002, 46.002),
        shapely.box(7.01, 46, 7.011, 46.001),
    ]
)
# On the central meridian of UTM zone 32, whose scale is 0.9996. The meridian arc to 45° is 4,984,944.378 m.
UTM_POINT = shapely.Point(500_000, 4_984_944.378 * 0.9996)


def write_geojson(geometries, **members):
    features = [
        {
            "type": "Feature",
            "id": index,
            "properties": {"OBJECTID": index, "Pole ID": f"P{index}"},
            "geometry": geometry,
        }
        for index, geometry in enumerate(geometries, 1)
    ]
    Path("a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features} | members))
    return Path("a.geojson")


def write_gdal_layer(path, geometries, crs="EPSG:4326", layer=None, header="POLE_ID"):
    names = np.array([f"Tür {index + 1}" for index in range(len(geometries))], object)
    geometry_type = geometries[0].geom_type
    pyogrio.raw.write(
        path, shapely.to_wkb(geometries), [names], [header], crs=crs, layer=layer, geometry_type=geometry_type
    )
    return Path(path)


def write_kml_polygons(polygons):
    def encode_ring(tag, ring):
        points = " ".join(f"{x},{y}" for x, y in ring.coords)
        return f"<{tag}><LinearRing><coordinates>{points}</coordinates></LinearRing></{tag}>"

    parts = [
        encode_ring("outerBoundaryIs", polygon.exterior)
        + "".join(encode_ring("innerBoundaryIs", ring) for ring in polygon.interiors)
        for polygon in polygons
    ]
    geometry = "".join(f"<Polygon>{part}</Polygon>" for part in parts)
    Path("a.kml").write_text(KML.format(f"<MultiGeometry>{geometry}</MultiGeometry>"), "utf-8")
    return Path("a.kml")


def measure_distance(asset, location):
    return AssetLocator([asset]).find_within(location, 1000)[0][0]


@pytest.mark.parametrize("is_zipped", [False, True])
def test_read_assets_accepts_kml_with_undeclared_prefix(is_zipped):
    if is_zipped:
        with zipfile.ZipFile("assets", "w") as archive:
            archive.writestr("doc.kml", "<kml><NetworkLink><Link><href>b.kml</href></Link></NetworkLink></kml>")
            archive.writestr("b.kml", KML_POINT)
    else:
        Path("assets").write_text(KML_POINT, "utf-8")
    assert read_assets(Path("assets")) == [Asset("Tür 1", (46.5, -70.25))]


@pytest.mark.parametrize(
    "write",
    [
        lambda: write_geojson([mapping(BAY)]),
        lambda: write_geojson([mapping(shapely.GeometryCollection([*BAY.geoms, BAY.geoms[1]]))]),
        lambda: write_kml_polygons(BAY.geoms),
        lambda: write_gdal_layer("a.shp", [BAY]),
        lambda: write_gdal_layer("a.gpkg", [BAY]),
    ],
)
def test_read_assets_keeps_every_part_and_hole(write):
    (asset,) = read_assets(write())
    assert [measure_distance(asset, point) for point in (asset.location, (46.0005, 7.0105))] == [0, 0]
    assert measure_distance(asset, (46.0015, 7.0015)) == pytest.approx(38.7, abs=0.1)


@pytest.mark.parametrize(
    "geometry",
    [
        shapely.box(179.999, -17, -179.999, -16.999),
        shapely.box(179.999, -17, 180.001, -16.999),
        shapely.MultiPolygon([shapely.box(179.999, -17, 180, -16.999), shapely.box(-180, -17, -179.999, -16.999)]),
    ],
)
def test_polygon_crosses_antimeridian(geometry):
    (asset,) = read_assets(write_geojson([mapping(geometry)]))
    assert abs(asset.location[1]) == pytest.approx(180)
    assert [measure_distance(asset, (-16.9995, longitude)) for longitude in (179.9995, -179.9995)] == [0, 0]
    assert AssetLocator([asset]).find_within((-16.9995, 0), 1000) == []


def test_polygon_with_elevations_is_read():
    (asset,) = read_assets(write_geojson([mapping(shapely.force_3d(BAY, 410))]))
    assert len(asset.rings) == 3


def test_multipoint_keeps_every_point():
    (asset,) = read_assets(write_geojson([{"type": "MultiPoint", "coordinates": [[7, 46], [7.01, 46], [7, 46.01]]}]))
    assert measure_distance(asset, (46, 7.01)) == 0
    assert measure_distance(asset, (46.002, 7.002)) > 100


@pytest.mark.parametrize(
    "empty", [None, {}, {"type": "Point", "coordinates": []}, {"type": "Polygon", "coordinates": [[]]}]
)
def test_empty_geometry_is_asset_without_position(empty):
    path = write_geojson([empty, {"type": "Point", "coordinates": [7, 46, 12]}])
    assert read_assets(path) == [Asset("P1"), Asset("P2", (46, 7))]


@pytest.mark.parametrize("format", ["shp", "gpkg", "zip", "geojson"])
def test_read_assets_applies_declared_crs(format):
    Path("in").mkdir()
    path = write_gdal_layer(f"in/a.{'shp' if format == 'zip' else format}", [UTM_POINT], "EPSG:32632")
    if format == "zip":
        path = Path(shutil.make_archive("a", "zip", ".", "in"))
    files = sorted(Path("in").iterdir())
    assert [asset[:2] for asset in read_assets(path)] == [("Tür 1", pytest.approx((45, 9), abs=1e-6))]
    assert sorted(Path("in").iterdir()) == files


def test_shapefile_without_prj_requires_crs():
    path = write_gdal_layer("a.shp", [UTM_POINT], "EPSG:32632")
    Path("a.prj").unlink()
    with pytest.raises(UserError, match="--asset-crs"):
        read_assets(path)
    assert read_assets(path, crs="EPSG:32632")[0].location == pytest.approx((45, 9), abs=1e-6)
    Path("a.dbf").unlink()
    with pytest.raises(UserError, match=r"no \.dbf file"):
        read_assets(path)


def test_name_column_selects_geopackage_layers():
    write_gdal_layer("a.gpkg", [shapely.LineString([(1, 1), (2, 2)])], layer="spans", header="FOO")
    write_gdal_layer("a.gpkg", [BAY], layer="bays", header="BAY")
    path = write_gdal_layer("a.gpkg", [shapely.Point(7, 46)], layer="poles")
    assert {asset.name for asset in read_assets(path)} == {"Tür 1 (bays)", "Tür 1 (poles)"}
    assert read_assets(path, {"name": "POLE_ID"}) == [Asset("Tür 1", (46, 7))]


@pytest.mark.parametrize("name", ["a.vrt", "a.shp", "a.gpkg"])
def test_virtual_source_is_not_followed(name):
    source = write_gdal_layer("other.gpkg", [shapely.Point(7, 46)]).resolve()
    layer = f'<OGRVRTLayer name="other"><SrcDataSource>{source}</SrcDataSource></OGRVRTLayer>'
    Path(name).write_text(f"<OGRVRTDataSource>{layer}</OGRVRTDataSource>")
    with pytest.raises(UserError, match="no assets"):
        read_assets(Path(name))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_geopackage_virtual_table_is_not_followed():
    source = write_gdal_layer("other.shp", [shapely.Point(7, 46)]).resolve()
    path = write_gdal_layer("a.gpkg", [shapely.Point(1, 1)], layer="poles")
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("PRAGMA writable_schema = ON")
        connection.execute("DELETE FROM sqlite_master WHERE tbl_name = 'poles'")
        statement = f"CREATE VIRTUAL TABLE poles USING VirtualOGR('{source}')"
        connection.execute("INSERT INTO sqlite_master VALUES ('table', 'poles', 'poles', 0, ?)", [statement])
        connection.execute("UPDATE gpkg_geometry_columns SET column_name = 'GEOMETRY'")
    with pytest.raises(UserError, match="no such module: VirtualOGR"):
        read_assets(path)


def test_only_gdal_formats_require_pyogrio(monkeypatch):
    path = write_gdal_layer("a.gpkg", [BAY])
    monkeypatch.setitem(sys.modules, "pyogrio", None)
    assert read_assets(write_geojson([mapping(BAY)]))[0].name == "P1"
    with pytest.raises(UserError, match="pip install pyogrio"):
        read_assets(path)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('{"features": [', "malformed"),
        ('{"features": [{"geometry": {"type": "Point", "coordinates": [1, "a"]}}]}', "feature 1 has an invalid"),
        ('{"features": [{"attributes": {}, "geometry": {"x": 1, "y": 2}}]}', "not a GeoJSON feature"),
        ('{"crs": {"type": "link", "properties": {"href": "a.prj"}}, "features": [{"geometry": null}]}', "--asset-crs"),
        ("<kml><Placemark>", "malformed"),
        (KML.format("<Point><coordinates>7,25,46,5</coordinates></Point>"), "placemark 2 has invalid coordinates"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><kml/>', "entities"),
        ("SQLite format 3\0 and nothing else", "cannot be read"),
        ("PK\3\4 and nothing else", "archive cannot be read"),
    ],
)
def test_read_assets_rejects_invalid_files(text, expected_message):
    Path("a").write_text(text, "utf-8")
    with pytest.raises(UserError, match=expected_message):
        read_assets(Path("a"))
