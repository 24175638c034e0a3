"""Prepare a dataset for a run: decode it once, resolve its splits, and exclude data leakage from evaluation."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import LabelledImage
from sa_yolo.data.curation.audit import list_dataset_warnings
from sa_yolo.data.curation.changes import describe_dataset_changes
from sa_yolo.data.curation.image_scan import ImageScan, scan_images
from sa_yolo.data.curation.leakage import ProvenanceMatch, UsageByPath, match_provenance, propagate_to_duplicates
from sa_yolo.data.curation.negatives import add_negatives, read_image_directory
from sa_yolo.data.curation.overlap_leakage import find_overlap_leaks, find_recorded_crops
from sa_yolo.data.curation.provenance import (
    USAGE_BY_SPLIT,
    ImageUsage,
    ProvenanceRecord,
    SplitRecord,
    UsageIndex,
    compute_layout_digest,
    create_split_record,
    merge_provenance,
)
from sa_yolo.data.curation.split_assignment import get_assignments
from sa_yolo.data.curation.split_resolution import (
    SplitResolution,
    has_boxes,
    resolve_recorded_splits,
    resolve_training_splits,
)
from sa_yolo.data.detection_dataset import DetectionDataset, summarize_problems
from sa_yolo.data.image_cache import ImageCache

RunPurpose = Literal["fit", "validate", "calibrate", "test"]
SplitRatios = tuple[float, float, float]

_MAX_EXAMPLE_COUNT = 3
# The minimum usage that excludes an image from a split's metrics, and its wording in messages.
_MIN_EXCLUDED_USAGE = {"val": ImageUsage.TRAINED, "test": ImageUsage.CALIBRATED}
_EXCLUDED_USAGE_TEXT = {"val": "trained on", "test": "trained, chosen or calibrated on"}
_EARLIER_SPLITS = {"val": "train", "test": "train or val"}


class PreparedDataset(NamedTuple):
    """A dataset that is prepared for one `RunPurpose`."""

    source: DetectionDataset  # the splits to use: with the negatives, and without the excluded images
    labelled: DetectionDataset  # what a run's `split` directory lists
    is_split_generated: bool  # the splits differ from the dataset's own
    leaked_images: int  # the number of images evaluated despite data leakage
    excluded_count: int  # the number of images excluded from evaluation for data leakage
    messages: list[str]
    seen: dict[str, Any]  # the provenance record for the resulting model's metadata
    split: SplitRecord  # for its checkpoint


def get_evaluation_split(purpose: str) -> str:
    return "test" if purpose == "test" else "val"


def prepare_dataset(
    source: DetectionDataset,
    cache: ImageCache,
    purpose: RunPurpose,
    provenance_records: Sequence[ProvenanceRecord] = (),
    *,
    resumes: bool = False,
    seed: int = 0,
    ratios: SplitRatios = (8, 1, 1),
    negatives: Path | None = None,
    keep_leaks: bool = False,
    keep_overlaps: bool = False,
) -> PreparedDataset:
    """Decide which images are trained on and which are evaluated.

    Args:
        source: The dataset as it was read.
        cache: The image cache, at the model's image size.
        purpose: What the images are used for.
        provenance_records: That of the resumed or evaluated model, if any, then those of initial and teacher models.
        resumes: Whether `fit` resumes the first model's run. Images that were added since then join train.
        seed: The seed for splitting a dataset that has no val split.
        ratios: The ratios of train, val and test for such a dataset.
        negatives: A directory of defect-free images.
        keep_leaks: Whether to use the dataset's splits unchanged, and to evaluate images despite data leakage.
        keep_overlaps: Whether to skip the search for crops and consecutive frames of images in earlier splits.

    Returns:
        The resolved splits, the updated provenance record, and messages for the user.

    Raises:
        UserError: If no image remains to train on or to evaluate.
    """
    is_fit = purpose == "fit"
    evaluation_split = get_evaluation_split(purpose)
    negative_images, negative_file_count = read_image_directory(negatives, "--data.negatives") if negatives else ([], 0)
    cache.evict_entries(source.images + negative_images)
    scan = scan_images(source, cache.load_image, negative_images)
    provenance = match_provenance(scan, provenance_records)

    resolution = _resolve_splits(scan, provenance, purpose, resumes, ratios, seed, keep_leaks)
    layout = compute_layout_digest(scan.dataset) if resolution.is_rearranged else None
    dataset = resolution.dataset
    scan = replace(scan, dataset=dataset)
    _require_images(dataset, purpose)
    messages = resolution.messages + _describe_problems(dataset)
    if is_fit:
        messages += list_dataset_warnings(dataset)
    if provenance_records:
        messages += describe_dataset_changes(provenance, dataset, provenance_records[0].split)
    if not is_fit:
        messages += _describe_record_limits(provenance, dataset.splits[evaluation_split])

    with_all_images = dataset
    if negatives:
        with_all_images, notes = add_negatives(
            scan, provenance.usages, None if is_fit else evaluation_split, seed, negative_file_count
        )
        messages += notes

    leaks = {(leak.image.path, leak.split) for leak in scan.find_leaks()}
    splits = dict(with_all_images.splits)
    excluded = {
        split: _find_leaked_images(dataset, split, leaks, provenance.usages)
        for split in (("val", "test") if is_fit else (evaluation_split,))
    }
    remaining = [image for image in dataset.splits[evaluation_split] if image not in excluded[evaluation_split]]
    searched = [] if keep_overlaps else remaining
    overlapping = _find_overlaps(replace(scan, dataset=with_all_images), evaluation_split, searched, provenance)
    # Training requires a val split, and a generated split is already the best that its sequences allow.
    is_required = not keep_leaks and (evaluation_split == "val" or resolution.is_split_generated)
    kept_count = len(overlapping) if is_required and len(overlapping) == len(remaining) else 0
    if kept_count:
        messages.append(_describe_kept_overlaps(evaluation_split, kept_count))
    else:
        excluded[evaluation_split] |= overlapping
    for split in excluded:
        messages += _describe_leaked_images(dataset, split, excluded[split], keep_leaks)
        if not keep_leaks:
            splits[split] = [image for image in splits[split] if image not in excluded[split]]
    if not keep_leaks and len(excluded[evaluation_split]) == len(dataset.splits[evaluation_split]):
        raise _create_empty_split_error(dataset, evaluation_split)
    usable = replace(with_all_images, splits=splits)

    if is_fit:
        record = _build_run_record(with_all_images, dataset, scan, provenance)
        record.rearranged = layout
        seen = record.to_dict()
        split_names = create_split_record(usable)
    else:
        seen = merge_provenance(provenance_records)
        split_names = provenance_records[0].split if provenance_records else {}
    if purpose == "calibrate":
        seen = _add_calibration_images(seen, usable.splits["val"], scan, provenance)

    leaked_count = len(excluded[evaluation_split]) if keep_leaks else kept_count
    excluded_count = 0 if keep_leaks else len(excluded[evaluation_split])
    return PreparedDataset(
        usable, dataset, resolution.is_split_generated, leaked_count, excluded_count, messages, seen, split_names
    )


def record_calibration_images(
    provenance_record: ProvenanceRecord, dataset: DetectionDataset, images: list[LabelledImage], cache: ImageCache
) -> dict[str, Any]:
    """Return a model's `seen` with `images` marked as calibration data, for an INT8 export."""
    scan = scan_images(replace(dataset, splits={"train": images, "val": [], "test": []}), cache.load_image)
    provenance = match_provenance(scan, [provenance_record])
    unseen = [image for image in provenance.images if provenance.usages[image.path] < ImageUsage.CALIBRATED]
    return _add_calibration_images(merge_provenance([provenance_record]), unseen, scan, provenance)


def _resolve_splits(
    scan: ImageScan,
    provenance: ProvenanceMatch,
    purpose: RunPurpose,
    resumes: bool,
    ratios: SplitRatios,
    seed: int,
    keep_leaks: bool,
) -> SplitResolution:
    usages = provenance.usages
    records = provenance.records
    is_rearranged = bool(records) and records[0].rearranged == compute_layout_digest(scan.dataset)
    if purpose != "fit":
        return resolve_recorded_splits(scan, usages, get_evaluation_split(purpose), is_rearranged and not keep_leaks)
    if resumes:
        resolution = resolve_recorded_splits(scan, usages, None, is_rearranged)
        if resolution.dataset.splits["val"]:
            return resolution
    return resolve_training_splits(scan, usages, ratios, seed, may_rearrange=not keep_leaks)


def _find_leaked_images(
    dataset: DetectionDataset, split: str, leaks: set[tuple[Path, str]], usages: UsageByPath
) -> dict[LabelledImage, str]:
    """Return the images of `split` that would inflate its metrics, each with a message template for the reason."""
    excluded = {}
    for image in dataset.splits[split]:
        if (image.path, split) in leaks:
            excluded[image] = f"The split leaks: {{count}} have a copy or near-copy in {_EARLIER_SPLITS[split]}."
        elif usages[image.path] >= _MIN_EXCLUDED_USAGE[split]:
            excluded[image] = f"The model has been {_EXCLUDED_USAGE_TEXT[split]} {{count}}, or on copies of them."
    return excluded


def _find_overlaps(
    scan: ImageScan, split: str, images: list[LabelledImage], provenance: ProvenanceMatch
) -> dict[LabelledImage, str]:
    """Return the crops and consecutive frames among `images` of `split`, each with a message template."""
    scan = replace(scan, dataset=replace(scan.dataset, splits=scan.dataset.splits | {split: images}))
    override = "(--data.keep_overlaps true disables this check)"
    crops = find_recorded_crops(scan, split, provenance.collect_signatures(_MIN_EXCLUDED_USAGE[split]))
    crop_template = f"{{count}} are crops of images that the model has been {_EXCLUDED_USAGE_TEXT[split]} {override}."
    frame_template = (
        f"The split leaks: {{count}} are crops or consecutive frames of images in {_EARLIER_SPLITS[split]} {override}."
    )
    frames = [leak.image for leak in find_overlap_leaks(scan, split)]
    return dict.fromkeys(crops, crop_template) | dict.fromkeys(frames, frame_template)


def _describe_kept_overlaps(split: str, image_count: int) -> str:
    return (
        f"The split leaks: all {image_count} {split} images are crops or consecutive frames of images in "
        f"{_EARLIER_SPLITS[split]}. They are scored because no other is left, so the scores are too high. "
        "Add images of other scenes, and keep sequences together with `sa-yolo split`."
    )


def _build_run_record(
    with_all_images: DetectionDataset, dataset: DetectionDataset, scan: ImageScan, provenance: ProvenanceMatch
) -> UsageIndex:
    """Record near-duplicates of training images as trained on, so that they match even without the originals."""
    usages = {path: USAGE_BY_SPLIT[split_name] for path, split_name in get_assignments(with_all_images).items()}
    return provenance.build_record(propagate_to_duplicates(usages, scan), own_images=dataset.images)


def _add_calibration_images(
    seen: dict[str, Any], images: list[LabelledImage], scan: ImageScan, provenance: ProvenanceMatch
) -> dict[str, Any]:
    record = UsageIndex.from_provenance(ProvenanceRecord(seen, {}))
    usages = propagate_to_duplicates({image.path: ImageUsage.CALIBRATED for image in images}, scan)
    provenance.add_images(record, ImageUsage.CALIBRATED, provenance.create_mask(usages))
    return record.to_dict()


def _require_images(dataset: DetectionDataset, purpose: RunPurpose) -> None:
    evaluation_split = get_evaluation_split(purpose)
    if purpose == "fit" and not has_boxes(dataset.splits["train"]):
        raise UserError(
            f"{dataset.display_name} has no labelled box to train on. `sa-yolo check` shows what was found."
        )
    if dataset.splits[evaluation_split]:
        return
    if purpose == "fit":
        raise UserError(
            f"The earlier model was trained on every image of {dataset.display_name} that could be in val, "
            "so none is left "
            "to choose the best epoch on. Add other images, or use a dataset's own val split unchanged with "
            "--data.keep_leaks true."
        )
    alternative = "`sa-yolo validate` scores its val split, and " if dataset.splits["val"] else ""
    raise UserError(
        f"{dataset.display_name} has no {evaluation_split} split. "
        f"{alternative}`sa-yolo split` makes one to train and test on."
    )


def _create_empty_split_error(dataset: DetectionDataset, split: str) -> UserError:
    return UserError(
        f"None of the {len(dataset.splits[split])} {split} images of {dataset.display_name} can be scored. "
        "Each has a copy, a crop or a consecutive frame "
        f"in {_EARLIER_SPLITS[split]}, or the model has been {_EXCLUDED_USAGE_TEXT[split]} it. Give other "
        "images, or train on lists from `sa-yolo split`. To score them anyway, give --data.keep_leaks true."
    )


def _describe_leaked_images(
    dataset: DetectionDataset, split: str, excluded: dict[LabelledImage, str], keep_leaks: bool
) -> list[str]:
    outcome = "They are left out of the scores"
    if keep_leaks:
        outcome = "The published protocol (--data.keep_leaks true) scores them anyway"
    messages = []
    for template in dict.fromkeys(excluded.values()):
        names = [
            dataset.get_image_name(image) for image, image_template in excluded.items() if image_template == template
        ]
        reason = template.format(count=f"{len(names)} of {len(dataset.splits[split])} {split} images")
        ending = ", ..." if len(names) > _MAX_EXAMPLE_COUNT else "."
        messages.append(f"{reason} {outcome}: {', '.join(names[:_MAX_EXAMPLE_COUNT])}{ending}")
    return messages


def _describe_record_limits(provenance: ProvenanceMatch, evaluated_images: list[LabelledImage]) -> list[str]:
    """Warn if the model's record is too incomplete to detect data leakage in `evaluated_images`."""
    if all(record.is_empty for record in provenance.records):
        return ["This model does not record its images, so give only ones that it was not trained on."]
    has_hashes = provenance.records[0].has_own_images
    if has_hashes or all(provenance.usages[image.path] for image in evaluated_images):
        return []
    return [
        "This older model identifies its images only by name and size, so give no renamed or edited copies of them."
    ]


def _describe_problems(dataset: DetectionDataset) -> list[str]:
    if not dataset.problems:
        return []
    heading = f"{len(dataset.problems)} problem(s) in the data:"
    return ["\n  ".join([heading, *summarize_problems(dataset.problems)])]
