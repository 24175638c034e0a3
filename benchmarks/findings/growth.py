"""How often `report --since` reports growth, on real stains that are enlarged synthetically.

Each pair is one survey of an image and one of its altered copy. A missed detection or match counts as not reported.
"""

import json
import math
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import sa_yolo
from benchmarks.findings.growth_pairs import enlarge_stain, render_view, sample_view
from benchmarks.findings.synthetic_flight import write_detections
from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from sa_yolo.core.instances import LabelledImage
from sa_yolo.core.polygons import (
    Rings,
    compute_polygon_area,
    compute_polygon_bounds,
    convert_to_rings,
    fill_polygons,
    serialize_polygons,
    trace_polygons,
)
from sa_yolo.data.formats import read_dataset
from sa_yolo.inspection.survey import Finding
from sa_yolo.inspection.worklist import Worklist
from sa_yolo.io.images import decode_image
from sa_yolo.predict.job import PredictionJob
from sa_yolo.predict.settings import PredictionSettings
from sa_yolo.system.threads import limit_threads

IMAGE_COUNTS = {"full": 1000, "quick": 30, "tiny": 1}
CHANGES = ("light", "view and light")
_MIN_OVERLAP = 0.5  # of a finding with the stain, as a fraction of the smaller


class SyntheticImage(NamedTuple):
    path: Path
    polygons: Rings  # the stain's
    size: tuple[int, int]
    factor: float = 1.0
    change: str = ""

    @property
    def results_directory(self) -> Path:
        """It has no sibling, because `report --since` searches the earlier directory's for other reports."""
        return self.path.parent.with_name("results") / self.path.parent.name / self.path.stem / "found"


def write_images(
    directory: Path, source: LabelledImage, factors: Iterable[float], random: np.random.Generator
) -> Iterator[SyntheticImage]:
    """Write the earlier image of the largest stain of `source`, and then a later one per factor and change."""
    pixels = decode_image(source.path)
    size = pixels.shape[1], pixels.shape[0]
    mask = fill_polygons(max(filter(None, source.instances.polygons), key=compute_polygon_area), *size)
    directory.mkdir(parents=True)

    def write_image(
        stain: tuple[np.ndarray, np.ndarray], view: np.ndarray, factor: float, change: str
    ) -> SyntheticImage:
        view_pixels, view_mask = render_view(*stain, view, random, changes_light=bool(change))
        path = directory / f"{change or 'earlier'} {factor}.jpg"
        Image.fromarray(view_pixels).save(path, quality=90)
        return SyntheticImage(path, trace_polygons(view_mask), size, factor, change)

    earlier_view = sample_view(random)
    yield write_image((pixels, mask), earlier_view, 1, "")
    for factor in factors:
        stain = enlarge_stain(pixels, mask, factor)
        for change in CHANGES:
            yield write_image(stain, sample_view(random, None if "view" in change else earlier_view), factor, change)


def detect_stains(
    model: Path | None, conf: float | None, images: list[SyntheticImage], directory: Path
) -> dict[Path, dict[str, Any]]:
    """Return each image's entry of detections.json. Without `model`, the true polygons are the detections."""
    if model is None:
        return {image.path: _serialize_ground_truth(image) for image in images}
    settings = PredictionSettings(out=directory, conf=conf, findings=False, pictures=False)
    PredictionJob(model, [str(image.path) for image in images], settings).execute()
    return {Path(entry["path"]): entry for entry in json.loads((directory / "detections.json").read_bytes())["images"]}


def _serialize_ground_truth(image: SyntheticImage) -> dict[str, Any]:
    entry = {"path": str(image.path), "width": image.size[0], "height": image.size[1], "boxes": []}
    if not image.polygons:
        return entry
    box = {"class": "stain", "xyxy": compute_polygon_bounds(image.polygons).tolist()}
    box |= {"polygons": serialize_polygons(image.polygons), "area_px": compute_polygon_area(image.polygons)}
    return entry | {"boxes": [box]}


def report_image(image: SyntheticImage, entry: dict[str, Any], earlier: SyntheticImage | None) -> Worklist:
    directory = image.results_directory
    write_detections(directory, [entry])
    return sa_yolo.report(directory, directory, since=earlier and earlier.results_directory)[1]


def select_stain_findings(worklist: Worklist, image: SyntheticImage) -> list[Finding]:
    stain = fill_polygons(image.polygons, *image.size)
    masks = {
        item: fill_polygons(convert_to_rings(item.best.region.geometry), *image.size) for item in worklist.findings
    }
    return [item for item, mask in masks.items() if (mask & stain).sum() > _MIN_OVERLAP * min(mask.sum(), stain.sum())]


def evaluate_pairs(images: list[SyntheticImage], entries: dict[Path, dict[str, Any]]) -> Iterator[Row]:
    """Yield a row for each image after the first. An unchanged pair counts as larger if any of its findings is."""
    earlier, *later_images = images
    is_detected = bool(select_stain_findings(report_image(earlier, entries[earlier.path], None), earlier))
    for image in later_images:
        worklist = report_image(image, entries[image.path], earlier)
        findings = select_stain_findings(worklist, image)
        changes = {finding.size_change for finding in (worklist.findings if image.factor == 1 else findings)}
        matched = max((item for item in findings if item.area_ratio), key=lambda item: item.area_px, default=None)
        low, high = (matched and matched.area_ratio_interval) or (None, None)
        yield {
            "image": image.path.parent.name,
            "factor": image.factor,
            "change": image.change,
            "detected": is_detected and bool(findings),
            "matched": matched is not None,
            "larger": "larger" in changes,
            "smaller": "smaller" in changes,
            "ratio": matched and matched.area_ratio,
            "low": low,
            "high": high,
        }


def summarize_pairs(rows: list[Row]) -> Row:
    """Count the outcomes. `in_interval` and `median_error` are of the matched pairs."""
    matched = [row for row in rows if row["matched"]]
    errors = [abs(row["ratio"] / row["factor"] - 1) for row in matched]
    return {
        "factor": rows[0]["factor"],
        "change": rows[0]["change"],
        "pairs": len(rows),
        **{name: sum(row[name] for row in rows) for name in ("detected", "matched", "larger", "smaller")},
        "in_interval": sum(row["low"] <= row["factor"] <= (row["high"] or math.inf) for row in matched),
        "median_error": float(np.median(errors)) if errors else None,
    }


def main(arguments: list[str] | None = None) -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("data", type=Path, help="a dataset with polygons")
    parser.add_argument("--model", type=Path, help="a checkpoint or an export; by default the true polygons are used")
    parser.add_argument("--conf", type=float, help="the confidence threshold; by default the model's")
    parser.add_argument("--split", default="test")
    parser.add_argument("--factors", type=float, nargs="+", default=[1.0, 1.5], help="of the area, each at least 1")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    report = BenchmarkReport("growth", options)
    sources = [image for image in read_dataset(options.data).splits[options.split] if any(image.instances.polygons)]
    sources = sources[:: math.ceil(len(sources) / IMAGE_COUNTS[options.effort])]
    random = np.random.default_rng(options.seed)
    with tempfile.TemporaryDirectory() as name, limit_threads(1):
        directory = Path(name).resolve()
        groups = [
            list(write_images(directory / f"{index}-{Path(source.path).stem}", source, options.factors, random))
            for index, source in enumerate(sources)
        ]
        entries = detect_stains(
            options.model, options.conf, [image for group in groups for image in group], directory / "found"
        )
        rows = [row for group in groups for row in evaluate_pairs(group, entries)]
    case_count = len(options.factors) * len(CHANGES)
    summaries = [summarize_pairs(rows[index::case_count]) for index in range(case_count)]
    report.finish(rows, {"Pairs by outcome": summaries})


if __name__ == "__main__":
    main()
