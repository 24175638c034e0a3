"""How many of `predict`'s boxes an end-to-end export gives, when a client decodes each image at full resolution."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sa_yolo.core.boxes import compute_pairwise_iou
from sa_yolo.core.instances import Instances
from sa_yolo.export.end_to_end.client import EndToEndClient
from sa_yolo.export.verification import compute_mask_agreement
from sa_yolo.inference.detector import load
from sa_yolo.io.images import decode_image

_MATCH_IOU = 0.9


def count_matches(queries: Instances, references: Instances) -> int:
    """Count the `queries` for which `references` has a box of the same class at `_MATCH_IOU`."""
    is_match = compute_pairwise_iou(queries.boxes, references.boxes) >= _MATCH_IOU
    return int((is_match & (queries.labels[:, None] == references.labels)).any(1).sum())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("export", type=Path, help="from `sa-yolo export CHECKPOINT --end-to-end`")
    parser.add_argument("images", type=Path, nargs="+", help="image files or directories")
    parser.add_argument("--conf", type=float, help="a threshold for both sides; by default the model's")
    options = parser.parse_args(arguments)

    detector = load(options.checkpoint)
    client = EndToEndClient(options.export, options.conf)
    expected = list(detector.predict(options.images, options.conf))
    actual, seconds = [], []
    for prediction in expected:
        pixels = decode_image(str(prediction.path))
        start_time = time.process_time()
        actual.append(client.detect_objects(pixels))
        seconds.append(time.process_time() - start_time)

    print(f"{len(expected)} images, matched at IoU {_MATCH_IOU}; the graph's median is {np.median(seconds):.2f} CPU s")
    for name, queries, references in (("predict", expected, actual), ("the graph", actual, expected)):
        match_count, box_count = sum(map(count_matches, queries, references)), sum(map(len, queries))
        print(f"Boxes of {name} that the other also has: {match_count} of {box_count}")
    if detector.runtime.metadata.has_masks:
        print(f"Mask IoU: {compute_mask_agreement(expected, actual):.3f}")


if __name__ == "__main__":
    main()
