"""The inputs of a report: their stored form, and their checks against the output directory."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sa_yolo.core.errors import UserError
from sa_yolo.inference import records
from sa_yolo.inspection.asset_files import Asset, deserialize_assets, serialize_assets
from sa_yolo.inspection.priority import PriorityRules
from sa_yolo.inspection.register import migration, storage
from sa_yolo.inspection.register.model import Register
from sa_yolo.inspection.register.update import SurveyInputs
from sa_yolo.inspection.survey_reader import find_detection_files, is_run_at_path, read_run_file

_logger = logging.getLogger(__name__)


@dataclass
class ReportInputs(SurveyInputs):
    """A survey, and the options of its worklist. An option that is empty is inherited from the earlier report."""

    assets: list[Asset] = field(default_factory=list)
    priority_rules: PriorityRules | None = None
    scale_marks: list[dict[str, Any]] = field(default_factory=list)  # which are added to the register's

    @classmethod
    def from_report(cls, directory: Path, register: Register | None) -> "ReportInputs":
        """Return the inputs that regenerate the report in `directory`. Its register already has the earlier surveys."""
        if register is None:
            return cls(find_detection_files([directory]))
        inputs = cls(register.current.files, register.settings["equipment"])
        inputs.inherit_options(register.settings)
        if not inputs.results and (directory / records.JSON_FILE).is_file():
            inputs.results = find_detection_files([directory])
        return inputs

    def inherit_options(self, settings: dict[str, Any]) -> None:
        """Fill the empty options of the worklist from a register's `settings`."""
        self.assets = self.assets or deserialize_assets(settings.get("assets", ()))
        if self.priority_rules is None and settings.get("priority"):
            self.priority_rules = PriorityRules(**settings["priority"])

    def has_results(self, directory: Path, register: Register) -> bool:
        """Return whether the results of `register` are at their paths. Those in `directory` may have been resumed."""
        return bool(self.results) and all(
            path.is_file() and (path.parent == directory.resolve() or read_run_file(path) in register.current.runs)
            for path in self.results
        )

    def serialize_settings(self) -> dict[str, Any]:
        return {
            "equipment": self.equipment,
            "assets": serialize_assets(self.assets),
            "priority": self.priority_rules and self.priority_rules._asdict(),
        }


def find_earlier_surveys(since: Sequence[Path], directory: Path | None) -> list[Path]:
    """Validate `since` for the output `directory`, and return it with the neighbouring reports of its results.

    Such a report may have earlier surveys and decisions that the results' own directory lacks.
    """
    earlier: list[Path] = []
    for path in since:
        if directory and directory.resolve() == (path.parent if path.is_file() else path).resolve():
            raise UserError(
                f"--out {directory} is the earlier survey's directory, whose report would be lost. Choose another."
            )
        has_report = storage.has_register(path) or migration.has_report(path)
        if not has_report or (path / records.JSON_FILE).is_file():
            earlier += _find_reports_of(find_detection_files([path]), path, directory)
        earlier.append(path)
    return list({path.resolve(): path for path in earlier}.values())


def _find_reports_of(results: list[Path], since: Path, output_directory: Path | None) -> Iterator[Path]:
    runs = set(map(read_run_file, results))
    excluded = {since.resolve(), *(path.parent for path in results), output_directory and output_directory.resolve()}
    parents = [(since.parent if since.is_file() else since).resolve().parent, Path("runs")]
    parents += [output_directory.resolve().parent] if output_directory else []
    for candidate in sorted(
        {path.parent.resolve() for parent in parents for path in parent.glob(f"*/{storage.FILE_NAME}")} - excluded
    ):
        with suppress(UserError):  # an unrelated report may be unreadable
            if runs.intersection(storage.read_current_survey(candidate).runs):
                _logger.info("%s is a report of %s, so it is carried forward too.", candidate, since)
                yield candidate


def check_report_directory(directory: Path | None, inputs: ReportInputs) -> bool:
    """Return whether `directory` has these results or their report. Raise UserError if it has those of others."""
    for image_directory in inputs.image_directories:
        if not image_directory.is_dir():
            raise UserError(f"--images {image_directory} is not a directory. Give the one that contains the images.")
    if directory is None:
        return False
    detections_path = (directory / records.JSON_FILE).resolve()
    if detections_path.exists():
        if detections_path not in inputs.results:
            raise UserError(f"{directory} contains other results, whose report would be lost. Choose another --out.")
        return True
    if storage.has_register(directory):
        runs = storage.read_current_survey(directory).runs
        digests = {read_run_file(path).digest for path in inputs.results}
        is_same = any(run.path in inputs.results or (run.digest in digests and not is_run_at_path(run)) for run in runs)
    elif migration.has_report(directory):
        is_same = not set(migration.read_settings(directory)["results"]).isdisjoint(inputs.results)
    else:
        return False
    if not is_same:
        raise UserError(
            f"{directory} contains a report of other results, which would be lost. Choose another --out, and pass "
            f"--since {directory} to carry its defects forward."
        )
    return True


def find_input_directories(inputs: ReportInputs) -> list[Path]:
    """Return the directories of the input images, which the report must not write to. Fill `parsed_results`."""
    directories = set(inputs.image_directories)
    for path in inputs.results:
        run = inputs.parsed_results[path] = records.read_detections(path)
        paths = [entry.get("path") for entry in run["images"] if isinstance(entry, dict)]
        path_by_directory = {os.path.dirname(name): name for name in paths if isinstance(name, str)}
        resolved_paths = (
            records.resolve_input_path(path, run["paths_from"], name) for name in path_by_directory.values()
        )
        directories |= {file.parent for file in resolved_paths if file}
    return sorted(directories)
