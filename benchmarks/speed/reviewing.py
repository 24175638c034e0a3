"""Review page latency from a key press to the next painted finding, with 20-megapixel images and 50,000 findings.

It drives Chromium through Playwright, against the real command. Each timed finding is in a different image from its
predecessor, which is the slow case.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.inputs import CLASSES, generate_synthetic_images, write_images
from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from sa_yolo.core.errors import UserError
from sa_yolo.io import files

# For each effort: the image width and height, the finding count, and the key presses for each pause.
SIZES = {"full": (5472, 3648, 50_000, 40), "quick": (5472, 3648, 50_000, 10), "tiny": (320, 240, 20, 2)}
PAUSES = (1.0, 0.3, 0.0)  # seconds between key presses
_DISTINCT_IMAGE_COUNT = 4
_FINDINGS_PER_LATER_IMAGE = 25
# The time runs until the frame after the one in which the page advanced, so it includes the painting.
_PRESS = """() => new Promise((resolve) => {
  const position = document.getElementById("place");
  const before = position.value;
  const started = performance.now();
  const painted = () => setTimeout(() => resolve(performance.now() - started));
  const watcher = new MutationObserver(() => {
    if (position.value === before) return;
    watcher.disconnect();
    requestAnimationFrame(painted);
  });
  watcher.observe(document.querySelector("header"), { childList: true, subtree: true });
  document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "a", bubbles: true }));
})"""


def write_results(directory: Path, width: int, height: int, finding_count: int, single_count: int) -> None:
    """Write predict's output, with hard-linked images. The first `single_count` have one top-scoring finding each."""
    write_images(directory / "distinct", generate_synthetic_images(width, height, _DISTINCT_IMAGE_COUNT))
    random = np.random.default_rng(0)
    images: list[dict[str, Any]] = []
    while finding_count:
        index = len(images)
        os.link(directory / "distinct" / f"{index % _DISTINCT_IMAGE_COUNT}.jpg", directory / f"{index}.jpg")
        count = 1 if index < single_count else min(finding_count, _FINDINGS_PER_LATER_IMAGE)
        corners = random.uniform(0, (width - 60, height - 60), (count, 2)).tolist()
        score = 0.9 if index < single_count else 0.5
        boxes = [{"class": CLASSES[0], "score": score, "xyxy": [x, y, x + 60, y + 40]} for x, y in corners]
        images.append({"path": f"{index}.jpg", "width": width, "height": height, "boxes": boxes})
        finding_count -= count
    files.write_json(directory / "detections.json", {"images": images})


def measure_latency(directory: Path, press_count: int) -> list[Row]:
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None:
        raise UserError("This benchmark needs Chromium.")
    command = [sys.executable, "-m", "sa_yolo", "review", str(directory), "--no-browser", "--reviewer=benchmark"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page(viewport={"width": 1440, "height": 900})
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                page.goto(server.stdout.readline())
                page.wait_for_selector(".viewer-box.selected")
                rows = [{"step": "start to the first finding", "median ms": 1000 * (time.perf_counter() - started)}]
                for pause in PAUSES:
                    times = []
                    for _ in range(press_count):
                        time.sleep(pause)
                        times.append(page.evaluate(_PRESS))
                    percentiles = np.percentile(times, (50, 95, 100)).tolist()
                    row = dict(zip(("median ms", "95% ms", "worst ms"), percentiles, strict=True))
                    rows.append({"step": f"next finding, after {pause:g} s", **row})
            finally:
                server.kill()
    return rows


def main(arguments: list[str] | None = None) -> None:
    options = build_argument_parser(__doc__).parse_args(arguments)
    report = BenchmarkReport("reviewing", options)
    width, height, finding_count, press_count = SIZES[options.effort]
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_results(
            Path(temporary_directory), width, height, finding_count, single_count=len(PAUSES) * press_count + 1
        )
        rows = measure_latency(Path(temporary_directory), press_count)
    report.finish(rows, {f"Reviewing {finding_count:,} findings in images of {width}x{height}": rows})


if __name__ == "__main__":
    main()
