"""Run a study: train and evaluate its runs, measure their cost, and write the report."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning import Callback

from sa_yolo.config.registry import bind_registrations
from sa_yolo.config.settings import Paths, Settings, ensure_list
from sa_yolo.config.shipped import STUDY_DIRECTORY, find_config
from sa_yolo.core.errors import UserError
from sa_yolo.core.logs import TO_STDOUT, log_to_console
from sa_yolo.data.curation.tags import FROM_DIRECTORIES, read_tags
from sa_yolo.io import files
from sa_yolo.studies import cost, scheduling, training
from sa_yolo.studies.definition import Study, read_study
from sa_yolo.studies.directory import StudyRun, open_study_directory, plan_runs, read_stored_defaults
from sa_yolo.studies.reporting import write_study_report
from sa_yolo.studies.results import collect_results
from sa_yolo.studies.variants import resolve_variant_settings
from sa_yolo.training.data_setup import read_configured_dataset

_DEFAULT_SCENE_COUNT = 40  # synthetic scenes for a study that only measures cost and has no dataset
RunFailure = tuple[StudyRun, str]

_logger = logging.getLogger(__name__)


@log_to_console()
def run_study(
    study: Study | str | os.PathLike[str],
    data: Paths | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    configs: Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
    scale: str | None = None,
    scenarios: str = FROM_DIRECTORIES,
    jobs: int | None = None,
    callbacks: Sequence[Callback] = (),
) -> list[StudyRun]:
    """Train and evaluate every variant and seed, and write the tables and plots, as `sa-yolo study` does.

    The same call with the same `out` resumes the study. Runs execute in spawned processes, so a script must make this
    call under `if __name__ == "__main__":`. Progress and the tables are logged to the console.

    Args:
        study: A shipped study's name, a study file, or a `Study`.
        data: The path of the dataset, or several paths.
        out: The output directory to write or to resume; by default a new one under runs/.
        configs: Recipes that replace the study's own.
        options: Settings for every run, by their dotted keys, such as `{"trainer.max_epochs": 30}`.
        scale: n, s, m, l or x, for every YOLO that has scales.
        scenarios: The source of the images' scenario tags: `folders`, FILE.csv or FILE.csv:COLUMN.
        jobs: The number of concurrent runs; by default one for each GPU.
        callbacks: Lightning callbacks for each run's training. They must be picklable.

    Returns:
        Every run, ordered by seed and then by variant.

    Raises:
        UserError: If any run failed, after all the others have finished and are reported.
    """
    if not isinstance(study, Study):
        study = read_study(find_config(os.fspath(study), STUDY_DIRECTORY, "The study"))
    directory = None if out is None else Path(out)
    options = dict(options or {})
    if data:
        options["data.path"] = [os.fspath(path) for path in ensure_list(data)]
    recipe, settings = resolve_variant_settings(study, configs, options, scale, read_stored_defaults(directory))
    settings = {variant: _select_data_source(study, variant_config) for variant, variant_config in settings.items()}
    dataset = read_configured_dataset(next(iter(settings.values())).data)
    tags = read_tags(dataset, scenarios, "scenario")
    if "scenarios" in study.columns and not any(tags):
        _logger.warning(
            "No image has a scenario, so all count as one. Use subdirectories, or give --scenarios FILE.csv.",
            extra=TO_STDOUT,
        )

    directory = directory or files.create_run_directory("study")
    with open_study_directory(directory, study):
        runs = [_set_wandb_names(run, directory) for run in plan_runs(directory, study, settings, dataset, tags)]
        failures = _train_and_measure(study, runs, directory, jobs, callbacks)
        results = collect_results(
            study, [run for run in runs if training.is_run_complete(run)], failures, dataset, tags
        )
        if results.runs:
            write_study_report(directory, results, recipe, dataset, tags)
    if failures:
        causes = "".join(f"\n  {run}: {cause} (see {run.folder / scheduling.LOG_FILE})" for run, cause in failures)
        raise UserError(f"{len(failures)} of {len(runs)} runs failed. The same command tries them again.{causes}")
    return runs


def _select_data_source(study: Study, settings: Settings) -> Settings:
    """Return `settings` with exactly one of `data.path` and `data.synthetic_scenes` set."""
    data = settings.data
    if data.path is None and not data.synthetic_scenes and study.trains:
        raise UserError("Give --data, the directory of labelled images.")
    scene_count = None if data.path else data.synthetic_scenes or _DEFAULT_SCENE_COUNT
    return replace(settings, data=replace(data, synthetic_scenes=scene_count))


def _set_wandb_names(run: StudyRun, directory: Path) -> StudyRun:
    wandb = run.settings.wandb
    wandb = replace(wandb, group=wandb.group or directory.resolve().name, name=str(run), variant=run.variant)
    return replace(run, settings=replace(run.settings, wandb=wandb))


def _train_and_measure(
    study: Study, runs: list[StudyRun], directory: Path, jobs: int | None, callbacks: Sequence[Callback]
) -> list[RunFailure]:
    uses_gpus = cost.get_run_device(runs[0]).type == "cuda"
    pending = [run for run in runs if not training.is_run_complete(run)]
    status = f"{len(runs)} runs, of which {len(runs) - len(pending)} are done already, in {directory}"
    _logger.info("%s\n%s", study.title, status, extra=TO_STDOUT)
    train = partial(training.complete_run, study, callbacks)
    failures = _execute_and_log("Finished", train, pending, scheduling.create_worker_environments(jobs, uses_gpus))
    if cost.get_cost_columns(study):  # one run at a time, so that none slows another
        unmeasured = [run for run in runs if training.is_run_complete(run) and not cost.is_measured(study, run)]
        failures += _execute_and_log(
            "Measured",
            partial(cost.measure_cost, study),
            unmeasured,
            scheduling.create_worker_environments(1, uses_gpus),
        )
    return failures


def _execute_and_log(
    verb: str, task: Callable[[StudyRun], None], runs: list[StudyRun], environments: list[dict[str, str]]
) -> list[RunFailure]:
    task = bind_registrations(task, [run.settings.model.build_spec() for run in runs])
    failures = []
    try:
        for completed_count, (run, cause) in enumerate(scheduling.execute_runs(task, runs, environments), 1):
            _logger.info(
                "%s %d of %d: %s", "Failed" if cause else verb, completed_count, len(runs), run, extra=TO_STDOUT
            )
            if cause:
                failures.append((run, cause))
    except KeyboardInterrupt:
        _logger.warning("Stopped. The same command, with this directory as --out, resumes the study.")
        raise
    return failures
