"""Resolve each labelled image's split from the dataset's own splits and from the provenance of earlier models."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sa_yolo.core.instances import LabelledImage
from sa_yolo.data.curation.image_scan import ImageScan
from sa_yolo.data.curation.leakage import UsageByPath, propagate_to_duplicates
from sa_yolo.data.curation.provenance import SPLIT_BY_USAGE, USAGE_BY_SPLIT, ImageUsage
from sa_yolo.data.curation.split_assignment import (
    SplitByPath,
    apply_assignments,
    assign_splits,
    get_assignments,
    read_scenarios,
)
from sa_yolo.data.detection_dataset import SPLITS, DetectionDataset


class SplitResolution(NamedTuple):
    dataset: DetectionDataset
    messages: list[str]
    is_split_generated: bool = False
    is_rearranged: bool = False  # images were moved between the dataset's own splits


def resolve_training_splits(
    scan: ImageScan, usages: UsageByPath, ratios: Sequence[float], seed: int, may_rearrange: bool = True
) -> SplitResolution:
    """Resolve the splits of a new run. The images of its initial and teacher models keep their splits.

    Args:
        scan: The scanned dataset.
        usages: How those models used each image.
        ratios: The ratios of train, val and test, for a dataset that has no val split.
        seed: The seed for splitting such a dataset.
        may_rearrange: Whether images may move between the dataset's own splits.
    """
    # An image that was used only for calibration may still join train or val.
    inherited = {
        path: SPLIT_BY_USAGE[usage]
        for path, usage in usages.items()
        if usage not in (ImageUsage.NONE, ImageUsage.CALIBRATED)
    }
    resolution = _resolve_with_inherited(inherited, scan, usages, ratios, seed, may_rearrange)
    messages = resolution.messages
    if inherited and not (resolution.dataset.splits["val"] and has_boxes(resolution.dataset.splits["train"])):
        trained = {path: split_name for path, split_name in inherited.items() if split_name == "train"}
        resolution = _resolve_with_inherited(trained, scan, usages, ratios, seed, may_rearrange)
        note = "Keeping the earlier model's val and test images in their splits would leave train or val empty."
        messages = [note, *resolution.messages]
    return resolution._replace(messages=messages + _describe_untrained_parts(scan, resolution.dataset, usages))


def has_boxes(images: Sequence[LabelledImage]) -> bool:
    return any(not image.instances.ignored.all() for image in images)


def _resolve_with_inherited(
    inherited: SplitByPath,
    scan: ImageScan,
    usages: UsageByPath,
    ratios: Sequence[float],
    seed: int,
    may_rearrange: bool,
) -> SplitResolution:
    """Apply the `inherited` assignments, and split the images that have none."""
    source = scan.dataset
    original = get_assignments(source)
    without_val = {image.path for part in _list_parts_without_val(source) for image in part}
    unsplit = [image for image in source.splits["train"] if image.path in without_val]
    assignments = {image.path: inherited[image.path] for image in unsplit if image.path in inherited}
    moves = {
        path: inherited[path]
        for path in original
        if path in inherited and path not in assignments and inherited[path] != original[path]
    }
    if not may_rearrange:
        moves = {}
    if not unsplit and not moves:
        return SplitResolution(source, [])

    is_partly_split = False
    if moves:
        summary = f"{len(moves)} image(s) were moved to the splits that the earlier model had them in. In total"
    elif assignments:
        summary = "The earlier model's images keep their splits, and any new ones were split. In total"
    elif source.splits["val"]:
        summary = f"The {len(unsplit)} unsplit images of the datasets that have no val split were split"
        is_partly_split = True
    else:
        summary = "This dataset has no val split, so it was split with duplicates and sequences kept together"

    assignments |= moves
    notes = []
    if unsplit:
        has_test = any(image.path in without_val for image in source.splits["test"])
        has_few_groups = len({scan.duplicate_groups[image.path] for image in unsplit}) < len(SPLITS)
        if has_test or has_few_groups:
            ratios = (*ratios[:2], 0)
        fixed_assignments = {
            path: split_name for path, split_name in original.items() if path not in without_val
        } | assignments
        result = assign_splits(
            scan, unsplit, ratios, seed, fixed_assignments=fixed_assignments, scenarios=read_scenarios(source)
        )
        notes = result.messages
        for path, split_name in result.assignments.items():
            is_untestable = split_name == "test" and usages[path] > ImageUsage.HELD_OUT
            assignments[path] = "train" if is_untestable else split_name
    if moves:
        # The splits change anyway, so also remove their data leakage. A resumed run then finds the same splits.
        assigned_usages = {path: USAGE_BY_SPLIT[split_name] for path, split_name in (original | assignments).items()}
        assignments = {
            path: SPLIT_BY_USAGE[usage]
            for path, usage in propagate_to_duplicates(assigned_usages, scan).items()
            if path in original
        }

    dataset = apply_assignments(source, assignments)
    assigned = get_assignments(dataset)
    counts = _format_split_counts(assigned.values())
    if is_partly_split:
        counts = f"{_format_split_counts(assigned[image.path] for image in unsplit)}. In total: {counts}"
    return SplitResolution(
        dataset, [f"{summary}: {counts}.", *notes], is_split_generated=True, is_rearranged=bool(moves)
    )


def _format_split_counts(split_names: Iterable[str]) -> str:
    counts = Counter(split_names)
    return ", ".join(f"{counts[split]} {split}" for split in SPLITS)


def _describe_untrained_parts(scan: ImageScan, resolved: DetectionDataset, usages: UsageByPath) -> list[str]:
    """Return a warning for each joined dataset that was provided for training and has no image left in train."""
    original, assigned = get_assignments(scan.dataset), get_assignments(resolved)
    messages = []
    for part in resolved.parts:
        paths = part.paths & assigned.keys()
        # A reviewed directory has no splits of its own, so only another dataset can have held its images out.
        is_for_training = part.format == "review" or any(original[path] == "train" for path in paths)
        if not paths or not is_for_training or any(assigned[path] == "train" for path in paths):
            continue
        counts = _format_split_counts(assigned[path] for path in paths)
        message = f"None of the {len(paths)} image(s) of {part.name} is trained on: {counts}."
        if held_out_count := sum(usages[path] in (ImageUsage.CHOSEN, ImageUsage.HELD_OUT) for path in paths):
            message += f" The earlier model had {held_out_count} of them, or copies of them, in val or test."
        messages.append(f"{message} Add images that val and test do not contain.")
    return messages


def resolve_recorded_splits(
    scan: ImageScan, usages: UsageByPath, evaluation_split: str | None, is_rearranged: bool
) -> SplitResolution:
    """Restore a model's recorded splits, to evaluate it or to resume its run.

    Args:
        scan: The scanned dataset.
        usages: How the model used each image.
        evaluation_split: The split to evaluate, or None to resume.
        is_rearranged: Whether the model's run moved images between this same dataset's own splits.
    """
    source = scan.dataset
    original = get_assignments(source)
    recorded = {path: SPLIT_BY_USAGE[usages[path]] for path in original if usages[path]}
    assignments: SplitByPath = dict(recorded) if is_rearranged else {}
    is_split_generated = is_rearranged
    messages = ["The splits are those that the model's run made of this dataset."] if is_rearranged else []

    for part in _list_parts_without_val(source):
        unsplit = [image.path for image in part if original[image.path] == "train"]
        has_test = len(unsplit) < len(part)
        known = {path: recorded[path] for path in unsplit if path in recorded}
        is_recorded_dataset = len(known) > len(unsplit) / 2 and (has_test or evaluation_split in known.values())
        if evaluation_split is None or is_recorded_dataset:
            assignments |= known
            is_split_generated = True
            messages.append("This dataset has no val split of its own, so the model's split of it is used.")
            if len(known) < len(unsplit):
                messages.append(f"{len(unsplit) - len(known)} image(s) that were added since count as train.")
        elif not has_test:
            assignments |= dict.fromkeys(unsplit, evaluation_split)
            messages.append("This dataset has no splits, so every image that the model has not seen is scored.")
            if evaluation_split == "val" and len(known) < len(unsplit):  # calibration would consume the test images
                assignments |= {path: split_name for path, split_name in known.items() if split_name == "test"}
    dataset = apply_assignments(source, assignments) if assignments else source
    return SplitResolution(dataset, list(dict.fromkeys(messages)), is_split_generated, is_rearranged)


def _list_parts_without_val(source: DetectionDataset) -> list[list[LabelledImage]]:
    """Return the images of each joined dataset, or of the single dataset, that has no val split."""
    if not source.parts:
        return [] if source.splits["val"] else [source.images]
    parts = [part for part in source.parts if not part.has_val_split]
    return [[image for image in source.images if image.path in part.paths] for part in parts]
