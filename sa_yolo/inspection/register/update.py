"""Build the register of a report from its results, its directory's previous register, and the earlier report's."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sa_yolo.core.errors import UserError
from sa_yolo.inference import records
from sa_yolo.inspection.input_files import KnownImages, find_unchanged_file
from sa_yolo.inspection.register import linking, migration
from sa_yolo.inspection.register.decisions import apply_decision_events, import_decisions
from sa_yolo.inspection.register.model import Register
from sa_yolo.inspection.register.storage import RegisterFiles, has_register, read_manual_events, read_scale_marks
from sa_yolo.inspection.register.union import RegisterUnion
from sa_yolo.inspection.registration.association import Associator
from sa_yolo.inspection.survey import Survey, SurveyImage
from sa_yolo.inspection.survey_reader import SurveyReader, find_detection_files, is_run_at_path, read_run_file


@dataclass
class SurveyInputs:
    """What determines a register's new survey.

    Args:
        results: The detections.json files.
        equipment: Classes that are not defects, in addition to those that the runs declare.
        since: The reports or results of earlier surveys.
        image_directories: Directories to search for images that were moved.
        parsed_results: The content of those of `results` that are already parsed. Building a register consumes it.
    """

    results: list[Path]
    equipment: list[str] = field(default_factory=list)
    since: list[Path] = field(default_factory=list)
    image_directories: list[Path] = field(default_factory=list)
    parsed_results: dict[Path, dict[str, Any]] = field(default_factory=dict)


class RegisterUpdater:
    """Builds a register in memory. It writes to no register but the new one of `files`.

    Args:
        files: The registers' files.
        scratch_directory: A temporary directory that outlives the report's generation.
    """

    def __init__(self, files: RegisterFiles, scratch_directory: Path) -> None:
        self._files = files
        self._scratch_directory = scratch_directory

    def load_register(self, directory: Path) -> Register | None:
        """Return the register of `directory`, or that of an earlier release's report there, or else None."""
        if has_register(directory):
            return self._files.read(directory)
        return migration.migrate_report(directory, self._files.pictures) if migration.has_report(directory) else None

    def build_register(
        self, inputs: SurveyInputs, directory: Path | None, later_files: Collection[Path] = ()
    ) -> tuple[Register, Associator]:
        """Return the register for a report of `inputs`, and the associator that has its images' features.

        Args:
            inputs: The survey.
            directory: The report's directory, or None for an earlier survey that has no report.
            later_files: The image files of the survey that follows this one, if any.
        """
        previous = self.load_register(directory) if directory else None
        result_directories = list(dict.fromkeys(path.parent for path in inputs.results))
        others = (path for path in result_directories if not directory or path != directory.resolve())
        sources = [register for register in (previous, *map(self.load_register, others)) if register]
        known_images = KnownImages(image for source in sources for image in source.current.images)
        reader = SurveyReader(directory or self._scratch_directory, known_images, inputs.image_directories, later_files)
        survey = reader.read_survey(inputs.results, inputs.parsed_results)
        survey.equipment = list(dict.fromkeys([*survey.equipment, *inputs.equipment]))
        survey.report_directory = directory and directory.resolve()
        successors = {record: image for image in survey.images for record in reader.records[image]}
        for image in survey.images:
            self._files.pictures.attach_to(image)

        union = RegisterUnion()
        earlier_registers = [self._load_earlier_register(path, inputs, survey) for path in inputs.since]
        for source in earlier_registers:
            union.add_surveys(source, source.surveys)
        for source in sources:
            union.add_surveys(source, source.surveys[:-1])
        continued = [source for source in sources if _is_continued(source.current, successors)]
        if previous and previous not in continued:  # its results were replaced, and its defects must not be
            union.add_surveys(previous, [previous.current])
            sources.remove(previous)
            earlier_registers.append(previous)
        if continued:
            _keep_survey_time(continued[0].current, survey)
        union.set_current(survey, continued[0].current.id if continued else None)
        for source in sources:
            union.absorb_current(source, successors)
        _import_late_actions(union)

        register = union.build_register()
        _restore_report_state(register, previous or (continued[0] if len(continued) == 1 else None), earlier_registers)
        _import_review_stores(register, inputs.results)
        _check_equipment(survey, inputs.equipment)
        _warn_of_later_surveys(register)
        associator = Associator(result_directories)
        _link_defects(register, sources, associator)
        return register, associator

    def _load_earlier_register(self, since: Path, inputs: SurveyInputs, survey: Survey) -> Register:
        register = self.load_register(since) if since.is_dir() else None
        own_results = since / records.JSON_FILE
        if register and not (own_results.is_file() and _is_outdated(register.current, own_results)):
            return register
        earlier_inputs = SurveyInputs(find_detection_files([since]), image_directories=inputs.image_directories)
        later_files = {image.file for image in survey.images if image.file}
        return self.build_register(earlier_inputs, None, later_files)[0]


def _is_outdated(survey: Survey, results_file: Path) -> bool:
    """Return whether `results_file` changed after the report of `survey`, as when a resumed run is killed."""
    return read_run_file(results_file).digest not in {run.digest for run in survey.runs}


def _is_continued(stored: Survey, successors: dict[SurveyImage, SurveyImage]) -> bool:
    """Return whether the new survey has every image and detection of `stored`."""
    for image in stored.images:
        if image not in successors:
            return False
        keys = {observation.key for observation in successors[image].observations}
        if any(observation.score is not None and observation.key not in keys for observation in image.observations):
            return False
    return True


def _keep_survey_time(stored: Survey, survey: Survey) -> None:
    """Keep a time that was taken from files, which copying changes, unless images were added to the survey."""
    is_migrated = not stored.association_digest  # such a survey lacks its images without findings
    if (is_migrated or len(stored.images) == len(survey.images)) and not survey.has_capture_times:
        survey.time = stored.time


def _restore_report_state(register: Register, numbered: Register | None, earlier: Sequence[Register]) -> None:
    """Copy the finding numbers of `numbered`, and the numbers and the settings of the `earlier` reports."""
    if numbered:
        register.numbers, register.earlier_numbers = dict(numbered.numbers), numbered.earlier_numbers
        register.comparison_digest, register.comparison = numbered.comparison_digest, numbered.comparison
        register.settings = numbered.settings if len(numbered.surveys) > 1 else {}
    if earlier:
        register.earlier_numbers = {key: number for source in earlier for key, number in source.numbers.items()}
    for source in earlier:
        register.settings = {key: value for key, value in source.settings.items() if value} | {
            key: value for key, value in register.settings.items() if value
        }


def _import_late_actions(union: RegisterUnion) -> None:
    """Add the `sa-yolo defects` events and the scale marks that the earlier surveys' own directories have gained."""
    *earlier_surveys, current = union.list_surveys()
    directories = {path.parent for survey in earlier_surveys for path in survey.files}
    directories |= {survey.report_directory for survey in earlier_surveys if survey.report_directory}
    for directory in sorted(directories - {current.report_directory}):
        if has_register(directory):
            union.add_events(read_manual_events(directory))
            union.add_scale_marks(read_scale_marks(directory))


def import_new_decisions(register: Register) -> None:
    """Update a stored `register` from the review stores that have not moved, without reading any image."""
    _import_review_stores(register, ())
    linking.assign_defect_ids(register)


def _import_review_stores(register: Register, results: Collection[Path]) -> None:
    """Import the decisions of `results`, which are the current survey's, and of other results that have not moved."""
    apply_decision_events(register)
    current = register.current
    for survey in register.surveys:
        for run in survey.runs:
            is_present = survey is current if run.path in results else is_run_at_path(run)
            if is_present and run.path.name == records.JSON_FILE:
                import_decisions(register, survey, run.digest, run.path.parent)
        if survey.is_watch and survey.report_directory:
            import_decisions(register, survey, None, survey.report_directory)
    for survey in register.surveys[:-1]:
        for image in survey.images:  # a late decision may be the first reason to keep a view of the image
            if not image.has_pixels and image.frame is None and any(item.decision for item in image.observations):
                image.file = find_unchanged_file(image)
    register.mark_equipment()
    names = (name for item in current.observations for name in (item.class_name, item.corrected_class))
    earlier_names = (name for survey in register.surveys for name in survey.class_names)
    current.class_names = list(dict.fromkeys([*current.class_names, *names, *earlier_names]))


def _check_equipment(survey: Survey, requested_classes: Sequence[str]) -> None:
    for name in requested_classes:
        if name not in survey.class_names:
            raise UserError(f"--equipment {name} is not one of the results' classes: {', '.join(survey.class_names)}.")


def _warn_of_later_surveys(register: Register) -> None:
    survey = register.current
    for earlier in register.surveys[:-1]:
        if survey.has_capture_times and earlier.has_capture_times and survey.time[:10] < earlier.time[:10]:
            survey.warnings.append(
                f"These images are from {survey.time[:10]}, but {earlier.name} is from {earlier.time[:10]} and is "
                "treated as earlier. Unless a camera's clock is wrong, growth and repairs are reversed: swap the two."
            )
            return


def _link_defects(register: Register, sources: Sequence[Register], associator: Associator) -> None:
    survey = register.current
    survey.association_digest = digest = linking.compute_association_digest(survey)
    stored = next((item.current for item in sources if item.current.association_digest == digest), None)
    if stored:
        linking.restore_association(stored, survey)
        linking.assign_defect_ids(register)
    else:
        linking.group_current_survey(register, associator)
    if len(register.surveys) > 1:
        linking.compare_with_earlier_surveys(register, associator)
