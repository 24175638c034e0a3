"""Association on a fixed camera, identical towers, a copied survey and zoomed images, all derived from real images."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.findings import scenarios
from benchmarks.findings.cases import EQUIPMENT
from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from sa_yolo.data.formats import read_dataset
from sa_yolo.inspection.registration.association import Associator
from sa_yolo.inspection.registration.features import downscale_image
from sa_yolo.inspection.survey import SurveyImage
from sa_yolo.io.images import decode_image
from sa_yolo.system.threads import limit_threads

FIXED_IMAGE_COUNTS = {"full": [300, 3000], "quick": [300], "tiny": [8]}
DEFECT_COUNTS = {"full": 24, "quick": 12, "tiny": 1}
ZOOMS = (3, 5, 10)
WIDTH = 640

Defect = tuple[np.ndarray, np.ndarray]  # an image's pixels, and one xyxy box


def read_defects(data: Path, split: str, count: int) -> list[Defect]:
    """Return the first defect of each of the first `count` images that have one."""
    dataset = read_dataset(data)
    defects = []
    for image in dataset.splits[split]:
        labelled = zip(image.instances.labels, image.instances.boxes, strict=True)
        boxes = [box for label, box in labelled if dataset.class_names[label] != EQUIPMENT]
        if boxes and len(defects) < count:
            defects.append((decode_image(image.path), boxes[0].astype(float)))
    return defects


def downscale_defect(defect: Defect) -> Defect:
    pixels = downscale_image(defect[0], WIDTH)
    return pixels, defect[1] * pixels.shape[1] / defect[0].shape[1]


def count_groups(images: Sequence[SurveyImage]) -> int:
    return len(Associator().group_observations(images))


def evaluate_fixed_camera(defect: Defect, image_count: int) -> Row:
    images = scenarios.create_fixed_camera_images(*defect, image_count, shake=2)
    started = time.process_time()
    row = {"case": "fixed camera", "images": image_count, "findings": count_groups(images)}
    return row | {"cpu_s_per_image": (time.process_time() - started) / image_count}


def evaluate_pairs(defects: Sequence[Defect]) -> Iterator[Row]:
    """Pair each image with another exposure of itself, which is the worst case of identical hardware."""
    random = np.random.default_rng(0)
    for distance in (10, 70):
        merged_count = 0
        for pixels, box in defects:
            exposure, shifted_box = scenarios.perturb_image(pixels, box, 20, random)
            images = [
                scenarios.create_image(pixels, [box], 0),
                scenarios.create_image(exposure, [shifted_box], distance),
            ]
            merged_count += count_groups(images) == 1
        yield {"case": f"pairs, cameras {distance} m apart", "pairs": len(defects), "merged": merged_count}
    earlier_images = [scenarios.create_image(pixels, [box]) for pixels, box in defects]
    copies = [scenarios.create_image(pixels, [box]) for pixels, box in defects]
    matches, _ = Associator().compare_surveys(earlier_images, copies)
    merged_count = len({match.earlier for match in matches if match.has_same_appearance and match.area_ratio == 1})
    yield {"case": "pairs, copy without content ids", "pairs": len(defects), "merged": merged_count}


def evaluate_zoom(defects: Sequence[Defect], zoom: float) -> Row:
    merged_count = sum(count_groups(scenarios.create_zoom_pair(*defect, zoom, WIDTH)) == 1 for defect in defects)
    return {"case": f"pairs, {zoom}x zoom", "pairs": len(defects), "merged": merged_count}


def main(arguments: list[str] | None = None) -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("data", type=Path, help="a dataset of defects, preferably at camera resolution")
    parser.add_argument("--split", default="test")
    options = parser.parse_args(arguments)
    report = BenchmarkReport("association_stress", options)
    with limit_threads(1):
        defects = read_defects(options.data, options.split, DEFECT_COUNTS[options.effort])
        downscaled = [downscale_defect(defect) for defect in defects]
        pair_rows = [*evaluate_pairs(downscaled), *(evaluate_zoom(defects, zoom) for zoom in ZOOMS)]
        fixed_rows = [evaluate_fixed_camera(downscaled[0], count) for count in FIXED_IMAGE_COUNTS[options.effort]]
    report.finish(pair_rows + fixed_rows, {"Pairs of one defect": pair_rows, "One defect in a fixed view": fixed_rows})


if __name__ == "__main__":
    main()
