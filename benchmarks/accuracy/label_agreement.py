"""How well two labellings of one image agree, in a dataset whose mirrored copies were labelled separately.

One labelling is scored as detections against the other. A detector that boxes objects as the labels do on average can
exceed this agreement, because its errors do not add to those of a second labelling.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.data.formats import read_dataset
from sa_yolo.evaluation.matching import LOOSE_MATCH_IOU, MATCH_IOU, match_split
from sa_yolo.io.tables import format_text_table

MIRRORED_AXES = {"h": [0], "v": [1], "d": [0, 1]}  # by the suffix of a copy's file stem
_IOUS = (0.75, MATCH_IOU, LOOSE_MATCH_IOU)


def list_relabelled_images(images: Sequence[LabelledImage]) -> Iterator[tuple[LabelledImage, Instances]]:
    """Yield each original once for each of its copies, with that copy's boxes in the original's coordinates."""
    images_by_stem = {image.path.stem: image for image in images}
    for stem, copy in images_by_stem.items():
        if stem[-1] in MIRRORED_AXES and stem[:-1] in images_by_stem:
            corners = copy.instances.boxes.reshape(-1, 2, 2).copy()
            for axis in MIRRORED_AXES[stem[-1]]:
                corners[..., axis] = (copy.width, copy.height)[axis] - corners[:, ::-1, axis]
            yield images_by_stem[stem[:-1]], replace(copy.instances, boxes=corners.reshape(-1, 4))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a dataset with copies named as 12h.jpg, 12v.jpg or 12d.jpg for 12.jpg")
    options = parser.parse_args(arguments)
    dataset = read_dataset(options.data)
    pairs = list(list_relabelled_images(dataset.images))
    if not pairs:
        parser.error(f"{options.data} has no mirrored copy of an image")
    originals, relabellings = zip(*pairs, strict=True)
    matches_by_iou = [match_split(originals, relabellings, iou) for iou in _IOUS]
    rows = [("", "boxes", *(f"F1 at IoU {iou}" for iou in _IOUS))]
    for label in np.unique(matches_by_iou[0].true_labels):
        class_matches = [matches.select_class(label) for matches in matches_by_iou]
        box_count = len(class_matches[0].true_labels) + len(class_matches[0].labels)
        f1_scores = (f"{2 * matches.is_true_positive.sum() / box_count:.2f}" for matches in class_matches)
        rows.append((dataset.class_names[label], str(box_count), *f1_scores))
    print(f"{len(pairs)} pairs of labellings:\n{format_text_table(rows)}")


if __name__ == "__main__":
    main()
