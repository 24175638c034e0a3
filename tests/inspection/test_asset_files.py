"""Asset tables: headers, angles, hemispheres, names and criticality."""

import json
import logging
import zipfile
from pathlib import Path
from xml.sax.saxutils import escape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sa_yolo.core.errors import UserError
from sa_yolo.inspection.asset_files import Asset, deserialize_assets, read_assets, serialize_assets
from sa_yolo.inspection.asset_files.numbers import parse_angle

LOCATION = pytest.approx((46.5, -70.25))


def read_table(text, encoding="utf-8", **options):
    Path("a.csv").write_bytes(text.encode(encoding))
    return read_assets(Path("a.csv"), **options)


def write_workbook(path, sheets):
    """Write a minimal xlsx file. `sheets` maps a name to rows, and a name that starts with _ is hidden."""
    namespace = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    entries = relationships = ""
    with zipfile.ZipFile(path, "w") as archive:
        for index, (name, rows) in enumerate(sheets.items(), 1):
            state = "hidden" if name.startswith("_") else "visible"
            entries += f'<sheet name="{name}" sheetId="{index}" state="{state}" r:id="r{index}"/>'
            relationships += (
                f'<Relationship Id="r{index}" Type="{namespace}/worksheet" Target="worksheets/{index}.xml"/>'
            )
            data = "".join(f"<row>{''.join(map(encode_cell, row))}</row>" for row in rows)
            archive.writestr(f"xl/worksheets/{index}.xml", f"<worksheet><sheetData>{data}</sheetData></worksheet>")
        archive.writestr("xl/workbook.xml", f'<workbook xmlns:r="{namespace}"><sheets>{entries}</sheets></workbook>')
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{relationships}</Relationships>")
        root = f'<Relationship Id="r" Type="{namespace}/officeDocument" Target="xl/workbook.xml"/>'
        archive.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")


def encode_cell(value):
    return (
        f'<c t="inlineStr"><is><t>{escape(value)}</t></is></c>' if isinstance(value, str) else f"<c><v>{value}</v></c>"
    )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("name,latitude,longitude\nTür 1,46.5,-70.25", "utf-8"),
        ("Lon,Lat (deg),Tower No.\r\n-70.25, 46.5,Tür 1\r\n,,\r\n", "utf-8-sig"),
        ("sep=;\r\nLine 4;;\r\nMast;Lat;Long\r\nTür 1;46,5;-70,25\r\n", "cp1252"),
        ("Name\tY\tX\r\nTür 1\t46°30'00\"N\t70° 15' W\r\n", "utf-16"),
        ('name,lat,lng\n"Tu\u0308r\u00a01","46,5","-70,25"', "utf-8"),
        ("```\nname,lat,lon\n,deg,deg\nTür 1,46.5,-70.25\nname,lat,lon\nTotal,46.5,-70.25\n```", "utf-8"),
    ],
)
def test_read_assets_parses_csv_dialects(text, encoding):
    (asset,) = read_table(text, encoding)
    assert (asset.name, asset.location) == ("Tür 1", LOCATION)


@pytest.mark.parametrize(
    ("headers", "cells"),
    [
        ("POINT_X,POINT_Y", "-70.25,46.5"),
        ("XCOORD,YCOORD", "-7.025E+01,4.65e1"),
        ("Tower Latitude,Tower Longitude", "46.5,70.25-"),
        ("lat,lon", "46.5,(70.25)"),
        ("lat,lon", "N46 30.0,W070 15.0"),
        ("lat,lon", "46d30m00s,70d15m00s W"),
        ("lat,lon", "46-30-00 North,\u221270:15"),
        ("lat,lon", "70.25W,46.5N"),
        ("Latitude (°N),Longitude (°W)", "46.5,70.25"),
        ("Lat N,Long West", "46.5,-70.25"),
        ("Latitude (N/S),Longitude (E/W)", "46.5,-70.25"),
        ("Lat (d m s),Lon (d m s)", "46 30 0,-70 15 0"),
        ("Lat,N/S,Long,E/W", "46.5,N,70.25,W"),
        ("GPSLatitude,GPSLongitude,GPSLatitudeRef,GPSLongitudeRef", "46.5,70.25,North,West"),
        ("Lat,Long,Hemisphere", "46.5,70.25,NW"),
        ("Lat,,Long,", "46.5,N,70.25,W"),
        ("Line,Lat,Direction,Long", "South,46.5,S,-70.25"),
        ("Lat Deg,Lat Min,Lat Sec,Long Deg,Long Min,Long Sec", "46,29,60,-70,15,"),
        ("LAT_D,LAT_M,LAT_S,LON_D,LON_M,LON_S,LON_HEM", "46,30,0,70,14,60,W"),
        ("LATDEG,LONDEG,LATMIN,LONMIN", "46,-70,30.0,15.0"),
        ("Lat,Min,Sec,Dir,Long,Min,Sec,Dir", "46,30,0,N,70,15,0,W"),
        ("Latitude,,,Longitude,,\n,deg,min,sec,deg,min,sec", "46,30,0,-70,15,0"),
        ("Latitude,Longitude\n,°N,°W", "46.5,70.25"),
        ("Latitude,Longitude,Lat Deg,Lat Min,Lon Deg,Lon Min", "46.5,-70.25,1,2,3,4"),
        ("Easting,Northing,Long Description,Lat,Long", "404000,5150000,steel,46.5,-70.25"),
        ("WKT", "POINT Z (-70.25 46.5 3)"),
    ],
)
def test_read_assets_combines_coordinate_columns(headers, cells):
    assert [asset.location for asset in read_table(f"name,{headers}\nT1,{cells}")] == [LOCATION]


def test_negative_zero_degrees_keep_their_sign():
    (asset,) = read_table("name,Lat Deg,Lat Min,Lon Deg,Lon Min\nT1,51,30,-0,7.5")
    assert asset.location == pytest.approx((51.5, -0.125))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.integers(0, 179),
    st.integers(0, 59),
    st.integers(0, 5999),
    st.sampled_from("NSEW"),
    st.sampled_from(["{0}°{1}'{2}\"{3}", "{3} {0} {1} {2}", "{0}:{1:02}:{2} {3}", "{0}º {1}\u2032 {2}\u2033 {3}"]),
)
def test_parse_angle_inverts_sexagesimal_formats(degrees, minutes, centiseconds, hemisphere, template):
    angle = parse_angle(template.format(degrees, minutes, centiseconds / 100, hemisphere))
    assert angle == (pytest.approx(degrees + minutes / 60 + centiseconds / 360_000), hemisphere)


@pytest.mark.parametrize(
    ("headers", "rows", "expected_names"),
    [
        ("Line,Voltage,Structure No", ["North,132,T1", "North,132,T2"], ["T1", "T2"]),
        ("OBJECTID,STRUCTURE_NO", ["1,17", "2,18"], ["17", "18"]),
        ("OBJECTID,Pole Type,Pole ID", ["1,wood,P7", "2,steel,P8"], ["P7", "P8"]),
        ("OBJECTID,Line Structure No", ["1,17", "2,18"], ["17", "18"]),
        ("id,FACILITYID", ["1,F7", "2,F8"], ["F7", "F8"]),
        ("Name,Tower #", ["North,7", "North,8"], ["7", "8"]),
        ("Line Name,N° de torre", ["North,7", "South,8"], ["7", "8"]),
        ("Site,Height", ["Alder,30", "Birch,31"], ["Alder", "Birch"]),
        ("Line,ID", ["North,1", "North,2"], ["1", "2"]),
        ("Line,Tower", ["North,1", "South,1", "South,2"], ["1 (North)", "1 (South)", "2"]),
        ("name", ["T1", "T1", "T1 (2)", ""], ["T1", "T1 (2)", "T1 (2) (2)", "Unnamed (line 5)"]),
    ],
)
def test_read_assets_selects_identifying_column(headers, rows, expected_names):
    lines = [f"{row},46.{index},7" for index, row in enumerate(rows)]
    assert [asset.name for asset in read_table("\n".join([f"{headers},lat,lon", *lines]))] == expected_names


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Title\nname,Ref A,U,V\nx,T1,46.5,-70.25", {"name": "ref a", "latitude": "U", "longitude": "V"}),
        ("Kennung;Nord;Ost\nT1;46,5;-70,25", {"name": "A", "latitude": "B", "longitude": "C"}),
        ("T1,46.5,-70.25", {"name": "A", "latitude": "B", "longitude": "C"}),
        ("name,lat,lon\nT1,-70.25,46.5", {"latitude": "lon", "longitude": "lat"}),
    ],
)
def test_columns_override_detection(text, columns):
    assert [asset[:2] for asset in read_table(text, columns=columns)] == [("T1", LOCATION)]


@pytest.mark.parametrize("cells", ["500000,0.1", '"500,000.0",0.1', "500 000,0.1", '"500.000,0","0,1"'])
def test_crs_converts_projected_columns(cells):
    (asset,) = read_table(f"name,lat,lon,Easting,Northing\nT1,1,1,{cells}", crs="EPSG:32632")
    assert asset.location == pytest.approx((0, 9), abs=1e-5)  # the origin of UTM zone 32


def test_read_assets_logs_columns_and_missing_positions(caplog):
    with caplog.at_level(logging.INFO, "sa_yolo"):
        assets = read_table("Pole ID,Y,X,Criticality\na,1,2,High\nb,,,2.5\nc,0,0,\nd,n/a,n/a,A")
    assert assets == [Asset("a", (1, 2), criticality=3), Asset("b", criticality=2.5), Asset("c"), Asset("d")]
    for expected in ("name from 'Pole ID'; latitude from 'Y'", "3 asset(s) have no position", "criticality 'A'"):
        assert expected in caplog.text


def test_read_assets_merges_visible_worksheets():
    header = ["Structure No", "Lat", "Long"]
    sheets = {
        "Notes": [["Surveyed in May"]],
        "North": [["Register"], header, [17, 46.5, -70.25]],
        "South": [header, [17, "46°N", "70°W"]],
        "_old": [header, [3, 1, 1]],
    }
    write_workbook("a.xlsx", sheets)
    assert read_assets(Path("a.xlsx")) == [Asset("17 (North)", (46.5, -70.25)), Asset("17 (South)", (46, -70))]


@pytest.mark.parametrize(
    ("text", "options", "expected_message"),
    [
        ("name,height\na,3", {}, "no latitude and longitude columns among 'name', 'height'.*--asset-columns"),
        ("name,x,y\na,512345,5187654", {}, "line 2 .* WGS 84.*--asset-crs"),
        ("name,lat,lon\na,-91.9,46.8", {}, "line 2 .*swapped"),
        ("name,lat,lon\na,46,5,-70,25", {}, "more cells"),
        ("name,lat,lon\n", {}, "no assets"),
        ("", {}, "empty"),
        ("name,lat,lon\na,46.842.620,7", {}, "line 2: '46.842.620' in 'lat' has several decimal marks"),
        ("name,lat,lon\na,46 842 620,7", {}, "above 60"),
        ("name,lat,lon\na,46.5 30,7", {}, "fraction"),
        ("name,lat,Lon Deg,Lon Min\na,46.5,0,-7.5", {}, "'0 -7.5' in 'Lon Deg', 'Lon Min' is not an angle"),
        ("name,lat,lon\na,46.5,", {}, "'lon' is missing"),
        ("name,lat,lon\na,46.5,7 O", {}, "not an angle"),
        ("name,lat,lon\na,46.5W,7", {}, "contradicts its hemisphere W"),
        ("name,lat,lon\na,-46.5N,7", {}, "contradicts its hemisphere N"),
        ("name,lat,lon,E/W\na,46.5,7,O", {}, "not a hemisphere"),
        ("name,lat,lon (W)\na,46.5,7\nb,46.5,-7", {}, "both signs"),
        ("name,lat,,lon,\na,46,30,7,15", {}, "whole degrees"),
        ("name,Lat (DD.MMSS),Lon (DD.MMSS)\na,46.3000,7.1500", {}, "names minutes"),
        ("name,Lat NAD27,Lon NAD27\na,46.5,-70", {}, "not in WGS 84"),
        ("name,Start Lat,Start Lon,End Lat,End Lon\na,1,2,3,4", {}, "any of the columns 'Start Lat', 'End Lat'"),
        ("Foo,Bar,lat,lon\na,c,1,2\nb,d,3,4", {}, "which column .*--asset-columns name="),
        ("Name,Kennung,lat,lon\nNorth,c,1,2\nNorth,d,3,4", {}, "which column"),
        ("No,Kennung,lat,lon\n1,c,1,2\n2,d,3,4", {}, "which column"),
        ("name,lat,lon\na,1,2", {"columns": {"name": "Pole"}}, "name=Pole is not one of its columns: 'name'"),
        ("name,lat,lon\na,1,2", {"columns": {"height": "lat"}}, "unknown field 'height'"),
        ("name,lat,lon,Rank\na,1,2,top", {"columns": {"criticality": "Rank"}}, "line 2 has the criticality 'top'"),
        ("name,x,y\na,1,2", {"crs": "EPSG:1"}, "--asset-crs EPSG:1: .* unknown"),
        ("name,x,y\na,7.25,46.5", {"crs": "EPSG:32632"}, "seems to be in degrees"),
        ("name,x,y\na,5187654,512345", {"crs": "EPSG:32632"}, "outside the area.*swapped"),
        ('name,x,y\na,"512,345",5187654', {"crs": "EPSG:32632"}, "thousands separator"),
    ],
)
def test_read_assets_rejects_ambiguous_tables(text, options, expected_message):
    with pytest.raises(UserError, match=expected_message):
        read_table(text, **options)


def test_serialized_assets_round_trip_through_json():
    ring = ((1.0, 2.0), (1.0, 3.0), (2.0, 3.0))
    assets = [Asset("a"), Asset("b", (1.0, 2.0), (ring, ring), 0.0, ((4.0, 5.0),))]
    assert deserialize_assets(json.loads(json.dumps(serialize_assets(assets)))) == assets
    version_1 = json.loads(json.dumps([["a", None, []], ["b", (1, 2), ring]]))
    assert deserialize_assets(version_1) == [Asset("a"), Asset("b", (1, 2), (ring,))]
