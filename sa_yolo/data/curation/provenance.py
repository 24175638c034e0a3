"""The provenance record: which images a model has used, as stored in its metadata (see docs/formats.md)."""

import base64
import hashlib
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import LabelledImage
from sa_yolo.data.curation.crop_signature import SIGNATURE_BYTES
from sa_yolo.data.curation.perceptual_hash import HASH_BYTES
from sa_yolo.data.detection_dataset import DetectionDataset

FORMAT_VERSION = 1
SplitRecord = dict[str, dict[str, int]]  # for each split, its images' names and sizes in bytes


class ImageUsage(IntEnum):
    """How a model used an image. A higher usage inflates metrics on that image more. The names are stored keys."""

    NONE = 0
    HELD_OUT = 1  # held out for testing
    CALIBRATED = 2  # used to calibrate thresholds
    CHOSEN = 3  # used to select the best epoch
    TRAINED = 4


USAGES = (ImageUsage.TRAINED, ImageUsage.CHOSEN, ImageUsage.CALIBRATED, ImageUsage.HELD_OUT)
USAGE_BY_SPLIT = {"train": ImageUsage.TRAINED, "val": ImageUsage.CHOSEN, "test": ImageUsage.HELD_OUT}
SPLIT_BY_USAGE = {
    ImageUsage.TRAINED: "train",
    ImageUsage.CHOSEN: "val",
    ImageUsage.CALIBRATED: "val",
    ImageUsage.HELD_OUT: "test",
}

ENTRY_DTYPE = np.dtype(
    [
        ("fingerprint", "u1", HASH_BYTES),
        ("is_own", "?"),  # in the labelled dataset of the model's own run
        # A label summary that detects relabelling, and is invariant to flips and to the label format.
        ("classes", "<u2"),
        ("extent", "<f4"),
        ("offset", "<f4"),
    ]
)
_FILE_DIGEST_BYTES = 6


class ProvenanceRecord(NamedTuple):
    """The stored provenance of one earlier model."""

    seen: dict[str, Any]  # from its metadata
    split: SplitRecord  # from its checkpoint; an export has none


@dataclass
class UsageIndex:
    """The decoded form of the metadata's `seen`.

    Args:
        entries: For each usage, an array of `ENTRY_DTYPE`.
        files: For each usage, the file digests of images that an older checkpoint stored only by name and size.
        signatures: For each usage, the crop signatures of its images. An older record has none.
        rearranged: The layout digest of the run's dataset, if the run moved images between that dataset's own splits.
    """

    entries: dict[ImageUsage, np.ndarray] = field(
        default_factory=lambda: {usage: np.zeros(0, ENTRY_DTYPE) for usage in USAGES}
    )
    files: dict[ImageUsage, set[bytes]] = field(default_factory=lambda: {usage: set() for usage in USAGES})
    signatures: dict[ImageUsage, set[bytes]] = field(default_factory=lambda: {usage: set() for usage in USAGES})
    rearranged: str | None = None

    @classmethod
    def from_provenance(cls, provenance_record: ProvenanceRecord) -> "UsageIndex":
        record = cls._from_dict(provenance_record.seen) if provenance_record.seen else cls()
        if not record.has_own_images:
            for split, sizes in provenance_record.split.items():
                record.files[USAGE_BY_SPLIT[split]] |= {compute_file_digest(name, size) for name, size in sizes.items()}
        return record

    @classmethod
    def _from_dict(cls, seen: dict[str, Any]) -> "UsageIndex":
        try:
            if seen["format_version"] > FORMAT_VERSION:
                raise UserError(
                    f"The model's provenance record has format version {seen['format_version']}, from a later sa_yolo. "
                    "Upgrade."
                )
            record = cls(rearranged=seen["rearranged"])
            for usage in USAGES:
                stored = seen[usage.name.lower()]
                record.add_entries(usage, np.frombuffer(base64.b64decode(stored["photos"], validate=True), ENTRY_DTYPE))
                record.files[usage] = _decode_base64(stored["files"], _FILE_DIGEST_BYTES)
                record.signatures[usage] = _decode_base64(stored.get("crops", ""), SIGNATURE_BYTES)
        except UserError:
            raise
        except (LookupError, TypeError, ValueError):
            raise UserError("The model's provenance record is damaged. Copy or export the model again.") from None
        return record

    @property
    def has_own_images(self) -> bool:
        return any(entries["is_own"].any() for entries in self.entries.values())

    @property
    def is_empty(self) -> bool:
        return not any(len(self.entries[usage]) or self.files[usage] for usage in USAGES)

    def add_entries(self, usage: ImageUsage, entries: np.ndarray) -> None:
        self.entries[usage] = np.concatenate([self.entries[usage], entries])

    def inherit_entries(self, earlier: "UsageIndex") -> None:
        """Add the entries of an initial or teacher model."""
        for usage in USAGES:
            entries = earlier.entries[usage].copy()
            entries["is_own"] = False
            self.add_entries(usage, entries)
            self.files[usage] |= earlier.files[usage]
            self.signatures[usage] |= earlier.signatures[usage]

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-serializable values. Entries are sorted, so that their order reveals nothing about file names."""
        if self.is_empty:
            return {}
        seen: dict[str, Any] = {"format_version": FORMAT_VERSION, "rearranged": self.rearranged}
        for usage in USAGES:
            entries = self.entries[usage].view(f"V{ENTRY_DTYPE.itemsize}").tolist()
            seen[usage.name.lower()] = {"photos": _encode_base64(entries), "files": _encode_base64(self.files[usage])}
            if self.signatures[usage]:
                seen[usage.name.lower()]["crops"] = _encode_base64(self.signatures[usage])
        return seen


def merge_provenance(provenance_records: Sequence[ProvenanceRecord]) -> dict[str, Any]:
    """Return a `seen` for the first model's metadata that includes the images of all the other models.

    An older checkpoint's file names become digests, so the result is safe to store in an export.
    """
    record = UsageIndex.from_provenance(provenance_records[0]) if provenance_records else UsageIndex()
    for earlier in provenance_records[1:]:
        record.inherit_entries(UsageIndex.from_provenance(earlier))
    return record.to_dict()


def create_entries(images: Sequence[LabelledImage], hashes: np.ndarray, class_names: list[str]) -> np.ndarray:
    """Return an `ENTRY_DTYPE` row for each image, with `is_own` unset. `hashes` has shape (images, HASH_BYTES)."""
    entries = np.zeros(len(images), ENTRY_DTYPE)
    entries["fingerprint"] = hashes
    for index, image in enumerate(images):
        entries[["classes", "extent", "offset"]][index] = _summarize_labels(image, class_names)
    return entries


def _summarize_labels(image: LabelledImage, class_names: list[str]) -> tuple[int, float, float]:
    """Return a checksum of the boxes' classes, the sum of their sides, and the sum of their offsets from the centre."""
    instances = image.instances
    names = []
    extent = offset = 0.0
    for box, label, ignored in zip(instances.boxes.tolist(), instances.labels.tolist(), instances.ignored, strict=True):
        if not ignored:
            left, top, right, bottom = box
            names.append(class_names[label])
            extent += (right - left) / image.width + (bottom - top) / image.height
            offset += abs((left + right) / 2 / image.width - 0.5) + abs((top + bottom) / 2 / image.height - 0.5)
    checksum = zlib.crc32("\n".join(sorted(names)).encode(errors="replace")) % 2**16
    return checksum, extent, offset


def create_split_record(dataset: DetectionDataset) -> SplitRecord:
    """Return, for each split, its images' names and sizes in bytes."""
    return {
        split: {dataset.get_image_name(image): image.path.stat().st_size for image in images}
        for split, images in dataset.splits.items()
    }


def compute_file_digest(name: str, size: int) -> bytes:
    """Hash a file's base name and size. The directory is omitted, because it may have been renamed."""
    text = ascii((name.rpartition("/")[2], size))
    return hashlib.blake2b(text.encode(), digest_size=_FILE_DIGEST_BYTES).digest()


def compute_layout_digest(dataset: DetectionDataset) -> str:
    """Hash the image names in val and in test."""
    layout = [sorted(dataset.get_image_name(image) for image in dataset.splits[split]) for split in ("val", "test")]
    return hashlib.blake2b(ascii(layout).encode(), digest_size=8).hexdigest()


def _decode_base64(text: str, item_bytes: int) -> set[bytes]:
    return set(np.frombuffer(base64.b64decode(text, validate=True), f"V{item_bytes}").tolist())


def _encode_base64(items: Iterable[bytes]) -> str:
    return base64.b64encode(b"".join(sorted(set(items)))).decode()
