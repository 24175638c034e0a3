"""The events for each filmed scene of github.com/nashit-mashkoor/spillage-detect, as if it were one camera."""

import re
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from benchmarks.monitor.arguments import add_model_arguments, build_model_config
from benchmarks.monitor.simulation import create_capture
from sa_yolo.inspection.register.cameras import read_camera_statuses
from sa_yolo.io.images import decode_image
from sa_yolo.monitor.config import CameraConfig, WatchConfig
from sa_yolo.monitor.runner import load_watch_model
from sa_yolo.monitor.watcher import WatchModel, open_watcher
from sa_yolo.system.threads import limit_threads

# The series, first frame, last frame and split of each scene (model-labelled).
SCENES = (
    *((0, 1, 237, "train"), (0, 748, 1165, "train"), (1, 1, 751, "train"), (2, 1, 629, "train"), (3, 1, 403, "train")),
    *((2, 726, 999, "val"), (3, 413, 557, "val"), (1, 761, 999, "test"), (2, 639, 716, "test"), (0, 247, 647, "test")),
)
_IMAGE_COUNTS = {"full": 100, "quick": 30, "tiny": 3}  # per scene, evenly spaced


def replay_scene(paths: list[Path], model: WatchModel) -> Row:
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as name:
        with open_watcher(WatchConfig(Path(), Path(name), (CameraConfig("scene", "film"),)), lambda: model) as watcher:
            for index, path in enumerate(paths):
                for event in watcher.process_capture(create_capture("scene", decode_image(path, 640), index)):
                    counts[event.fields["reason"] if event.type == "camera.unusable" else event.type] += 1
        return {"images": len(paths), "views": read_camera_statuses(Path(name))[0].view_count, **counts}


def main(arguments: list[str] | None = None) -> None:
    parser = build_argument_parser(__doc__)
    add_model_arguments(parser)
    parser.add_argument("source", type=Path, help="a copy of the repository")
    options = parser.parse_args(arguments)
    model = load_watch_model(build_model_config(options))
    files = (options.source / "SpillageData/train").glob("*.jpg")
    frames = {tuple([0, *map(int, re.findall(r"\d+", path.name))][-2:]): path for path in files}
    rows = []
    with limit_threads(1):
        for series, first, last, split in SCENES:
            paths = [frames[key] for key in sorted(frames) if key[0] == series and first <= key[1] <= last]
            count = min(_IMAGE_COUNTS[options.effort], len(paths))
            selected = [paths[index * len(paths) // count] for index in range(count)]
            rows.append({"scene": f"{series}: {first}-{last}", "split": split} | replay_scene(selected, model))
    BenchmarkReport("watch_scenes", options).finish(rows, {"Events": rows})


if __name__ == "__main__":
    main()
