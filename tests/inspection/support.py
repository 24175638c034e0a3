"""Synthetic scenes, results and decisions for the tests of reports."""

import csv
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks.findings.synthetic_flight import (
    generate_texture,
    save_drone_image,
)
from sa_yolo.storage.review_records import BoxDecision, ImageKey, format_box_key
from sa_yolo.storage.review_store import ReviewStore


def read_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save_image_entry(path, pixels, boxes, location=None):
    """Save an image and return its detections.json entry. Each of `boxes` is (class name, x1, y1, x2, y2)."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if location:
        save_drone_image(pixels, path, location, yaw=10, pitch=-5)
    else:
        Image.fromarray(pixels).save(path)
    boxes = [{"class": name, "xyxy": box, "score": 0.8} for name, *box in boxes]
    return {"path": path, "width": pixels.shape[1], "height": pixels.shape[0], "boxes": boxes}


def draw_insulator(background_seed):
    """Draw a string of identical discs, two with identical spots, on hardware that is the same on every tower."""
    pixels = generate_texture(400, 240, np.random.default_rng(background_seed))
    pixels[80:160, 60:340] = generate_texture(280, 80, np.random.default_rng(99))
    for x in range(90, 330, 24):
        cv2.ellipse(pixels, (x, 120), (10, 22), 0, 0, 360, (150, 70, 50), -1)
    for x in (162, 186):
        cv2.circle(pixels, (x, 120), 5, (250, 250, 230), -1)
    return pixels


FIRST_SPOT = ("chip", 153, 111, 171, 129)
SECOND_SPOT = ("chip", 177, 111, 195, 129)


def add_decision(directory, entry, box, status, origin="finding"):
    key = format_box_key(box["class"], box["xyxy"])
    decision = BoxDecision(key, status, box["class"], tuple(box["xyxy"]), origin, "model", "high", "=note")
    with closing(ReviewStore(Path(directory), create=True)) as store, store.write_transaction():
        store.add_decisions(ImageKey(entry["path"]), (entry["width"], entry["height"]), [decision], None, "tester")
