"""Run an export with only the packages of pyproject.toml's field-box groups, as on an edge device."""

import importlib.metadata
import json
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from PIL import Image

from tests.support import ROOT, draw_stain_scene, run_python, write_video

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))


def iterate_requirements(group):
    for entry in PROJECT["dependency-groups"][group]:
        if isinstance(entry, dict):
            yield from iterate_requirements(entry["include-group"])
        else:
            yield Requirement(entry)


def link_packages(requirements, site):
    """Symlink these packages and their transitive dependencies into the directory `site`."""
    for requirement in requirements:
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        distribution = importlib.metadata.distribution(requirement.name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
        link_packages(map(Requirement, distribution.requires or []), site)


@pytest.mark.parametrize("format", ["onnx", "openvino"])
def test_edge_requirements_match_full_installation(format):
    assert set(iterate_requirements(f"field-box-{format}")) <= set(map(Requirement, PROJECT["project"]["dependencies"]))


@pytest.mark.parametrize("format", ["onnx", "openvino"])
def test_edge_group_runs_export(exports, tmp_path, format):
    site = tmp_path / "site"
    site.mkdir()
    link_packages(iterate_requirements(f"field-box-{format}"), site)
    assert not {"torch", "lightning", "matplotlib"} & {path.name for path in site.iterdir()}
    (site / "sa_yolo").symlink_to(ROOT / "sa_yolo")
    pixels, _ = draw_stain_scene()
    Image.fromarray(pixels).save("a.jpg")
    write_video("b.mp4", [pixels] * 2)

    def run_command(*arguments):
        # -S excludes the environment's own site-packages.
        return run_python("-S", "-m", "sa_yolo", *arguments, PYTHONPATH=str(site))

    run_command("predict", exports[format], "a.jpg", "b.mp4", "--out=out", "--labels=voc")
    images = json.loads(Path("out/detections.json").read_text())["images"]
    assert [bool(image["boxes"]) for image in images] == [True] * 3
    if format == "onnx":
        assert "Wrote" in run_command("review", "out", "--export=cvat", "--reviewer=ana")
        Path("towers.csv").write_text("name,easting,northing\na,530000,180000\n")
        assert "Assets: 1" in run_command("report", "out", "--out=r", "--assets=towers.csv", "--asset-crs=EPSG:27700")
    assert "sa-yolo11n" in run_command("info", exports[format])
    report = run_command("doctor", exports[format])
    assert "torch is not installed" in report
    assert "matches the output stored at export" in report
