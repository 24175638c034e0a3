"""mAP50 by number of labelled images, for active learning and random order. Ground truth simulates the reviewer.

The train split is the pool, and the test split is evaluated. With --model, the dataset is a new domain for that model.
With --first N, each seed trains an initial model on N images of the pool, and keeps them in its training data.
"""

import argparse
import random
import tempfile
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

import sa_yolo
from benchmarks.harness.inputs import copy_as_yolo
from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from sa_yolo.core.instances import LabelledImage
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.data.formats import read_dataset
from sa_yolo.evaluation.metrics import MIN_EVALUATION_SCORE, evaluate_detections
from sa_yolo.inference.ood.descriptors import DescriptorDistribution, compute_ood_descriptor
from sa_yolo.review.active_learning import UNCERTAINTY_SCORE_RATIO, compute_uncertainty, rank_unchecked_images

ORDERS = ("label next", "random")
_VAL_IMAGE_COUNT = 10  # they only set thresholds: the last epoch's weights are evaluated


class SelectionFeatures(NamedTuple):
    """The inputs of active learning that `predict` records for an image."""

    descriptor: np.ndarray
    uncertainty: float
    distance: float


def extract_features(model: Path, images: Sequence[LabelledImage]) -> dict[LabelledImage, SelectionFeatures]:
    detector = sa_yolo.load(model)
    profile = detector.runtime.metadata.familiarity
    distribution = (
        DescriptorDistribution(np.array(profile["mean"]), np.array(profile["whitening"])) if profile else None
    )
    min_scores = {name: threshold / UNCERTAINTY_SCORE_RATIO for name, threshold in detector.thresholds.items()}
    features = {}
    for image, prediction in zip(images, detector.predict([image.path for image in images], min_scores), strict=True):
        descriptor = compute_ood_descriptor(prediction.image(detector.image_size))
        uncertainty = compute_uncertainty(prediction.scores, [detector.thresholds[name] for name in prediction.names])
        features[image] = SelectionFeatures(
            descriptor, uncertainty, float(distribution.compute_distance(descriptor)) if distribution else 0.0
        )
    return features


def rank_pool(
    order: str, pool: list[LabelledImage], features: dict[LabelledImage, SelectionFeatures], seed: int
) -> list[LabelledImage]:
    if order == "random":
        return random.Random(f"order {seed}").sample(pool, len(pool))
    descriptors, uncertainties, distances = map(np.array, zip(*(features[image] for image in pool), strict=True))
    return [
        pool[index] for index in rank_unchecked_images(descriptors, uncertainties, distances, np.zeros(len(pool), bool))
    ]


def train_model(
    dataset: DetectionDataset, images: list[LabelledImage], steps: int, directory: Path, **settings: Any
) -> Path:
    """Train for `steps` steps regardless of the image count, and return the last checkpoint."""
    epochs = min(5, steps)
    splits = {"train": images, "val": dataset.splits["val"][:_VAL_IMAGE_COUNT]}
    copy_as_yolo(replace(dataset, splits=splits), directory / "set")
    steps_per_epoch = -(-steps // epochs)
    run = sa_yolo.fit(
        directory / "set",
        epochs=epochs,
        repeats=-(-steps_per_epoch * settings["batch_size"] // len(images)),
        trainer={"limit_train_batches": steps_per_epoch, "check_val_every_n_epoch": epochs, **settings.pop("trainer")},
        keep_leaks=True,
        tile=False,
        out=directory / "run",
        verbose=False,
        **settings,
    )
    return run.last


def evaluate_detector(detector: sa_yolo.Detector, images: Sequence[LabelledImage]) -> Row:
    """Return the mAP50, and each class's AP50."""
    predictions = detector.predict([image.path for image in images], MIN_EVALUATION_SCORE)
    metrics = evaluate_detections(images, list(predictions), detector.class_names).metrics
    return {"mAP50": metrics["map50"]} | {f"AP50 {name}": row["map50"] for name, row in metrics["per_class"].items()}


def summarize_orders(rows: list[Row]) -> list[Row]:
    """Return, for each image count, each order's mean mAP50 and the range over seeds of active learning's lead."""
    table = []
    for count in sorted({row["photos"] for row in rows}):
        selected = [
            [row["mAP50"] for row in rows if (row["photos"], row["order"]) == (count, order)] for order in ORDERS
        ]
        leads = [active_score - random_score for active_score, random_score in zip(*selected, strict=True)]
        means = dict(zip(ORDERS, map(mean, selected), strict=True))
        table.append({"photos": count, "seeds": len(leads), **means, "least lead": min(leads), "most lead": max(leads)})
    return table


def plot_results(rows: list[Row], path: Path) -> None:
    figure = Figure((5, 3.5), layout="constrained")
    axes = figure.subplots()
    table = summarize_orders(rows)
    for order, colour in zip(ORDERS, ("C0", "C1"), strict=True):
        selected = [row for row in rows if row["order"] == order]
        axes.plot([row["photos"] for row in table], [row[order] for row in table], color=colour, label=order)
        axes.scatter([row["photos"] for row in selected], [row["mAP50"] for row in selected], s=12, color=colour)
    axes.set(xlabel="images labelled", ylabel="test mAP50 (a dot for each seed)")
    axes.legend()
    figure.savefig(path, dpi=120)


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = build_argument_parser(__doc__, has_efforts=False)
    parser.add_argument("data")
    start = parser.add_mutually_exclusive_group(required=True)
    start.add_argument("--model", type=Path, help="the checkpoint to start from")
    start.add_argument("--first", type=int, help="train a first model on this many images")
    parser.add_argument("--first-steps", type=int, default=1000)
    parser.add_argument("--arch", default="sa-yolo11n", help="of the first model")
    parser.add_argument("--pretrained", default="auto", help="of the first model")
    parser.add_argument(
        "--photos",
        dest="image_counts",
        type=int,
        nargs="+",
        default=[10, 20, 40, 80],
        help="the numbers of images to label",
    )
    parser.add_argument("--pool", type=int, default=250, help="the number of candidate images for each seed")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=500, help="of each fine-tuning")
    parser.add_argument("--image-size", type=int, default=640)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--precision", default="32")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    report = BenchmarkReport("labelling", options)
    dataset = read_dataset(options.data)
    features: dict[LabelledImage, SelectionFeatures] = {}
    rows: list[Row] = []
    for seed in options.seeds:
        settings = {"seed": seed, "image_size": options.image_size, "batch_size": options.batch_size}
        settings["trainer"] = {"precision": options.precision}
        generator = random.Random(seed)
        initial_images = generator.sample(dataset.splits["train"], options.first or 0)
        remaining_images = [image for image in dataset.splits["train"] if image not in initial_images]
        pool = generator.sample(remaining_images, min(options.pool, len(remaining_images)))
        with tempfile.TemporaryDirectory() as temporary_directory:
            model = options.model
            if initial_images:
                start = {"arch": options.arch, "pretrained": options.pretrained}
                model = train_model(
                    dataset,
                    initial_images,
                    options.first_steps,
                    Path(temporary_directory, "first"),
                    **start,
                    **settings,
                )
                features.clear()
            new_images = [image for image in pool if image not in features]
            if new_images:
                features |= extract_features(model, new_images)
            for count in options.image_counts:
                for order in ORDERS:
                    started = time.process_time()
                    images = initial_images + rank_pool(order, pool, features, seed)[:count]
                    tuned = train_model(
                        dataset,
                        images,
                        options.steps,
                        Path(temporary_directory, f"{order}-{count}"),
                        init=model,
                        **settings,
                    )
                    row = {"seed": seed, "order": order, "photos": count}
                    with warnings.catch_warnings(action="ignore"):  # at AP's low threshold every image hits the cap
                        row |= evaluate_detector(sa_yolo.load(tuned), dataset.splits["test"])
                    rows.append(row | {"CPU seconds": time.process_time() - started})
                    report.save(rows, {})
    plot_results(rows, report.plot_path)
    report.finish(rows, {"Test mAP50 by images labelled": summarize_orders(rows)})


if __name__ == "__main__":
    main()
