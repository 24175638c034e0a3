"""Write a worklist as CSV tables."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from sa_yolo.inspection.finding_rows import (
    BOX_COLUMNS,
    FINDING_COLUMNS,
    Row,
    build_box_cells,
    build_finding_row,
    get_rounded_score,
    round_area,
)
from sa_yolo.inspection.survey import Finding, Observation
from sa_yolo.inspection.worklist import Worklist
from sa_yolo.io.files import open_atomic
from sa_yolo.io.incremental_file import BYTE_ORDER_MARK, encode_csv_rows

FINDINGS_FILE_NAME = "findings.csv"
OBSERVATIONS_FILE_NAME = "sightings.csv"
EQUIPMENT_FILE_NAME = "equipment.csv"
ASSETS_FILE_NAME = "assets.csv"
FILE_NAMES = (FINDINGS_FILE_NAME, OBSERVATIONS_FILE_NAME, EQUIPMENT_FILE_NAME, ASSETS_FILE_NAME)
_OBSERVATION_COLUMNS = (
    *("finding", "source", *BOX_COLUMNS, "frame", "seconds", "page", "class", "score", "defect_id"),
    *("time", "area_px", "area_kind"),
)
_EQUIPMENT_COLUMNS = (
    "id",
    "class",
    "asset",
    "defects",
    "sightings",
    "status",
    "score",
    "source",
    *BOX_COLUMNS,
    "frame",
    "page",
)
_CARRIED_CHANGES = ("joined another", "not seen again", "not photographed")
_ASSET_STATES = ("defects", "earlier defects", "possible defects", "not photographed", "nothing found")
_ASSET_COLUMNS = ("asset", "state", "defects", "photos", "videos", "pieces", "latitude", "longitude", "earlier_defects")


def get_crop_name(finding_id: int) -> str:
    return f"crops/{finding_id:06}.jpg"


def build_finding_rows(worklist: Worklist, directory: Path) -> list[Row]:
    """Return the rows of findings.csv: open defects by priority, followed by closed ones."""
    rows = [build_finding_row(finding) for finding in worklist.listed_findings]
    names = (get_crop_name(row["id"]) for row in rows)
    return [
        row | {"crop": name if (directory / name).is_file() else None} for row, name in zip(rows, names, strict=True)
    ]


def is_open_defect(row: Row) -> bool:
    """Return whether `row` is an open defect that this survey detected."""
    return row["priority"] is not None and row["change"] not in _CARRIED_CHANGES


def is_open_earlier_defect(row: Row) -> bool:
    """Return whether `row` is an open defect of an earlier survey that this one did not detect."""
    return row["priority"] is not None and row["change"] in _CARRIED_CHANGES


def build_asset_rows(worklist: Worklist, rows: Sequence[Row]) -> list[Row]:
    """Return one summary row per asset: those with defects first, then those that were not photographed."""
    defects: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        if is_open_defect(row):
            defects[row["asset"]][row["class"]] += 1
    earlier_counts = Counter(row["asset"] for row in rows if is_open_earlier_defect(row))
    equipment_counts = Counter(equipment.asset for equipment in worklist.pieces if not equipment.is_rejected)
    locations = {name: asset.location for name, asset in worklist.assets.assets.items()}
    locations = locations | {row["asset"]: None for row in rows if row["asset"] not in locations}
    candidate_names = {
        candidate for name in (*defects, *earlier_counts) for candidate in worklist.assets.get_candidate_names(name)
    }
    summary = []
    for name, location in locations.items():
        images = worklist.assets.images.get(name, ())
        state = "nothing found" if images else "not photographed"
        if name in candidate_names:
            state = "possible defects"
        if earlier_counts[name]:
            state = "earlier defects"
        latitude, longitude = location or (None, None)
        summary.append(
            {
                "asset": name,
                "state": "defects" if defects[name] else state,
                "defects": defects[name].total(),
                "earlier_defects": earlier_counts[name],
                "classes": defects[name].most_common(),
                "photos": sum(image.frame is None for image in images),
                "videos": len({image.source for image in images if image.frame is not None}),
                "pieces": equipment_counts[name],
                "latitude": latitude,
                "longitude": longitude,
            }
        )
    return sorted(summary, key=lambda row: _ASSET_STATES.index(row["state"]))


def write_tables(directory: Path, worklist: Worklist, rows: Sequence[Row]) -> None:
    _write_csv(directory / FINDINGS_FILE_NAME, FINDING_COLUMNS, rows)
    observation_rows = (
        _build_observation_row(finding, observation)
        for finding in worklist.findings
        for observation in finding.observations
    )
    _write_csv(directory / OBSERVATIONS_FILE_NAME, _OBSERVATION_COLUMNS, observation_rows)
    _write_csv(directory / ASSETS_FILE_NAME, _ASSET_COLUMNS, build_asset_rows(worklist, rows))
    defect_counts = Counter(finding.equipment for finding in worklist.findings if not finding.review.is_closed)
    equipment_rows = (
        build_finding_row(equipment) | {"defects": defect_counts[equipment]} for equipment in worklist.pieces
    )
    _write_csv(directory / EQUIPMENT_FILE_NAME, _EQUIPMENT_COLUMNS, equipment_rows)


def _build_observation_row(finding: Finding, observation: Observation) -> Row:
    image = observation.image
    source_cells = {"source": image.source, "frame": image.frame, "seconds": image.seconds, "page": image.page}
    return (
        {"finding": finding.id, "class": observation.class_name, "score": get_rounded_score(observation)}
        | {"defect_id": finding.defect_id, "time": image.capture.time}
        | {"area_px": round_area(observation.region.area.value), "area_kind": observation.region.kind}
        | source_cells
        | build_box_cells(observation.box)
    )


def _write_csv(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    with open_atomic(path) as file:
        file.write(BYTE_ORDER_MARK + encode_csv_rows([columns]))
        file.write(encode_csv_rows([row[column] for column in columns] for row in rows))
