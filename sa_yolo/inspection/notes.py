"""Warnings and provenance text for a survey's results."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sa_yolo.inspection.survey import Survey

_EXAMPLE_COUNT = 3
_OOD_WARNING = "These images are unlike the model's training images, so it may miss defects. Check them by eye."


def summarize_runs(survey: Survey, runs: list[dict[str, Any]]) -> None:
    """Set the warnings, facts and problems of `survey` from `runs`, the parsed detections.json files."""
    warnings = [run["unfamiliar_message"] or _OOD_WARNING for run in runs if run["unfamiliar"]][:1]
    warnings += _format_missing_shard_warnings(runs)
    if not all(run.get("complete", True) for run in runs):
        warnings.append("A run was interrupted or could not process every input, so some were not inspected.")
    capped_count = sum(bool(entry.get("capped")) for run in runs for entry in run["images"])
    if capped_count:
        warnings.append(
            format_detection_limit_warning(
                capped_count, min(run["settings"].get("max_detections", 300) for run in runs)
            )
        )
    gap_count = sum(len(run["gaps"]) for run in runs)
    if gap_count:
        warnings.append(format_stream_gap_warning(gap_count))
    warnings += [str(warning) for run in runs for warning in run["cautions"]]
    survey.warnings = list(dict.fromkeys(warnings))

    problems = [(str(entry["path"]), str(entry["message"])) for run in runs for entry in run["problems"]]
    survey.problems = [{"path": path, "message": message} for path, message in dict.fromkeys(problems)]
    settings = [run["settings"] for run in runs if run["settings"]]
    facts = {
        "Passed over": format_skipped_inputs(
            {entry["path"]: entry["message"] for run in runs for entry in run["skipped"]}
        ),
        "Looked at": [_format_inference_mode(run_settings) for run_settings in settings],
        "Skipped": [
            "video frames that showed nothing new" for run_settings in settings if run_settings.get("skip_frames")
        ],
        "Thresholds": [format_thresholds(run_settings["thresholds"]) for run_settings in settings],
        "Model": [run["model_name"] for run in runs],
        "Model SHA-256": [run["model"] for run in runs],
    }
    survey.facts = {name: _join_unique(values) for name, values in facts.items() if any(values)}


def format_detection_limit_warning(image_count: int, max_detections: int) -> str:
    return (
        f"{image_count:,} image(s) reached the limit of {max_detections} detections, so their "
        "lowest-scoring boxes are missing. "
        "Raise it with --max-detections."
    )


def format_stream_gap_warning(gap_count: int) -> str:
    return f"The stream was lost {gap_count} time(s). detections.json lists the gaps."


def format_thresholds(thresholds: Mapping[str, float]) -> str:
    """Format per-class thresholds, as one number if all are equal."""
    if len(set(thresholds.values())) == 1:
        return f"{max(thresholds.values()):.3f}"
    return ", ".join(f"{threshold:.3f} for {name}" for name, threshold in thresholds.items())


def format_skipped_inputs(reasons: Mapping[str, str]) -> list[str]:
    """Return one line per distinct reason, with example paths. `reasons` maps each path to its reason."""
    paths_by_reason = defaultdict(list)
    for path, reason in reasons.items():
        paths_by_reason[reason].append(path)
    return [f"{format_examples(paths)} ({reason})" for reason, paths in paths_by_reason.items()]


def format_examples(names: Sequence[str]) -> str:
    """Format the first few `names`, and the count of the remainder."""
    suffix = f" and {len(names) - _EXAMPLE_COUNT:,} more" if len(names) > _EXAMPLE_COUNT else ""
    return ", ".join(names[:_EXAMPLE_COUNT]) + suffix


def _format_missing_shard_warnings(runs: list[dict[str, Any]]) -> list[str]:
    indices_by_count = defaultdict(set)
    for run in runs:
        shard_index, shard_count = run["settings"].get("shard") or (1, 1)
        indices_by_count[shard_count].add(shard_index)
    return [
        f"The survey is incomplete: it has {len(indices)} of {shard_count} shards "
        f"({', '.join(map(str, sorted(indices)))}). "
        "Pass all shard directories to `sa-yolo report`."
        for shard_count, indices in indices_by_count.items()
        if len(indices) < shard_count
    ]


def _format_inference_mode(settings: dict[str, Any]) -> str:
    if settings.get("near"):
        return f"in tiles of {settings['tile_size']} px, only near {', '.join(map(str, settings['near']))}"
    if settings.get("tile_size"):
        return f"in tiles of {settings['tile_size']} px"
    return f"each image shrunk whole to {settings['image_size']} px" if "image_size" in settings else ""


def _join_unique(values: Iterable[str | None]) -> str:
    return "; ".join(dict.fromkeys(filter(None, values)))
