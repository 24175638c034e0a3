"""End-to-end prediction latency: sa_yolo in each runtime, against Ultralytics' plain YOLO11s in each of its runtimes.

Given a dataset and trained weights for both, it also evaluates every case. Otherwise the images are synthetic and the
weights are untrained, so NMS has no boxes to process.
"""

import argparse
import importlib.util
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import exports, inputs, runner, untrained
from benchmarks.harness.baseline import SA_YOLO, ULTRALYTICS
from benchmarks.harness.exports import CHECKPOINT
from benchmarks.harness.prediction_workload import (
    INPUTS,
    SMALL_FILES,
    VIDEO,
    Workload,
    WorkloadInput,
    run_iterations,
    write_inputs,
)
from benchmarks.harness.report import BenchmarkReport, Row, Tables, build_argument_parser
from sa_yolo.core.instances import Instances
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.data.formats import read_dataset
from sa_yolo.evaluation.metrics import evaluate_detections

ROUNDS = {"full": 5, "quick": 2, "tiny": 1}
EXPORTS = {"full": list(exports.EXPORTS), "quick": ["ONNX", "OpenVINO"], "tiny": []}
CUDA_GRAPHS = "CUDA graphs"
_BASELINE_BATCH_SIZE = 8
_BASELINE_FORMATS = {"ONNX": {"format": "onnx", "simplify": False}, "OpenVINO": {"format": "openvino"}}


def build_sa_yolo_cases(
    workload: Workload, checkpoint: Path, prefix: str, on_gpu: bool, kinds: list[str], data: Path | None
) -> list[runner.BenchmarkCase]:
    """Return sa_yolo's cases, the checkpoint first. The last model also runs the video with frame skipping."""
    models = {CHECKPOINT: checkpoint} | {kind: exports.write_export(checkpoint, kind, data) for kind in kinds}
    cases = [_build_case(workload, SA_YOLO, prefix + kind, model) for kind, model in models.items()]
    if on_gpu:
        cases.append(_build_case(workload, SA_YOLO, prefix + CUDA_GRAPHS, checkpoint, cuda_graphs=True))
    if VIDEO in workload.inputs:
        kind, model = models.popitem()
        cases.append(_build_case(workload, SA_YOLO, f"{prefix}{kind}, skipping", {VIDEO: model}, skip_frames=True))
    return cases


def build_baseline_cases(
    workload: Workload,
    checkpoint: Path,
    size: int,
    on_gpu: bool,
    kinds: list[str],
    data: Path | None,
    use_compiler: bool,
) -> list[runner.BenchmarkCase]:
    """Return the baseline's cases, its defaults first. Static exports get the smallest shape for each input."""
    tuned = {"imgsz": size, "batch": _BASELINE_BATCH_SIZE, "channels_last": True}
    if on_gpu:
        tuned["quantize"] = 16  # half precision
    build_case = partial(_build_case, workload, ULTRALYTICS)
    cases = [build_case("defaults", checkpoint, imgsz=size), build_case("PyTorch, tuned", checkpoint, **tuned)]
    if use_compiler:
        cases.append(build_case("PyTorch, compiled", checkpoint, compile="reduce-overhead", **tuned))

    input_sizes = {name: _compute_input_size(shape, size) for name, shape in workload.inputs.items()}
    export_settings: dict[str, dict[str, Any]] = {}
    for kind in kinds:
        settings = dict(_BASELINE_FORMATS[kind.removesuffix(" INT8")])
        if "INT8" in kind:
            settings |= {"quantize": 8, "data": f"{data}/data.yaml"}
        for width, height in input_sizes.values():
            export_settings[f"{kind} {width}x{height}"] = settings | {"imgsz": [height, width]}
        if "OpenVINO" in kind:
            export_settings[f"{kind}, batched"] = settings | {
                "imgsz": size,
                "dynamic": True,
                "batch": _BASELINE_BATCH_SIZE,
            }
    models = exports.write_baseline_exports(checkpoint, export_settings) if export_settings else {}
    for kind in kinds:
        by_input = {name: models[f"{kind} {width}x{height}"] for name, (width, height) in input_sizes.items()}
        cases.append(build_case(kind, by_input))
    batched = [name for name in models if name.endswith("batched")]
    return cases + [build_case(name, models[name], imgsz=size, batch=_BASELINE_BATCH_SIZE) for name in batched]


def build_cases(
    options: argparse.Namespace, workload: Workload, scale: str, data: Path | None
) -> list[runner.BenchmarkCase]:
    """Return all cases. Exports are written next to their checkpoints, so the user's checkpoints are copied first."""
    from benchmarks.harness.timing import ON_GPU

    directory = Path(workload.directory)
    size = options.image_size
    kinds = [] if ON_GPU else options.exports or EXPORTS[options.effort]
    kinds = [kind for kind in kinds if data or "INT8" not in kind]  # the baseline needs calibration images
    cases = []
    for index, path in enumerate(options.checkpoints):
        checkpoint = Path(shutil.copy(path, directory / f"sa_yolo{index}.ckpt"))
        cases += build_sa_yolo_cases(workload, checkpoint, f"{path.parent.name}, ", ON_GPU, kinds, data)
    if not options.checkpoints:
        checkpoint = untrained.write_checkpoint(directory, f"sa-yolo11{scale}", size)
        cases += build_sa_yolo_cases(workload, checkpoint, "", ON_GPU, kinds, data)
    if ON_GPU and options.no_eager:
        cases = [case for case in cases if case.variant.endswith(CUDA_GRAPHS)]
    if runner.is_baseline_enabled(options):
        if options.baseline_weights:
            checkpoint = Path(shutil.copy(options.baseline_weights, directory / "baseline.pt"))
        else:
            checkpoint = untrained.write_baseline_checkpoint(directory, f"yolo11{scale}", size)
        use_compiler = ON_GPU and options.effort == "full"
        cases += build_baseline_cases(workload, checkpoint, size, ON_GPU, kinds, data, use_compiler)
    return cases


def summarize_result(result: runner.BenchmarkResult, workload: Workload, data: DetectionDataset | None) -> Row:
    """Return the median milliseconds per image of each input, and the test mAP50 by sa_yolo's evaluator."""
    supported_inputs = {name: workload.inputs[name] for name in result.case.arguments["models"]}
    columns = {
        name: 1000 * result.compute_median_seconds(input=name) / shape.count for name, shape in supported_inputs.items()
    }
    if data and "detections" in result.measurements:
        detections = [Instances.from_table(rows) for rows in result.measurements["detections"]]
        columns["mAP50"] = evaluate_detections(data.splits["test"], detections, data.class_names).metrics["map50"]
    return result.build_row(**columns)


def build_tables(rows: list[Row], workload: Workload, arch: str, size: int) -> Tables:
    """Return the latencies with the roofline bound, and the speedups for each input."""
    from benchmarks.harness import roofline

    limit: Row = {"side": f"{arch}'s multiplications alone"}
    ratios = []
    for name, shape in workload.inputs.items():
        width, height = _compute_input_size(shape, size)
        limit[name] = 1000 * roofline.estimate_min_seconds(arch, width * height)
        ratios += [
            {"input": name} | ratio for ratio in runner.compute_speedups([row for row in rows if name in row], name)
        ]
    return {"Milliseconds for each image": [*rows, limit], "Speedup over the baseline": ratios}


def _build_case(
    workload: Workload, side: str, variant: str, model: Path | str | dict, **settings: Any
) -> runner.BenchmarkCase:
    models = model if isinstance(model, dict) else dict.fromkeys(workload.inputs, model)
    arguments = {"side": side, "models": models, "settings": settings, "workload": workload}
    return runner.BenchmarkCase(side, variant, run_iterations, arguments)


def _compute_input_size(shape: WorkloadInput, size: int) -> tuple[int, int]:
    return Letterbox(shape.width, shape.height, size, "tight").input_size


def _parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = build_argument_parser(__doc__)
    runner.add_options(parser)
    add = parser.add_argument
    add("--data", type=Path, help="a dataset of 16:9 images, with train, val and test splits")
    add(
        "--ours",
        dest="checkpoints",
        type=Path,
        nargs="+",
        default=[],
        metavar="CKPT",
        help="sa_yolo models, trained on --data",
    )
    add("--peer", dest="baseline_weights", type=Path, metavar="PT", help="the baseline's model, trained on --data")
    add("--image-size", type=int, default=416, help="of the baseline and of the untrained sa_yolo model")
    default_inputs = [name for name in INPUTS if name != VIDEO or importlib.util.find_spec("av")]
    add("--inputs", nargs="+", choices=INPUTS, default=default_inputs, help="by default all; the video needs PyAV")
    add("--no-eager", action="store_true", help="on a GPU, omit the case without CUDA graphs, which saves a process")
    add("--exports", nargs="+", choices=exports.EXPORTS, help="by default all, and INT8 only with --data")
    add("--photos", dest="image_count", type=int, help="the number of small images")
    add("--rounds", type=int, help="timed iterations for each input")
    options = parser.parse_args(arguments)
    is_baseline_resolved = options.baseline_weights or options.no_baseline or options.in_process
    if (options.data or options.checkpoints or options.baseline_weights) and not (
        options.data and options.checkpoints and is_baseline_resolved
    ):
        parser.error("--data, --ours and --peer go together")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = _parse_options(arguments)
    report = BenchmarkReport("prediction", options)
    scale = "s"
    shapes = {name: INPUTS[name] for name in options.inputs}
    if options.image_count and SMALL_FILES in shapes:
        shapes[SMALL_FILES] = shapes[SMALL_FILES]._replace(count=options.image_count)
    if options.effort == "tiny":
        scale = "n"
        options.image_size = 64
        shapes = dict.fromkeys(shapes, WorkloadInput(128, 72, 2))
    data = read_dataset(options.data) if options.data else None
    images = data.splits["test"] if data else []
    with tempfile.TemporaryDirectory() as temporary_directory:
        rounds = options.rounds or ROUNDS[options.effort]
        workload = Workload(temporary_directory, shapes, rounds, [str(image.path.resolve()) for image in images])
        write_inputs(workload, images)
        copy = None
        if data:
            copy = Path(temporary_directory, "data")
            inputs.copy_as_yolo(data, copy)
        cases = build_cases(options, workload, scale, copy)
        results = runner.run_cases(cases, options)

    size = options.image_size
    rows = [summarize_result(result, workload, data) for result in results]
    report.finish([row | {"size": size} for row in rows], build_tables(rows, workload, f"sa-yolo11{scale}", size))
    runner.require_all_finished(cases, results)


if __name__ == "__main__":
    main()
