"""How accurately `sa-yolo report` merges, geolocates and compares findings, and its CPU time per image."""

import json
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import sa_yolo
from benchmarks.findings import cases
from benchmarks.findings.scoring import compute_pair_metrics, list_merged_pairs, read_object_ids
from benchmarks.findings.synthetic_flight import STAIN_SIDE, write_detections, write_flight
from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from sa_yolo.core.geodesy import LatLon, compute_distance
from sa_yolo.data.formats import read_dataset
from sa_yolo.inspection.survey import Finding
from sa_yolo.inspection.worklist import Worklist
from sa_yolo.system.threads import limit_threads

IMAGE_COUNTS = {"full": [200, 2000], "quick": [40], "tiny": [4]}
TILTS = (25, 45)


def time_report(results: Path, out: Path) -> tuple[Worklist, Row]:
    """Run `report` on one thread, and return its worklist and CPU time. Imports are excluded."""
    started = time.process_time()
    with limit_threads(1):
        _, worklist = sa_yolo.report(results, out)
    image_count = len(worklist.survey.images)
    return worklist, {"photos": image_count, "cpu_s_per_photo": (time.process_time() - started) / image_count}


def evaluate_synthetic_flight(temporary_directory: Path, image_count: int, width: int) -> Row:
    directory = temporary_directory / f"synthetic-{image_count}"
    ground_truth = write_flight(directory, image_count, width)
    worklist, cost = time_report(directory, directory / "report")
    object_ids = read_object_ids(worklist)
    locations = {finding: ground_truth[object_ids[finding.best]] for finding in worklist.findings}
    sides = [
        np.sqrt(finding.position.width * finding.position.height)
        for finding in worklist.findings
        if finding.position.width
    ]
    size_error = {"size_error": float(np.median(np.abs(np.array(sides) / STAIN_SIDE - 1)))}
    return (
        {"case": "synthetic flight"}
        | cost
        | compute_pair_metrics(worklist, object_ids)
        | evaluate_positions(locations)
        | size_error
    )


def evaluate_positions(ground_truth: dict[Finding, LatLon]) -> Row:
    """Return position errors in metres, for the findings that are geolocated."""
    geolocated = [finding for finding in ground_truth if finding.position.uncertainty is not None]
    errors = np.array([compute_distance(finding.position.location, ground_truth[finding]) for finding in geolocated])
    return {
        "placed": len(geolocated) / len(ground_truth),
        "median_m": float(np.median(errors)),
        "worst_m": float(errors.max()),
        "within_uncertainty": float(np.mean(errors <= [finding.position.uncertainty for finding in geolocated])),
        "camera_median_m": float(
            np.median(
                [compute_distance(finding.best.image.location, ground_truth[finding]) for finding in ground_truth]
            )
        ),
    }


def evaluate_flight(temporary_directory: Path, flight: Path) -> Iterator[Row]:
    worklist, cost = time_report(flight, temporary_directory / "flight")
    object_ids = read_object_ids(worklist)
    corrected = sum(bool(image.heading_error) for image in worklist.survey.images)
    yield (
        {"case": "flight, all points", "yaws_corrected": corrected} | cost | compute_pair_metrics(worklist, object_ids)
    )
    held_out = {observation: object_id for observation, object_id in object_ids.items() if object_id % 2}
    yield {"case": "flight, points not tuned on"} | compute_pair_metrics(worklist, held_out)

    cases.write_new_points(temporary_directory / "points", flight, count=150, seed=2)
    worklist, _ = time_report(temporary_directory / "points", temporary_directory / "points/report")
    yield {"case": "flight, new points"} | compute_pair_metrics(worklist, read_object_ids(worklist))

    entries = cases.read_flight_entries(flight)
    middle = len(entries) // 2
    yield evaluate_halves(temporary_directory / "halves", "first and second half", entries[:middle], entries[middle:])
    yield evaluate_halves(temporary_directory / "turns", "odd and even photos", entries[::2], entries[1::2])


def evaluate_halves(directory: Path, name: str, earlier_entries: list[dict], later_entries: list[dict]) -> Row:
    """The flight has no ground control points, so positions are evaluated by the agreement of its two halves."""
    write_detections(directory / "earlier", earlier_entries)
    write_detections(directory / "later", later_entries)
    _, earlier = sa_yolo.report(directory / "earlier", directory / "earlier")
    _, later = sa_yolo.report(directory / "later", directory / "later", since=directory / "earlier")
    object_ids = read_object_ids(earlier) | read_object_ids(later)
    earlier_object_ids = {finding.id: object_ids[finding.best] for finding in earlier.findings}
    locations = {
        object_ids[finding.best]: finding.position.location
        for finding in earlier.findings
        if finding.position.uncertainty
    }
    shared = [finding for finding in later.findings if object_ids[finding.best] in earlier_object_ids.values()]
    kept = [finding for finding in later.findings if finding.change == "still there"]
    correct_count = sum(earlier_object_ids[finding.earlier_id] == object_ids[finding.best] for finding in kept)
    row = {
        "case": f"--since, {name}",
        "in_both": len(shared),
        "matched_rightly": correct_count,
        "matched_wrongly": len(kept) - correct_count,
    }
    row["size_changed"] = sum(finding.size_change in ("larger", "smaller") for finding in kept)
    row |= Counter(unseen["change"].replace(" ", "_") for unseen in later.unseen)
    return row | evaluate_positions(
        {finding: locations[object_ids[finding.best]] for finding in shared if object_ids[finding.best] in locations}
    )


def evaluate_insulators(temporary_directory: Path, data: Path) -> Iterator[Row]:
    dataset = read_dataset(data)
    cases.write_views(temporary_directory / "views", dataset.splits["test"], dataset.class_names, TILTS, seed=2)
    worklist, cost = time_report(temporary_directory / "views", temporary_directory / "views/report")
    yield {"case": "insulators, warped"} | cost | compute_pair_metrics(worklist, read_object_ids(worklist))

    cases.write_views(temporary_directory / "different", dataset.images, dataset.class_names, (), seed=2)
    worklist, cost = time_report(temporary_directory / "different", temporary_directory / "different/report")
    names = {
        tuple(sorted(Path(observation.image.source).stem for observation in pair))
        for pair in list_merged_pairs(worklist)
    }
    row = {"case": "insulators, different", "photos_merged": json.dumps(sorted(names))}
    yield row | cost | compute_pair_metrics(worklist, read_object_ids(worklist)) | {"precision": None}


def evaluate_repeated_views(temporary_directory: Path, data: Path) -> Row:
    """Nothing changes between the views, so every finding beyond the few objects, and every change, is false."""
    dataset = read_dataset(data)
    entries = cases.build_label_entries(dataset.splits["test"], dataset.class_names)
    directories = {name: temporary_directory / f"repeated-{name}" for name in ("all", "even", "odd")}
    for directory, selected in zip(directories.values(), (entries, entries[::2], entries[1::2]), strict=True):
        write_detections(directory, selected)
    worklist, cost = time_report(directories["all"], directories["all"])
    sa_yolo.report(directories["even"], directories["even"])
    _, odd = sa_yolo.report(directories["odd"], directories["odd"], since=directories["even"])
    row = {"case": "repeated views", "findings": len(worklist.findings)} | cost
    row["new"] = sum(finding.change == "new" for finding in odd.findings)
    row["not_seen_again"] = sum(unseen["change"] == "not seen again" for unseen in odd.unseen)
    row["size_changed"] = sum(finding.size_change in ("larger", "smaller") for finding in odd.findings)
    return row


def main(arguments: list[str] | None = None) -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--flight", type=Path, help="a real flight's directory, whose boxes have object ids")
    parser.add_argument("--insulators", type=Path, help="a dataset with a test split and the class insulator")
    parser.add_argument("--repeated", type=Path, help="a dataset whose test split shows a few objects many times")
    parser.add_argument("--photos", dest="image_counts", type=int, nargs="*", help="the sizes of the synthetic flights")
    options = parser.parse_args(arguments)
    report = BenchmarkReport("findings", options)
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as name:
        temporary_directory = Path(name)
        if options.flight:
            rows += evaluate_flight(temporary_directory, options.flight)
        if options.insulators:
            rows += evaluate_insulators(temporary_directory, options.insulators)
        if options.repeated:
            rows.append(evaluate_repeated_views(temporary_directory, options.repeated))
        for image_count in IMAGE_COUNTS[options.effort] if options.image_counts is None else options.image_counts:
            rows.append(
                evaluate_synthetic_flight(temporary_directory, image_count, 480 if options.effort == "tiny" else 1600)
            )
            report.save(rows, {})
    tables = defaultdict(list)
    for row in rows:
        tables[row["case"].partition(",")[0]].append(row)
    report.finish(rows, tables)


if __name__ == "__main__":
    main()
