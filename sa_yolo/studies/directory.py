"""A study's output directory: its splits, and a subdirectory for each run that records the run's settings and data."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sa_yolo.config.recipe import LEGACY_DATA_DEFAULTS, LEGACY_DEFAULTS, extract_recipe
from sa_yolo.config.settings import (
    NAME_OR_PATH,
    PATH,
    DataSettings,
    ModelSettings,
    Settings,
    flatten_settings,
    list_marked_fields,
)
from sa_yolo.core.errors import UserError
from sa_yolo.core.logs import TO_STDOUT
from sa_yolo.data import split_files
from sa_yolo.data.curation.image_scan import scan_images
from sa_yolo.data.curation.split_assignment import split_dataset
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.data.formats import read_dataset
from sa_yolo.io import files
from sa_yolo.io.images import IMAGE_SUFFIXES
from sa_yolo.studies.definition import Study, get_directory_name

FORMAT_VERSION = 3
MANIFEST_FILE = "sa_yolo_study.json"
IDENTITY_FILE = "identity.json"
# The defaults of a version 1 directory. Its remaining runs use them too, so that they stay comparable.
_VERSION_1_DEFAULTS = LEGACY_DEFAULTS | {
    "model.small_boxes": True,
    "data.augmentation.focus": True,
    "data.image_size": 640,
    "data.tile": False,
    "trainer.max_epochs": 100,
}

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StudyRun:
    """One variant trained with one seed. `folder` is its output directory."""

    variant: str
    seed: int
    folder: Path
    settings: Settings

    def __str__(self) -> str:
        return f"{self.variant}, seed {self.seed}"

    def read_json(self, name: str) -> Any:
        """Return the content of the run's JSON file `name`, or None if it does not exist."""
        path = self.folder / name
        return json.loads(path.read_bytes()) if path.exists() else None


def read_stored_defaults(directory: Path | None) -> dict[str, Any]:
    """Return the default settings of a study that an earlier release started, by dotted key."""
    return _read_manifest(directory)["defaults"] if directory and (directory / MANIFEST_FILE).exists() else {}


def _read_manifest(directory: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((directory / MANIFEST_FILE).read_bytes())
        version = int(manifest["format_version"])
        if version > FORMAT_VERSION:
            raise UserError(f"{directory} has format version {version}, from a later sa_yolo. Upgrade.")
        defaults = _VERSION_1_DEFAULTS if version == 1 else dict(manifest["defaults"])
        if version == 2:
            defaults = LEGACY_DATA_DEFAULTS | defaults
        return {"study": manifest["study"], "defaults": defaults}
    except UserError:
        raise
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{directory / MANIFEST_FILE} is damaged. Choose another --out.") from None


@contextmanager
def open_study_directory(directory: Path, study: Study) -> Iterator[None]:
    """Create and lock the study's directory, or reopen one that holds the same study."""
    if (directory / MANIFEST_FILE).exists():
        name = _read_manifest(directory)["study"]
        if name != study.name:
            raise UserError(f"{directory} holds the study {name!r}. Choose another --out.")
    elif directory.exists() and any(not path.name.startswith(".") for path in directory.iterdir()):
        raise UserError(f"{directory} is not empty and is not a study directory. Choose another --out, or omit it.")
    with files.lock_output_directory(directory, "study"):
        manifest = {"format_version": FORMAT_VERSION, "study": study.name, "defaults": read_stored_defaults(directory)}
        files.write_json(directory / MANIFEST_FILE, manifest, indent=2)
        yield


def keeps_own_split(study: Study, dataset: DetectionDataset) -> bool:
    return not study.resplits and all(dataset.splits[split] for split in ("val", study.split))


def plan_runs(
    directory: Path, study: Study, settings: dict[str, Settings], dataset: DetectionDataset, scenarios: list[str]
) -> list[StudyRun]:
    """Write the splits and run identities, and return the runs by seed, so that an interrupted study has whole pairs.

    Args:
        directory: The study's directory.
        study: The study.
        settings: Each variant's settings.
        dataset: The dataset.
        scenarios: Each image's scenario tag.

    Raises:
        UserError: If `directory` holds runs with different settings or data.
    """
    shared = next(iter(settings.values()))
    seeds = range(shared.seed_everything, shared.seed_everything + study.seeds)
    runs = [
        _create_run(directory, study, variant, run_settings, seed)
        for seed in seeds
        for variant, run_settings in settings.items()
    ]
    study_identity = {"the photos and labels": compute_dataset_digest(dataset), "the scored split": study.split}
    if any(run_settings.model.masks for run_settings in settings.values()):
        study_identity["the polygons"] = _compute_polygon_digest(dataset)
    identities = [_compute_identity(run.settings) | study_identity for run in runs]
    for run, identity in zip(runs, identities, strict=True):
        if has_checkpoint(run):  # checked before any split is written again
            _require_same_identity(run, identity, directory)

    has_runs = any(directory.glob("runs/*/*/*.ckpt"))
    first_seeds = {_get_split_directory(run): run.seed for run in reversed(runs)}
    for split_directory, seed in first_seeds.items():
        if has_runs and split_files.is_split_directory(
            split_directory
        ):  # its lists remain valid if the dataset has moved
            resplit = split_files.load_split(split_directory, dataset.origins).apply_to_dataset(dataset)
        elif keeps_own_split(study, dataset):
            resplit = dataset
        else:
            resplit = _create_splits(dataset, scenarios, shared.data.split_ratios, seed)
        split_files.save_split(split_directory, resplit, seed)

    for run, identity in zip(runs, identities, strict=True):
        run.folder.mkdir(parents=True, exist_ok=True)
        identity["the split"] = compute_dataset_digest(
            split_files.load_split(_get_split_directory(run)).apply_to_dataset(dataset)
        )
        if has_checkpoint(run):
            _require_same_identity(run, identity, directory)
        else:
            files.write_json(run.folder / IDENTITY_FILE, identity, indent=2)
    return runs


def _create_run(directory: Path, study: Study, variant: str, settings: Settings, seed: int) -> StudyRun:
    split_directory = directory / "splits" / (f"seed-{seed}" if study.resplits else "shared")
    data_settings = replace(settings.data, path=str(split_directory), format=None)
    run_settings = replace(settings, seed_everything=seed, data=data_settings)
    return StudyRun(variant, seed, directory / "runs" / get_directory_name(variant) / f"seed-{seed}", run_settings)


def _compute_identity(settings: Settings) -> dict[str, Any]:
    """Return everything that determines a run's result, including a digest of each file that a setting names."""
    identity = flatten_settings(extract_recipe(settings.as_dict()))
    del identity["data.path"]  # the images have their own digest
    for section, settings_class in (("model", ModelSettings), ("data", DataSettings)):
        for key in (
            f"{section}.{name}"
            for name in list_marked_fields(settings_class, PATH) + list_marked_fields(settings_class, NAME_OR_PATH)
        ):
            if identity.get(key) and Path(identity[key]).is_absolute():
                identity[f"the files of {key}"] = _compute_files_digest(Path(identity[key]))
    return identity


def _get_split_directory(run: StudyRun) -> Path:
    return Path(str(run.settings.data.path))


def has_checkpoint(run: StudyRun) -> bool:
    return any(run.folder.glob("*.ckpt"))


def read_run_dataset(run: StudyRun) -> DetectionDataset:
    return read_dataset(_get_split_directory(run), rename=run.settings.data.rename)


def _require_same_identity(run: StudyRun, identity: dict[str, Any], directory: Path) -> None:
    stored = run.read_json(IDENTITY_FILE)
    if stored is None:
        raise UserError(f"{run.folder} has no {IDENTITY_FILE}, so its settings are unknown. Move it out of the study.")
    for key, value in identity.items():
        if stored.get(key, value) != value:  # an older directory lacks the options that later releases added
            change = f"{key} changed" if key.startswith("the ") else f"{key} was {stored[key]}, and is now {value}"
            raise UserError(
                f"{directory} holds runs with different settings or data ({run}: {change}). "
                "Give the same options and data again, or choose another --out."
            )


def _create_splits(
    dataset: DetectionDataset, scenarios: list[str], ratios: tuple[float, ...], seed: int
) -> DetectionDataset:
    tags = {image.path: tag for image, tag in zip(dataset.images, scenarios, strict=True)}
    result = split_dataset(scan_images(dataset), ratios, seed, tags)
    for warning in result.warnings:
        _logger.warning(warning, extra=TO_STDOUT)
    return result.dataset


def _compute_files_digest(path: Path) -> str:
    """Hash a weights file's bytes, or the names and sizes of a directory's images."""
    listing = sorted(
        (file.name, file.stat().st_size) for file in path.rglob("*") if file.suffix.lower() in IMAGE_SUFFIXES
    )
    return hashlib.blake2b(path.read_bytes() if path.is_file() else repr(listing).encode(), digest_size=16).hexdigest()


def _compute_polygon_digest(dataset: DetectionDataset) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for image in dataset.images:
        for rings in image.instances.polygons:
            digest.update(b"".join(ring.round(2).tobytes() for ring in rings or ()) + b";")
    return digest.hexdigest()


def compute_dataset_digest(dataset: DetectionDataset) -> str:
    """Hash a dataset's class names, splits, file names, file sizes and labels."""
    digest = hashlib.blake2b(repr(dataset.class_names).encode(), digest_size=16)
    for split, images in dataset.splits.items():
        for image in images:
            digest.update(repr((split, dataset.get_image_name(image), image.path.stat().st_size)).encode())
            digest.update(image.instances.boxes.round(2).tobytes() + image.instances.labels.tobytes())
    return digest.hexdigest()
