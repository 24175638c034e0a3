"""A study's report: its tables and their notes, its plots and image comparisons, and its W&B run."""

import logging
from dataclasses import replace
from pathlib import Path

from sa_yolo.core.logs import TO_STDOUT
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.evaluation.scores import LEAKAGE_NOTE
from sa_yolo.io.tables import format_text_table
from sa_yolo.models.checkpoint import read_checkpoint
from sa_yolo.studies import image_comparison, plots, tables
from sa_yolo.studies.directory import keeps_own_split, read_run_dataset
from sa_yolo.studies.results import StudyResults
from sa_yolo.training.recorder import BEST_CHECKPOINT
from sa_yolo.training.wandb_logging import log_study

_logger = logging.getLogger(__name__)


def write_study_report(
    directory: Path, results: StudyResults, recipe: str, dataset: DetectionDataset, scenarios: list[str]
) -> None:
    """Write the tables and plots to `directory`, log the tables, and send them to W&B if it is configured.

    Args:
        directory: The study's directory.
        results: The results, with at least one finished run.
        recipe: The description of the recipe, from `resolve_variant_settings`.
        dataset: The dataset.
        scenarios: Each image's scenario tag.
    """
    for run, metrics in results.runs:
        metrics["architecture"] = metrics.get("architecture") or read_checkpoint(run.folder / BEST_CHECKPOINT).spec.name
    if any(metrics.get("keep_leaks") for _, metrics in results.runs):
        recipe = f"{recipe}; {LEAKAGE_NOTE}"  # every table and plot names the recipe
    notes = _list_notes(results, recipe, dataset)
    written_tables = tables.write_study_tables(directory, results, recipe, notes)
    sections = [f"\n{table.caption}\n{format_text_table(table.rows)}" for table in written_tables]
    _logger.info("\n".join(["", *notes, *sections]), extra=TO_STDOUT)
    plots.write_study_plots(directory, results)
    if results.study.pictures:
        image_comparison.write_image_comparisons(directory, results, dataset, scenarios)
    wandb = results.runs[0][0].settings.wandb
    if wandb.project:
        table_run = replace(wandb, name=f"{results.study.name} table", variant=None)
        log_study(table_run, directory, tables.build_variant_rows(results, recipe))
    _logger.info("\nThe tables and plots are in %s", directory, extra=TO_STDOUT)


def _list_notes(results: StudyResults, recipe: str, dataset: DetectionDataset) -> list[str]:
    study = results.study
    seeds = sorted({run.seed for run, _ in results.runs})
    models = {run.variant: metrics["architecture"] for run, metrics in results.runs}
    notes = [f"Recipe: {recipe}.", f"Models: {'; '.join(f'{name} is {arch}' for name, arch in models.items())}."]
    if study.trains:
        notes.append(f"{_describe_data(results, dataset)} Seeds: {', '.join(map(str, seeds))}.")
        notes += _list_leakage_notes(results)
    else:
        notes.append("The weights are untrained, and each run is one more measurement.")
    _, first_metrics = results.runs[0]
    if "runtime" in first_metrics:
        notes.append(f"Times are for each {first_metrics['frame']} frame, in {first_metrics['runtime']}.")
    if len(study.variants) > 1 and len(seeds) > 1:
        notes.append("Intervals cover the variation between seeds only, and one in twenty excludes 0 by chance.")
    elif len(study.variants) > 1:
        notes.append("With one seed there is no interval, and any difference may be noise.")
    return notes + [f"Failed, and left out: {run} ({cause})." for run, cause in results.failures]


def _describe_data(results: StudyResults, dataset: DetectionDataset) -> str:
    study = results.study
    run, _ = results.runs[0]
    if keeps_own_split(study, dataset):
        origin = "its own split"
    else:
        origin = "split anew for each seed" if study.resplits else "split by the study"
    source = "synthetic scenes" if run.settings.data.synthetic_scenes else dataset.root.name
    sizes = ", ".join(f"{len(images)} {split}" for split, images in read_run_dataset(run).splits.items())
    return f"Data: {source}, {origin} ({sizes} images). Scores are on {study.split}, at the best epoch on val."


def _list_leakage_notes(results: StudyResults) -> list[str]:
    excluded_count = max(metrics["left_out_images"] for _, metrics in results.runs)
    leaked_count = max(metrics["leaked_images"] for _, metrics in results.runs)
    notes = []
    if excluded_count:
        notes.append(f"{excluded_count} image(s) were excluded, because the models have seen them or near-duplicates.")
    if leaked_count:
        notes.append(
            f"Data leakage: {leaked_count} scored images have a near-duplicate in training, which inflates scores."
        )
    return notes
