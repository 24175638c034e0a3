"""`sa-yolo report`: build findings and their report from detections, without a model or torch."""

import os
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import date
from pathlib import Path

from sa_yolo.core.errors import UserError
from sa_yolo.inference import records
from sa_yolo.inspection.asset_files import read_assets
from sa_yolo.inspection.notes import format_examples
from sa_yolo.inspection.priority import read_priority_rules
from sa_yolo.inspection.register import cameras, migration, scales, storage
from sa_yolo.inspection.register.actions import DefectAction
from sa_yolo.inspection.register.model import Register
from sa_yolo.inspection.register.state import derive_states
from sa_yolo.inspection.register.storage import RegisterFiles
from sa_yolo.inspection.register.update import RegisterUpdater, import_new_decisions
from sa_yolo.inspection.registration.association import Associator
from sa_yolo.inspection.stage_progress import ProgressCallback, forward_progress
from sa_yolo.inspection.survey import Finding, ReviewStatus, Survey
from sa_yolo.inspection.survey_reader import find_detection_files
from sa_yolo.inspection.worklist import Worklist, build_worklist
from sa_yolo.io import files
from sa_yolo.reports import crops, maps, page, tables
from sa_yolo.reports.inputs import ReportInputs, check_report_directory, find_earlier_surveys, find_input_directories
from sa_yolo.reports.staging import stage_report
from sa_yolo.system.process import get_login_name

_DERIVED_FILE_NAMES = (page.FILE_NAME, *tables.FILE_NAMES, *maps.FILE_NAMES, migration.FILE_NAME)
FILE_NAMES = (*_DERIVED_FILE_NAMES, storage.FILE_NAME, crops.CROPS_DIRECTORY, crops.VIEWS_DIRECTORY)
_LOCK_TIMEOUT_SECONDS = 600  # how long an update of an existing report waits for another

_PathLike = str | os.PathLike[str]


def report(
    results: _PathLike | Sequence[_PathLike],
    out: _PathLike | None = None,
    *,
    assets: _PathLike | None = None,
    asset_columns: Mapping[str, str] | None = None,
    asset_crs: str | None = None,
    since: _PathLike | Sequence[_PathLike] | None = None,
    equipment: Sequence[str] = (),
    images: _PathLike | Sequence[_PathLike] = (),
    priority: _PathLike | None = None,
    scale: _PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> tuple[Path, Worklist]:
    """Merge the detections of one or more runs into findings, and write their report.

    Args:
        results: detections.json files, or their directories, or one output directory of `watch`.
        out: The output directory; by default a new one under runs/. A report of the same results is replaced.
            That of `watch` is by default written to its own directory.
        assets: A table or a GIS file of towers or bays.
        asset_columns: The column of `assets` for each field, such as `{"name": "Pole ID"}`; by default detected.
        asset_crs: The coordinate system of `assets`, such as "EPSG:27700"; by default the file's own, or WGS 84.
        since: Earlier reports or results, whose defects and decisions are carried forward.
        equipment: Classes that are not defects, in addition to those that the model declares.
        images: Directories to search for images that were moved.
        priority: A YAML file that changes the order of the worklist.
        scale: A YAML file with four points of known spacing in an image of each fixed view.
        progress: A callback that receives each stage's description, completed step count and total step count.

    Returns:
        The output directory and the report's worklist.

    Example:
        >>> directory, worklist = sa_yolo.report("found/", "report/", assets="towers.csv")  # doctest: +SKIP
        >>> [(finding.asset, finding.class_name) for finding in worklist.findings]  # doctest: +SKIP
        [('Tower 17', 'broken')]
    """
    paths = _list_paths(results)
    watch_directory = _select_watch_directory(paths, has_earlier_surveys=bool(since))
    inputs = ReportInputs([] if watch_directory else find_detection_files(paths), list(equipment))
    inputs.image_directories = _list_paths(images)
    inputs.priority_rules = None if priority is None else read_priority_rules(Path(priority).expanduser())
    inputs.scale_marks = [] if scale is None else scales.serialize_scale_file(Path(scale).expanduser())
    if assets is not None:
        inputs.assets = read_assets(Path(assets).expanduser(), asset_columns, asset_crs)
    elif asset_columns or asset_crs:
        raise UserError("--asset-columns and --asset-crs require --assets.")
    directory = None if out is None else Path(out).expanduser()
    if watch_directory:
        with forward_progress(progress):
            directory = directory or watch_directory
            return directory, _write_watch_report(directory, watch_directory, inputs)
    inputs.since = find_earlier_surveys(_list_paths(() if since is None else since), directory)
    is_replacement = check_report_directory(directory, inputs)
    with (
        files.lock_output_directory(
            directory, "report", () if is_replacement else FILE_NAMES, find_input_directories(inputs)
        ) as locked_directory,
        forward_progress(progress),
    ):
        return locked_directory, write_report(locked_directory, inputs)


def update_defects(
    directory: _PathLike,
    defect_ids: str | Sequence[str],
    status: ReviewStatus | None = None,
    *,
    severity: str | None = None,
    note: str = "",
    merge: bool = False,
    split: Sequence[str] = (),
    repair_date: date | None = None,
    reviewer: str | None = None,
) -> Worklist:
    """Record a decision on defects in a report's register, and regenerate the report.

    Args:
        directory: An output directory of `report` or `predict`.
        defect_ids: Values of the `defect_id` column, current or former.
        status: "repaired" and "rejected" close the defects, "accepted" confirms them, and "unchecked" reopens them.
        severity: "low", "medium" or "high".
        note: Text to add to their notes.
        merge: Whether to merge the defects into the oldest one.
        split: The image sources or the former ids that belong to another defect.
        repair_date: The day of the repair. An image from before it does not reopen the defects.
        reviewer: The name to record; by default the login name.

    Example:
        >>> sa_yolo.update_defects("report/", "K73M-9QXA", "repaired", note="Order 4711")  # doctest: +SKIP
    """
    ids = [defect_ids] if isinstance(defect_ids, str) else defect_ids
    action = DefectAction(ids, reviewer or get_login_name(), status, severity, note, merge, split, repair_date)
    return refresh_report(require_report(directory), action)


def require_report(directory: _PathLike) -> Path:
    path = Path(directory).expanduser()
    if not (storage.has_register(path) or migration.has_report(path)):
        raise UserError(
            f"{path} has no {storage.FILE_NAME}. Give an output directory of `sa-yolo report` or `predict`."
        )
    return path


def read_defects(directory: Path) -> tuple[Register, list[Finding]]:
    """Return the register of the report in `directory`, and its findings by priority. Nothing is written there."""
    with tempfile.TemporaryDirectory() as name, closing(RegisterFiles(Path(name))) as register_files:
        source = cameras.find_watch_directory(directory) or directory
        register = RegisterUpdater(register_files, Path(name)).load_register(source)
        assert register is not None
        import_new_decisions(register)
        inputs = ReportInputs.from_report(directory, register)
        states = derive_states(register).values()
        if register.current.is_watch:  # a report does not update the rows of its images
            scales.link_marked_views(register, states, Associator())
        worklist = build_worklist(register, states, inputs.assets, inputs.priority_rules)
        return register, worklist.listed_findings


def write_report(directory: Path, inputs: ReportInputs) -> Worklist:
    """Build a complete report in `directory`, which the caller must have locked."""
    with _open_staged_register(directory) as (staging_directory, register_files, updater):
        register, associator = updater.build_register(inputs, directory)
        inputs.inherit_options(register.settings)
        return _write_outputs(directory, staging_directory, register_files, register, associator, inputs)


def refresh_report(directory: Path, action: DefectAction | None = None) -> Worklist:
    """Regenerate the report in `directory` with the latest review decisions, and with `action`.

    If its results are gone, the register alone is used.

    Example:
        >>> refresh_report(Path("found"))  # doctest: +SKIP
    """
    if watch_directory := cameras.find_watch_directory(directory):
        return _write_watch_report(directory, watch_directory, ReportInputs([]), action)
    with (
        files.lock_output_directory(directory, "report", timeout=_LOCK_TIMEOUT_SECONDS),
        _open_staged_register(directory) as (staging_directory, register_files, updater),
    ):
        stored = updater.load_register(directory)
        inputs = ReportInputs.from_report(directory, stored)
        if stored and not inputs.has_results(directory, stored):
            register, associator = stored, Associator()
            import_new_decisions(register)
        else:
            register, associator = updater.build_register(inputs, directory)
        if action:
            action.apply(register)
        return _write_outputs(directory, staging_directory, register_files, register, associator, inputs)


def remove_interim_report(directory: Path) -> None:
    """Delete the report of a stopped run. Its register stays if it has earlier surveys or anyone's decisions."""
    for name in _DERIVED_FILE_NAMES:
        (directory / name).unlink(missing_ok=True)
    if storage.has_register(directory):
        register = storage.read_register(directory)
        if len(register.surveys) == 1 and not any(event.who for event in register.events):
            (directory / storage.FILE_NAME).unlink()


def _select_watch_directory(results: list[Path], has_earlier_surveys: bool) -> Path | None:
    watch_directory = next(filter(cameras.is_watch_directory, results), None)
    if watch_directory and (len(results) > 1 or has_earlier_surveys):
        raise UserError(
            f"{watch_directory} is an output directory of `watch`, which is reported alone. To compare it with a "
            f"survey, report that survey with --since {watch_directory}."
        )
    return watch_directory


def _write_watch_report(
    directory: Path, watch_directory: Path, inputs: ReportInputs, action: DefectAction | None = None
) -> Worklist:
    """Write the report of `watch_directory` to `directory`. Decisions are always appended to the former's register."""
    own_directory = cameras.find_watch_directory(directory)
    is_replacement = own_directory is not None and own_directory.samefile(watch_directory)
    with ExitStack() as stack:
        stack.enter_context(files.lock_output_directory(watch_directory, "report", timeout=_LOCK_TIMEOUT_SECONDS))
        if directory.resolve() != watch_directory.resolve():
            protected_names = () if is_replacement else (*FILE_NAMES, records.JSON_FILE)
            stack.enter_context(files.lock_output_directory(directory, "report", protected_names))
        staging_directory, register_files, _ = stack.enter_context(_open_staged_register(directory))
        register = register_files.read(watch_directory)
        with cameras.append_new_facts(watch_directory, register):
            inputs.equipment = inputs.equipment or register.settings["equipment"]
            inputs.inherit_options(register.settings)
            register.current.equipment = list(dict.fromkeys([*register.current.equipment, *inputs.equipment]))
            import_new_decisions(register)
            if action:
                action.apply(register)
            return _write_outputs(directory, staging_directory, register_files, register, Associator(), inputs)


@contextmanager
def _open_staged_register(directory: Path) -> Iterator[tuple[Path, RegisterFiles, RegisterUpdater]]:
    with stage_report(directory) as staging_directory, closing(RegisterFiles(staging_directory)) as register_files:
        try:
            yield staging_directory, register_files, RegisterUpdater(register_files, staging_directory)
        except sqlite3.OperationalError as error:
            raise UserError(f"Cannot write to {directory} ({error}). Free disk space, or change --out.") from None


def _write_outputs(
    directory: Path,
    staging_directory: Path,
    register_files: RegisterFiles,
    register: Register,
    associator: Associator,
    inputs: ReportInputs,
) -> Worklist:
    survey = register.current
    _check_inputs_not_overwritten(directory, survey)
    states = derive_states(register).values()
    scales.add_scale_marks(register, inputs.scale_marks)
    scales.link_marked_views(register, states, associator)
    worklist = build_worklist(register, states, inputs.assets, inputs.priority_rules)
    unreadable = crops.store_pictures(register_files.pictures, states, worklist, associator)
    register.settings = inputs.serialize_settings()
    register_files.write(register, directory)

    survey.warnings += worklist.assets.warnings
    if unreadable:
        survey.warnings.append(f"{len(unreadable):,} image(s) can no longer be decoded: {format_examples(unreadable)}.")
    survey.warnings += scales.list_scale_warnings(worklist.findings, has_scale_file=bool(inputs.scale_marks))
    _add_facts(register)
    crops.write_picture_files(staging_directory, register_files.pictures, worklist)
    rows = tables.build_finding_rows(worklist, staging_directory)
    tables.write_tables(staging_directory, worklist, rows)
    maps.write_maps(staging_directory, worklist, rows)
    page.write_page(staging_directory, worklist, rows, directory)
    return worklist


def _add_facts(register: Register) -> None:
    *earlier_surveys, survey = register.surveys
    corrected_names = [Path(image.source).name for image in survey.images if image.heading_error]
    if equipment := dict.fromkeys([*survey.equipment, *survey.ignored_classes]):
        survey.facts["Equipment"] = "; ".join(equipment)
    if corrected_names:
        survey.facts["Corrected"] = (
            f"{len(corrected_names):,} image(s) record a direction that their overlaps contradict: "
            f"{format_examples(corrected_names)}"
        )
    if earlier_surveys:
        names = format_examples([earlier.name for earlier in reversed(earlier_surveys)])
        survey.facts["Compared with"] = f"{names}: {register.comparison}"


def _check_inputs_not_overwritten(directory: Path, survey: Survey) -> None:
    input_directories = {image.file.parent for image in survey.images if image.file}
    for name in (crops.CROPS_DIRECTORY, crops.VIEWS_DIRECTORY):
        if (directory / name).resolve() in input_directories:
            raise UserError(
                f"{directory / name} contains input images, which the report would overwrite. Choose another --out."
            )


def _list_paths(paths: _PathLike | Sequence[_PathLike]) -> list[Path]:
    return [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
