"""The report as one self-contained HTML file. User-provided strings are embedded as JSON and rendered as text."""

import base64
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sa_yolo import viewer
from sa_yolo.drawing.boxes import get_class_color
from sa_yolo.inspection.finding_rows import Row
from sa_yolo.inspection.register.pictures import get_view_name
from sa_yolo.inspection.survey import Finding, Observation, SurveyImage
from sa_yolo.inspection.worklist import Worklist
from sa_yolo.io.files import get_relative_path, open_atomic
from sa_yolo.reports.camera_panel import serialize_camera_statuses
from sa_yolo.reports.crops import get_history_crop_name, select_displayed_observations
from sa_yolo.reports.page_areas import serialize_area_series, serialize_view_polygons
from sa_yolo.reports.tables import build_asset_rows

FILE_NAME = "report.html"
# The page embeds the top findings' images up to these sizes, and links to the files of the rest.
MAX_CROP_BYTES = 60 * 2**20
MAX_VIEW_BYTES = 25 * 2**20
_MAX_CAMERA_COUNT = 3000  # on the map
_STATIC_DIRECTORY = Path(__file__).with_name("static")
_SCRIPTS = (
    *("data.js", "dom.js", "text.js", "search.js", "state.js", "figures.js", "summary.js", "list.js", "orders.js"),
    *("area.js", "detail.js", "markers.js", "map.js", "page.js"),
)
_OMITTED_COLUMNS = ("model", "camera_latitude", "camera_longitude", "altitude", "altitude_kind", "height_above_takeoff")


def write_page(directory: Path, worklist: Worklist, rows: Sequence[Row], final_directory: Path) -> None:
    """Write report.html. The crops and views must already exist in `directory`, which moves to `final_directory`."""
    survey = worklist.survey
    findings = {finding.id: finding for finding in worklist.listed_findings}
    displayed = {number: select_displayed_observations(finding) for number, finding in findings.items()}
    best_first = [group[0].image for group in displayed.values()]
    best_first += [finding.covering_region.image for finding in findings.values() if finding.covering_region]
    best_first += [observation.image for group in displayed.values() for observation in group]
    views = {image: get_view_name(image) for image in best_first}
    image_indices = {image: index for index, image in enumerate(views)}
    entries = [_serialize_row(row, findings[row["id"]], displayed[row["id"]], image_indices, directory) for row in rows]

    shared_images = _find_shared_images(worklist)
    content = {
        "warnings": survey.warnings,
        "facts": list(survey.facts.items()),
        "problems": survey.problems,
        "colours": [(name, get_class_color(label)) for label, name in enumerate(survey.class_names)],
        "hasAssetList": worklist.assets.is_user_provided,
        "assets": [_serialize_asset(row, worklist, shared_images) for row in build_asset_rows(worklist, rows)],
        "directories": list(dict.fromkeys(worklist.assets.directories.values())),
        "equipment": Counter(
            equipment.class_name for equipment in worklist.pieces if not equipment.is_rejected
        ).most_common(),
        "imageCount": sum(image.frame is None for image in survey.images),
        "sharedImageCount": len(shared_images),
        "videos": _summarize_videos(worklist),
        "cameras": _sample_camera_locations(survey.images),
        "watchedCameras": serialize_camera_statuses(survey.report_directory if survey.is_watch else None),
        "images": {
            image_indices[image]: _serialize_image(image, name, directory, final_directory, worklist)
            for image, name in views.items()
        },
        "rows": entries,
    }
    start, middle, end = re.split("PAGE_DATA|PAGE_IMAGES", _build_template())
    with open_atomic(directory / FILE_NAME) as file:
        file.write(start.encode() + _encode_script_json(content) + middle.encode())
        file.writelines(_embed_images(directory, _list_crop_paths(entries), MAX_CROP_BYTES))
        file.writelines(_embed_images(directory, views.values(), MAX_VIEW_BYTES))
        file.write(end.encode())


def _build_template() -> str:
    def read_files(*paths: str | Path) -> str:
        return "\n".join((_STATIC_DIRECTORY / path).read_text("utf-8") for path in paths)

    return (
        read_files("page.html")
        .replace(
            "PAGE_STYLE", read_files("leaflet/leaflet.css", viewer.STYLE_PATH, viewer.CAMERA_STYLE_PATH, "page.css")
        )
        .replace("PAGE_LIBRARY", f"/* Leaflet\n{read_files('leaflet/LICENSE')}*/\n{read_files('leaflet/leaflet.js')}")
        .replace("PAGE_SCRIPT", read_files(viewer.SCRIPT_PATH, viewer.CAMERA_SCRIPT_PATH, *_SCRIPTS))
    )


def _list_crop_paths(entries: Sequence[Row]) -> list[str]:
    """Return the distinct crops of the serialized rows `entries`, followed by those of their histories."""
    events = (event for entry in entries for event in entry["history"])
    return list(dict.fromkeys(item["crop"] for item in (*entries, *events) if item.get("crop")))


def _embed_images(directory: Path, names: Iterable[str], remaining_bytes: int) -> Iterator[bytes]:
    """Yield one element per image, up to `remaining_bytes`, so that the browser decodes only those it displays."""
    for name in names:
        if (directory / name).is_file():
            content = (directory / name).read_bytes()
            remaining_bytes -= len(content)
            if remaining_bytes < 0:
                return
            yield b'<script type="text/plain" id="%s">%s</script>\n' % (name.encode(), base64.b64encode(content))


def _serialize_row(
    row: Row,
    finding: Finding,
    displayed: list[Observation],
    image_indices: dict[SurveyImage, int],
    directory: Path,
) -> Row:
    entry = {key: value for key, value in row.items() if value is not None and key not in _OMITTED_COLUMNS}
    entry["views"] = []
    entry["history"] = []
    for time, text, region in finding.history:
        crop = region and get_history_crop_name(finding, region)
        entry["history"].append(
            {"time": time, "text": text, "crop": crop if crop and (directory / crop).is_file() else None}
        )
    if finding.covering_region:
        entry["coveringView"] = {
            "image": image_indices[finding.covering_region.image],
            "box": finding.covering_region.box,
        }
    equipment_boxes = (
        {observation.image: observation.corrected_box for observation in finding.equipment.observations}
        if finding.equipment
        else {}
    )
    times = defaultdict(list)
    for observation in finding.observations:
        times[observation.image.source, observation.track_id].append(observation.image.seconds or 0)
    for observation in displayed:
        view = {"image": image_indices[observation.image], "box": observation.corrected_box, "score": observation.score}
        view["equipmentBox"] = equipment_boxes.get(observation.image)
        if observation.track_id is not None:
            track_times = times[observation.image.source, observation.track_id]
            view["span"] = (min(track_times), max(track_times))
        entry["views"].append(view | serialize_view_polygons(finding, observation))
    return entry | serialize_area_series(finding)


def _serialize_image(
    image: SurveyImage, view_path: str, directory: Path, final_directory: Path, worklist: Worklist
) -> dict[str, Any]:
    return {
        "source": image.source,
        "directory": worklist.assets.directories.get(image.source),
        "width": image.width,
        "height": image.height,
        "page": image.page,
        "seconds": image.seconds,
        "viewPath": view_path if (directory / view_path).is_file() else None,
        # The ./ prefix prevents a file name from being parsed as an absolute URL.
        "original": image.file and "./" + quote(os.fsencode(get_relative_path(final_directory, image.file))),
    }


def _find_shared_images(worklist: Worklist) -> set[SurveyImage]:
    """Return the still images that show more than one asset."""
    asset_counts = Counter(image for images in worklist.assets.images.values() for image in images)
    return {image for image, count in asset_counts.items() if count > 1 and image.frame is None}


def _serialize_asset(row: Row, worklist: Worklist, shared_images: set[SurveyImage]) -> Row:
    assets = worklist.assets
    name = row["asset"]
    return row | {
        "rings": assets.assets[name].rings if name in assets.assets else (),
        "isListed": assets.is_listed(name),
        "candidates": assets.get_candidate_names(name),
        "sharedImageCount": len(shared_images.intersection(assets.images.get(name, ()))),
    }


def _summarize_videos(worklist: Worklist) -> list[dict[str, Any]]:
    open_findings = [finding for finding in worklist.findings if finding.priority is not None]
    counts = Counter(
        source
        for finding in open_findings
        for source in {observation.image.source for observation in finding.observations}
    )
    frames = [image for image in worklist.survey.images if image.frame is not None]
    durations = {image.source: image.seconds for image in frames}
    return [
        {"source": source, "frameCount": count, "seconds": durations[source], "findingCount": counts[source]}
        for source, count in Counter(image.source for image in frames).items()
    ]


def _sample_camera_locations(images: Sequence[SurveyImage]) -> list[tuple[float, float]]:
    locations = list(dict.fromkeys(image.location for image in images if image.location))
    return locations[:: len(locations) // _MAX_CAMERA_COUNT + 1]


def _encode_script_json(content: Any) -> bytes:
    return json.dumps(content).replace("<", "\\u003c").encode()
