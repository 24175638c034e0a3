"""Data leakage detection: perceptual hash accuracy, its cost, and whether `split` keeps video sequences together."""

import argparse
import io
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from benchmarks.speed.reading import write_dataset
from sa_yolo.core.instances import LabelledImage
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.data.curation.changes import describe_dataset_changes
from sa_yolo.data.curation.crop_signature import MIN_CROP_SIMILARITY, compute_signatures, find_crop_sources
from sa_yolo.data.curation.duplicates import find_near_duplicates
from sa_yolo.data.curation.image_scan import scan_images
from sa_yolo.data.curation.leakage import match_provenance
from sa_yolo.data.curation.negatives import read_image_directory
from sa_yolo.data.curation.overlap_leakage import find_overlap_leaks
from sa_yolo.data.curation.perceptual_hash import MIN_MATCH_SIMILARITY, compute_hashes, find_nearest_hashes
from sa_yolo.data.curation.provenance import ImageUsage, ProvenanceRecord
from sa_yolo.data.curation.split_command import split
from sa_yolo.data.curation.thumbnails import create_thumbnail
from sa_yolo.data.formats import read_dataset
from sa_yolo.io.images import decode_image
from sa_yolo.io.tables import format_text_table

Table = list[tuple[object, ...]]
FRAME_SIZE = (256, 192)
FRAMES_PER_SCENE = 38


def reencode_jpeg(image: Image.Image, quality: int = 75) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


def shrink_image(image: Image.Image, side: int) -> Image.Image:
    return ImageOps.contain(image, (side, side))


EDITS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG quality 30": lambda image: reencode_jpeg(image, 30),
    "mirrored, 160 px": lambda image: reencode_jpeg(ImageOps.mirror(shrink_image(image, 160))),
    "quarter turn, 320 px": lambda image: reencode_jpeg(shrink_image(image, 320).transpose(Image.Transpose.ROTATE_90)),
    "64 px": lambda image: reencode_jpeg(shrink_image(image, 64)),
    "30% darker": lambda image: ImageEnhance.Brightness(image).enhance(0.7),
    "30% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "1% cropped": lambda image: image.crop((image.width // 100, 0, *image.size)),
    "5% cropped": lambda image: image.crop((image.width // 20, 0, *image.size)),
}


CROP_FRACTIONS = (0.05, 0.1, 0.2)
FOLD_COUNT = 5


def compute_run_thumbnail(image: Image.Image) -> np.ndarray:
    """Return the thumbnail that a run at image size 640 computes."""
    return create_thumbnail(Letterbox(*image.size, 640).resize(np.asarray(image)))


def measure_matching(images: list[LabelledImage]) -> Table:
    """Count false negatives among edited copies, and false positives among images that are not near-duplicates."""
    originals = []
    edited: dict[str, list[np.ndarray]] = {name: [] for name in EDITS}
    for labelled_image in images:
        image = Image.fromarray(decode_image(labelled_image.path, 640))
        originals.append(compute_run_thumbnail(image))
        for name, edit in EDITS.items():
            edited[name].append(compute_run_thumbnail(edit(image)))
    hashes = compute_hashes(originals)

    def build_row(name: str, similarities: list[float], is_duplicate: bool) -> tuple[object, ...]:
        errors = sum((similarity < MIN_MATCH_SIMILARITY) == is_duplicate for similarity in similarities)
        worst = min(similarities) if is_duplicate else max(similarities)
        return name, len(similarities), errors, f"{worst:.2f}"

    rows: Table = [("", "images", "errors", "worst similarity")]
    for name, thumbnails in edited.items():
        pairs = zip(compute_hashes(thumbnails), hashes, strict=True)
        rows.append(
            build_row(
                name,
                [find_nearest_hashes(query[None], reference[None])[1].item() for query, reference in pairs],
                is_duplicate=True,
            )
        )
    groups = np.array(find_near_duplicates(images, originals))
    closest = [find_nearest_hashes(hashes[groups == group], hashes[groups != group])[1] for group in np.unique(groups)]
    rows.append(
        build_row("any image that is not a near-duplicate", np.concatenate(closest).tolist(), is_duplicate=False)
    )
    return rows


def measure_crops(images: list[LabelledImage]) -> Table:
    """Search all images for the source of each crop, and each fold of near-duplicate groups in the other folds."""
    random = np.random.default_rng(0)
    originals = []
    crops: dict[str, list[np.ndarray]] = {}
    for labelled_image in images:
        image = Image.fromarray(decode_image(labelled_image.path, 640))
        originals.append(compute_run_thumbnail(image))
        for fraction in CROP_FRACTIONS:
            left, top = random.uniform(0, fraction, 2)
            boxes = {"the left": (fraction, 0, 1, 1), "both axes": (left, top, left + 1 - fraction, top + 1 - fraction)}
            for name, box in boxes.items():
                crop = reencode_jpeg(image.crop(tuple(np.multiply(box, image.size * 2).round())))
                crops.setdefault(f"{fraction:.0%} off {name}", []).append(compute_run_thumbnail(crop))
    signatures = compute_signatures(originals)
    groups = np.array(find_near_duplicates(images, originals))

    rows: Table = [("", "images", "matched")]
    for name, thumbnails in crops.items():
        indices, similarities = find_crop_sources(thumbnails, signatures)
        rows.append((name, len(images), np.sum((groups[indices] == groups) & (similarities >= MIN_CROP_SIMILARITY))))
    folds = random.integers(FOLD_COUNT, size=len(images))[groups]
    for fold in range(FOLD_COUNT):
        queries, references = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        indices, similarities = find_crop_sources([originals[index] for index in queries], signatures[references])
        for query, index, similarity in zip(queries, indices, similarities, strict=True):
            if similarity >= MIN_CROP_SIMILARITY:  # for inspection: a false positive, or an overlapping view
                rows.append(
                    (f"{images[query].path.name}, {images[references[index]].path.name}", 1, f"{similarity:.2f}")
                )
    return rows


def simulate_video(pixels: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    """Simulate a camera that sees under half of the image's width, and pans, zooms and rolls at a random speed."""
    size = np.array(pixels.shape[1::-1])
    phases = random.uniform(0, 2 * np.pi, 4)
    rates = random.uniform(0.05, 0.45) * random.uniform(0.6, 1, 4)
    frames = []
    for step in range(FRAMES_PER_SCENE):
        pan_x, pan_y, zoom, roll = np.sin(phases + rates * step)
        scale = (size / FRAME_SIZE).min() * (0.45 + 0.08 * zoom)
        centre = size * (0.5 + 0.2 * np.array([pan_x, pan_y]))
        warp = cv2.getRotationMatrix2D((FRAME_SIZE[0] / 2, FRAME_SIZE[1] / 2), 3 * roll, scale)
        warp[:, 2] += centre - np.array(FRAME_SIZE) / 2
        frames.append(cv2.warpAffine(pixels, warp, FRAME_SIZE, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP))
    return frames


def write_videos(directory: Path, videos: list[list[np.ndarray]], names: np.ndarray) -> None:
    for kind in ("images", "labels"):
        (directory / kind).mkdir(parents=True)
    (directory / "classes.txt").write_text("defect\n")
    for frames, frame_names in zip(videos, names, strict=True):
        for frame, name in zip(frames, frame_names, strict=True):
            Image.fromarray(frame).save(directory / f"images/{name}.jpg")
            (directory / f"labels/{name}.txt").write_text("0 0.5 0.5 0.2 0.2\n")


def measure_sequence_splits(images: list[LabelledImage], scene_count: int, temporary_directory: Path) -> Table:
    """Split video sequences simulated over real images. The frames have no timestamps and no GPS positions."""
    random = np.random.default_rng(0)
    indices = random.permutation(len(images))[:scene_count]
    videos = [simulate_video(decode_image(images[index].path, 640), random) for index in indices]
    count = len(videos) * FRAMES_PER_SCENE
    rows: Table = [
        (
            "names",
            "sequences",
            "leaks",
            "test frames",
            "with a neighbour in train",
            "of those, still scored",
            "scenes split",
        )
    ]
    for naming, numbers in (("in order", np.arange(count)), ("shuffled", random.permutation(count))):
        names = numbers.reshape(len(videos), -1)
        write_videos(temporary_directory / naming, videos, names)
        for sequences in (False, True):
            result = split(
                temporary_directory / naming, out=temporary_directory / f"{naming} {sequences}", sequences=sequences
            )
            split_by_frame = {
                int(image.path.stem): name for name, members in result.labelled.splits.items() for image in members
            }
            neighbours = [pair for scene in names for a, b in pairwise(scene) for pair in ((a, b), (b, a))]
            adjacent_to_train = {
                frame
                for frame, other in neighbours
                if (split_by_frame[frame], split_by_frame[other]) == ("test", "train")
            }
            split_scene_count = sum(len({split_by_frame[name] for name in scene}) > 1 for scene in names)
            scan = scan_images(read_dataset(result.folder))
            leaks = [leak for leak in scan.find_leaks() if leak.split == "test"] + find_overlap_leaks(scan, "test")
            rows.append(
                (
                    naming,
                    sequences,
                    len(leaks),
                    len(result.labelled.splits["test"]),
                    len(adjacent_to_train),
                    len(adjacent_to_train - {int(leak.image.path.stem) for leak in leaks}),
                    split_scene_count,
                )
            )
    return rows


def measure_cost(count: int, temporary_directory: Path) -> Table:
    """Measure CPU seconds on synthetic images. Start-up reads the dataset and finds near-duplicates in any case."""
    write_dataset(temporary_directory, count)
    rows: Table = [("", "CPU seconds")]
    started = time.process_time()

    def record_stage(name: str) -> None:
        nonlocal started
        rows.append((name, f"{time.process_time() - started:.2f}"))
        started = time.process_time()

    scan = scan_images(read_dataset(temporary_directory))
    dataset = scan.dataset
    record_stage("reading the dataset and finding near-duplicates")
    val_count = max(1, count // 10)
    splits = {"train": dataset.images[val_count:], "val": dataset.images[:val_count], "test": []}
    find_overlap_leaks(replace(scan, dataset=replace(dataset, splits=splits)), "val")
    record_stage("searching a tenth of them for crops and consecutive frames")
    uses = {image.path: ImageUsage.TRAINED for image in dataset.images}
    provenance = match_provenance(scan, []).build_record(uses, dataset.images).to_dict()
    record_stage("hashing and recording provenance")
    recognition = match_provenance(scan, [ProvenanceRecord(provenance, {})])
    describe_dataset_changes(recognition, dataset, {})
    record_stage("hashing and recognizing the same images")
    hashes = recognition.entries["fingerprint"]
    find_nearest_hashes(hashes, hashes[:, ::-1])
    record_stage("comparing them with as many unrelated images")
    return [*rows, ("megabytes in an export", f"{len(json.dumps(provenance)) / 1e6:.2f}")]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["matches", "crops", "filmed", "cost"])
    parser.add_argument("directories", nargs="*", type=Path, help="real images, for matches, crops and filmed")
    parser.add_argument("--scenes", type=int, default=76, help=f"for filmed; each has {FRAMES_PER_SCENE} frames")
    parser.add_argument("--photos", dest="image_count", type=int, default=20_000, help="for cost")
    options = parser.parse_args(arguments)
    if options.part != "cost" and not options.directories:
        parser.error(f"{options.part} needs a directory of images")
    images = [
        image for directory in options.directories for image in read_image_directory(directory, "The directory")[0]
    ]
    with tempfile.TemporaryDirectory() as temporary_directory:
        if options.part == "matches":
            rows = measure_matching(images)
        elif options.part == "crops":
            rows = measure_crops(images)
        elif options.part == "filmed":
            rows = measure_sequence_splits(images, options.scenes, Path(temporary_directory))
        else:
            rows = measure_cost(options.image_count, Path(temporary_directory))
    print(format_text_table(rows))


if __name__ == "__main__":
    main()
