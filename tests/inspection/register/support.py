"""A synthetic site with one possible defect per scene, and the results and decisions of its surveys."""

import io
import json
from contextlib import closing
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import sa_yolo
from benchmarks.findings.synthetic_flight import generate_texture
from sa_yolo.io.content_id import compute_content_id
from sa_yolo.storage.review_records import BoxDecision, ImageKey, format_box_key
from sa_yolo.storage.review_store import ReviewStore
from tests.inspection.support import read_rows

SIZE = (320, 200)
BOX = (140.0, 80.0, 180.0, 120.0)
LARGE_BOX = (125.0, 65.0, 195.0, 135.0)


@cache
def _generate_background(scene):
    return generate_texture(*SIZE, np.random.default_rng(scene))


def draw_scene(scene, exposure, box=BOX):
    """Draw a scene with a stain in `box`. Each `exposure` has its own sensor noise."""
    x1, y1, x2, y2 = map(int, box)
    pixels = _generate_background(scene).copy()
    cv2.ellipse(pixels, ((x1 + x2) // 2, (y1 + y2) // 2), ((x2 - x1) // 2, (y2 - y1) // 2), 0, 0, 360, (45, 30, 15), -1)
    return (pixels + np.random.default_rng(exposure).integers(-2, 3, pixels.shape)).clip(0, 255).astype(np.uint8)


def save_jpeg(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, quality=92)


def write_results(directory, images, has_content_ids=True):
    """Save each of `images`, which maps a path to its pixels and its (class, box) pairs, and their detections.json."""
    entries = []
    for path, (pixels, boxes) in images.items():
        save_jpeg(path, pixels)
        entry = {"path": path, "width": SIZE[0], "height": SIZE[1]}
        entry["boxes"] = [{"class": name, "xyxy": box, "score": 0.8} for name, box in boxes]
        entries.append(entry | ({"content_id": compute_content_id(path)} if has_content_ids else {}))
    header = {"format_version": 2, "classes": ["insulator", "broken", "oil"], "equipment": ["insulator"]}
    Path(directory).mkdir(exist_ok=True)
    Path(directory, "detections.json").write_text(json.dumps(header | {"paths_from": "..", "images": entries}))


def write_survey(index, boxes=(("oil", BOX),), scene=1, stain=BOX):
    """Write found-INDEX, the results of the single image flight-INDEX/a.jpg."""
    write_results(f"found-{index}", {f"flight-{index}/a.jpg": (draw_scene(scene, index, stain), boxes)})


def add_decision(directory, source, status, detection=("oil", BOX), origin="finding", **changes):
    fields = {"class_name": detection[0], "xyxy": detection[1]} | changes
    decision = BoxDecision(format_box_key(*detection), status, origin=origin, made_by="model", **fields)
    with closing(ReviewStore(Path(directory), create=True)) as store, store.write_transaction():
        store.add_decisions(ImageKey(source), SIZE, [decision], None, "tester")


def run_report(index, **options):
    """Report survey `index` against the previous one, and return the rows of findings.csv."""
    sa_yolo.report(f"found-{index}", f"report-{index}", since=f"report-{index - 1}" if index > 1 else None, **options)
    return read_findings(f"report-{index}")


def read_findings(directory):
    return read_rows(Path(directory, "findings.csv"))


def select_columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def geotag_image(path, latitude=46.5, longitude=7.25, capture_time=None):
    """Insert an EXIF segment without re-encoding, as geotagging programs do."""
    exif = Image.Exif()
    exif.get_ifd(0x8825).update({1: "N", 2: (latitude, 0, 0), 3: "E", 4: (longitude, 0, 0)})
    exif.get_ifd(0x8769).update({0x9003: capture_time} if capture_time else {})
    segment = exif.tobytes()
    with io.BytesIO(Path(path).read_bytes()) as file:
        content = file.read(2) + b"\xff\xe1" + (len(segment) + 2).to_bytes(2) + segment + file.read()
    Path(path).write_bytes(content)
