"""The output of `sa-yolo segment`: model-labelled polygons for the boxes of another dataset, which is not copied."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.polygons import Rings, deserialize_polygons, serialize_polygons
from sa_yolo.data.detection_dataset import DatasetProblem, DetectionDataset, LabelFormat
from sa_yolo.io.content_id import ContentLocator
from sa_yolo.io.files import write_json
from sa_yolo.storage.review_records import PortablePath

FORMAT_VERSION = 1
MANIFEST_FILE = "sa_yolo_segment.json"
RECORDS_FILE = "polygons.jsonl"
_BOX_TOLERANCE_PIXELS = 0.5  # a re-export may round the corners differently


class SegmentManifest(NamedTuple):
    source: PortablePath
    format: LabelFormat | None  # as the user requested it
    model: str
    complete: bool

    def find_source(self, directory: Path) -> Path:
        paths = self.source.find_existing_paths(directory)
        if not paths:
            raise UserError(
                f"The source dataset of {directory} has moved from {self.source.absolute}. "
                f"Put its new path under `source` in {MANIFEST_FILE}."
            )
        return paths[0]


class PolygonRecord(NamedTuple):
    """The segmented boxes of one image. A box in which the model found nothing has no rings."""

    file_stamp: list[int]
    content_id: str | None
    boxes: np.ndarray  # (n, 4)
    polygons: list[Rings]

    def matches_file(self, path: Path) -> bool:
        """Compare stamps first, so that only a file that was copied, geotagged or replaced is read."""
        return read_file_stamp(path) == self.file_stamp or ContentLocator().get_content_id(path) == self.content_id

    def find_polygons(self, box: Sequence[float]) -> Rings | None:
        offsets = np.abs(self.boxes - box).max(1)
        return self.polygons[offsets.argmin()] if offsets.min(initial=np.inf) <= _BOX_TOLERANCE_PIXELS else None

    def encode_line(self, image_name: str) -> bytes:
        pairs = zip(self.boxes.astype(float).round(3).tolist(), self.polygons, strict=True)
        boxes = [{"xyxy": box, "polygons": serialize_polygons(rings)} for box, rings in pairs]
        entry = {"image": image_name, "file_stamp": self.file_stamp, "content_id": self.content_id, "boxes": boxes}
        return json.dumps(entry, separators=(",", ":")).encode() + b"\n"


def read_file_stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def is_segment_directory(path: Path) -> bool:
    return (path / MANIFEST_FILE).is_file()


def write_manifest(directory: Path, manifest: SegmentManifest) -> None:
    header = {"format_version": FORMAT_VERSION, "polygons_made_by": "model"}
    write_json(directory / MANIFEST_FILE, header | manifest._asdict(), indent=2)


def read_manifest(directory: Path) -> SegmentManifest:
    path = directory / MANIFEST_FILE
    try:
        content = json.loads(path.read_text("utf-8-sig"))
        if (version := content["format_version"]) > FORMAT_VERSION:
            raise UserError(f"{directory} has format version {version}, from a later sa_yolo. Upgrade.")
        source = content["source"]
        paths = [source, source] if isinstance(source, str) else map(str, source)  # a user may have edited it
        if content["format"] not in (None, *get_args(LabelFormat)):
            raise ValueError
        return SegmentManifest(PortablePath(*paths), content["format"], content["model"], content["complete"])
    except UserError:
        raise
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{path} is damaged. Run `sa-yolo segment` again, with a new --out.") from None


def read_records(directory: Path) -> dict[str, PolygonRecord]:
    """Return the latest record of each image name. A line that an interruption truncated is skipped."""
    records: dict[str, PolygonRecord] = {}
    if not (directory / RECORDS_FILE).exists():
        return records
    with (directory / RECORDS_FILE).open("rb") as file:
        for line in file:
            try:
                entry = json.loads(line)
                boxes = np.array([box["xyxy"] for box in entry["boxes"]], float).reshape(-1, 4)
                polygons = [deserialize_polygons(box["polygons"]) for box in entry["boxes"]]
                records[entry["image"]] = PolygonRecord(entry["file_stamp"], entry["content_id"], boxes, polygons)
            except (ValueError, LookupError, TypeError):
                continue  # its boxes are then reported as not segmented
    return records


def find_recorded_polygons(record: PolygonRecord | None, path: Path, boxes: np.ndarray) -> list[Rings | None]:
    """Return the polygons of each of `boxes`, or None if it or the image at `path` has changed since `record`."""
    if record is None or not record.matches_file(path):
        return [None] * len(boxes)
    return [record.find_polygons(box) for box in boxes]


def list_box_only_indices(instances: Instances) -> list[int]:
    """Return the indices of the instances to segment. The corners of an oriented box are not a mask."""
    return np.flatnonzero(~instances.has_masks & ~instances.ignored).tolist()


def apply_polygons(directory: Path, dataset: DetectionDataset) -> DetectionDataset:
    """Return the source `dataset` with the polygons in `directory`."""
    manifest = read_manifest(directory)
    if not manifest.complete:
        raise UserError(f"`sa-yolo segment` has not finished writing {directory}. Run it again to resume.")
    records = read_records(directory)
    problems = [DatasetProblem(MANIFEST_FILE, f"the polygons that {manifest.model} added are model-labelled")]

    def add_polygons(image: LabelledImage) -> LabelledImage:
        indices = list_box_only_indices(image.instances)
        name = dataset.get_image_name(image)
        recorded_polygons = find_recorded_polygons(records.get(name), image.path, image.instances.boxes[indices])
        polygons, oriented = image.instances.polygons.copy(), image.instances.oriented.copy()
        for index, rings in zip(indices, recorded_polygons, strict=True):
            if rings:
                polygons[index], oriented[index] = rings, False
            elif rings is None:
                problems.append(
                    DatasetProblem(name, "a new or changed box has no polygon; run `sa-yolo segment` again")
                )
        return replace(image, instances=replace(image.instances, polygons=polygons, oriented=oriented))

    segmented_dataset = dataset.map_images(add_polygons)
    # Without parts, a recorded origin resolves to `directory` and not to its source.
    return replace(
        segmented_dataset, problems=[*dataset.problems, *dict.fromkeys(problems)], origin=directory, parts=()
    )
