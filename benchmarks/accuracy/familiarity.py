"""How well out-of-distribution (OOD) detection predicts lost recall.

Each row is a model's test split, a synthetic degradation of it, or another site. It gives the recall of defects, and
how often random samples of the images are flagged as OOD.
"""

import argparse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np

from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.metadata import ModelMetadata, to_threshold_array
from sa_yolo.core.sampling import select_evenly
from sa_yolo.data.formats import read_dataset
from sa_yolo.evaluation.matching import match_split
from sa_yolo.inference.detector import Detector, load
from sa_yolo.inference.ood import OodDetector, compute_ood_descriptor
from sa_yolo.io.images import decode_image
from sa_yolo.io.tables import format_text_table

Observations = list[tuple[np.ndarray, Instances]]  # each image's descriptor and detections


def downscale_and_reencode(pixels: np.ndarray) -> np.ndarray:
    """Halve the size, re-encode as JPEG at quality 70, and restore the size."""
    half = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    _, encoded = cv2.imencode(".jpg", half[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 70])
    return cv2.resize(cv2.cvtColor(cv2.imdecode(encoded, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB), pixels.shape[1::-1])


def add_noise(pixels: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).normal(pixels, 20).clip(0, 255).astype(np.uint8)


TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "unchanged": lambda pixels: pixels,
    "15% darker": lambda pixels: cv2.convertScaleAbs(pixels, alpha=0.85),
    "halved and saved again": downscale_and_reencode,
    "70% darker": lambda pixels: cv2.convertScaleAbs(pixels, alpha=0.3),
    "hazy": lambda pixels: cv2.convertScaleAbs(pixels, alpha=0.4, beta=130),
    "noisy": add_noise,
    "blurred": lambda pixels: cv2.GaussianBlur(pixels, (0, 0), max(pixels.shape) / 200),
}


def observe_images(detector: Detector, images: Iterable[np.ndarray]) -> Observations:
    observations = []
    for pixels in images:
        letterbox = detector.runtime.metadata.create_letterbox(pixels.shape[1], pixels.shape[0])
        (prediction,) = detector.predict(pixels)
        observations.append((compute_ood_descriptor(letterbox.resize(pixels)), prediction))
    return observations


def measure_ood_rate(metadata: ModelMetadata, observations: Observations, size: int, sample_count: int) -> float:
    """Return the fraction of samples flagged as OOD. A sample larger than `observations` repeats them."""
    flagged_count = 0
    for seed in range(sample_count):
        ood_detector = OodDetector(metadata.familiarity, to_threshold_array(metadata.class_thresholds))
        for index in np.resize(np.random.default_rng(seed).permutation(len(observations)), size):
            ood_detector.add_image(*observations[index])
        flagged_count += bool(ood_detector.get_result().is_ood)
    return flagged_count / sample_count


def format_defect_recall(metadata: ModelMetadata, images: Sequence[LabelledImage], observations: Observations) -> str:
    matches = match_split(images, [detections for _, detections in observations])
    defects = [label for label, name in enumerate(metadata.class_names) if name not in metadata.equipment]
    box_count = np.isin(matches.true_labels, defects).sum()
    true_positive_count = np.isin(matches.labels[matches.is_true_positive], defects).sum()
    return f"{true_positive_count / box_count:.2f}" if box_count else "-"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path, help="the model's dataset, with a test split")
    parser.add_argument("others", type=Path, nargs="*", help="directories of JPEG images from other domains")
    parser.add_argument("--site", type=Path, action="append", default=[], help="another dataset of the same classes")
    parser.add_argument("--split", choices=("test", "val"), default="test")
    parser.add_argument("--max-images", type=int, default=150, help="per row")
    parser.add_argument(
        "--photos", dest="sample_sizes", type=int, nargs="+", default=[1, 5, 30], help="images per sample"
    )
    parser.add_argument("--draws", type=int, default=200)
    options = parser.parse_args(arguments)

    detector = load(options.model)
    metadata = detector.runtime.metadata
    if not metadata.familiarity:
        parser.error(f"{options.model} has no OOD profile of its training images")
    rows = [("", "images", "defect recall", *(f"samples of {size}" for size in options.sample_sizes))]

    def add_row(name: str, recall: str, observations: Observations) -> None:
        rates = [measure_ood_rate(metadata, observations, size, options.draws) for size in options.sample_sizes]
        rows.append((name, str(len(observations)), recall, *(f"{rate:.1%}" for rate in rates)))

    def read_images(path: Path) -> list[LabelledImage]:
        split = read_dataset(path).remap_classes(metadata.class_names).splits[options.split]
        return select_evenly(split, options.max_images)

    own_images = read_images(options.data)
    conditions = [(name, own_images, transform) for name, transform in TRANSFORMS.items()]
    conditions += [(str(site), read_images(site), TRANSFORMS["unchanged"]) for site in options.site]
    for name, images, transform in conditions:
        observations = observe_images(detector, (transform(decode_image(image.path)) for image in images))
        add_row(name, format_defect_recall(metadata, images, observations), observations)
    for directory in options.others:
        paths = select_evenly(sorted(directory.rglob("*.[jJ][pP][gG]")), options.max_images)
        add_row(directory.name, "-", observe_images(detector, map(decode_image, paths)))
    print(format_text_table(rows))


if __name__ == "__main__":
    main()
