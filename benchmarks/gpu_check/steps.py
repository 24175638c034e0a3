"""The steps of each part of the GPU check."""

from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.environment import ROOT

PART_SECONDS = 465  # with start-up and the page, under eight minutes


class CheckStep(NamedTuple):
    """One command of the check. It writes into the directory `name`."""

    name: str
    title: str
    timeout_seconds: float
    arguments: list[str]  # of `python -m`


def build_parts(work_directory: Path, data: Path | None, dry_run: bool = False) -> dict[str, list[CheckStep]]:
    """Return each part's steps, with the most important first.

    Args:
        work_directory: The parent of each step's directory.
        data: A dataset, or None for synthetic scenes.
        dry_run: Shrinks every step so that a CPU can run it, with the kernels in Triton's interpreter.
    """
    effort = ["--tiny"] if dry_run else ["--quick"]
    full_effort = ["--tiny"] if dry_run else []
    # However large the dataset is, an epoch stays short.
    data_options = [f"--data={data}", "--photos=280"] if data else []
    # Where `auto` would fall back to PyTorch, this makes the step fail and say why.
    kernel = "--backend=triton"

    def build_step(name: str, title: str, seconds: float, module: str, *options: str) -> CheckStep:
        return CheckStep(name, title, seconds, [f"benchmarks.{module}", *options, f"--out={work_directory / name}"])

    one_image = ["--rounds=9", "--inputs", "one frame", "one photo"]
    # Interleaving would let a case prefetch and save while others run, which understates sub-second epochs.
    training = [*data_options, "--one-at-a-time", "--epochs=8"]
    basics = [
        CheckStep(
            "fit",
            "Training and self-tests through the Triton kernels",
            75,
            _build_fit_arguments(work_directory, data, dry_run),
        ),
        CheckStep("test", "Testing that model", 20, _build_test_arguments(work_directory)),
        build_step("training", "Training against the baseline", 205, "speed.training", *full_effort, *training),
        build_step("op", "SimAMWS against eager PyTorch and torch.compile", 55, "kernel.op", *effort, kernel),
        build_step("prediction", "One image against the baseline", 50, "speed.prediction", *effort, *one_image),
        build_step("tiling", "Tiled 18-megapixel images", 50, "speed.tiling", *effort),
        CheckStep("doctor", "This machine", 10, ["sa_yolo", "doctor"]),
    ]
    graph_test_paths = ["tests/training/test_graph_step.py", "tests/inference/test_device_engine.py"]
    graph_tests = _build_pytest_arguments(graph_test_paths, "crowded" if dry_run else None)
    kernel_tests = _build_pytest_arguments(["tests/kernels"], "autocast" if dry_run else None)
    tests = [
        CheckStep("graph_tests", "The tests of CUDA graphs", 175, graph_tests),
        CheckStep("kernel_tests", "The tests of the kernels", 290, kernel_tests),
    ]
    speed = [
        build_step("batch_norm", "Fused batch norm against cuDNN and torch.compile", 50, "kernel.batch_norm", *effort),
        build_step("model_cost", "Table 5 of the SA-YOLOv11s paper", 30, "kernel.model_cost", *effort, kernel),
        build_step(
            "training_640",
            "Training at 640 px and batch 32 against the baseline",
            215,
            "speed.training",
            *[*effort, *training, "--image-size=640", "--batch-size=32"],
        ),
        build_step("paper_a", "The memory of paper-a", 110, "speed.training", *effort, *training, "--config=paper-a"),
        build_step("small_defect_cost", "The small-defect modules", 60, "speed.small_defect_cost", *effort),
    ]
    compiled = [
        build_step("compiled_prediction", "Prediction with torch.compile too", 450, "speed.prediction", *full_effort)
    ]
    more_cases = [*full_effort, kernel, "--compile-seconds=240", "--seconds=400"]
    more = [build_step("more_op", "SimAMWS on more cases", 450, "kernel.op", *more_cases)]
    return {"basics": basics, "tests": tests, "speed": speed, "compiled": compiled, "more": more}


def _build_fit_arguments(work_directory: Path, data: Path | None, dry_run: bool) -> list[str]:
    scene_count = 10 if dry_run else 350
    source = f"--data.path={data}" if data else f"--data.synthetic_scenes={scene_count}"
    if dry_run:
        recipe = ["--model.arch=sa-yolo11n", "--data.image_size=64", "--data.batch_size=2", "--trainer.max_epochs=1"]
    else:
        recipe = ["--model.arch=sa-yolo11s", "--data.image_size=416", "--trainer.max_epochs=20"]
        recipe += ["--trainer.limit_train_batches=35", "--trainer.accelerator=cuda"]
    fixed = ["--model.pretrained=none", "--model.backend=triton", "--data.repeats=1"]
    return ["sa_yolo", "fit", source, *recipe, *fixed, f"--out={work_directory / 'fit'}"]


def _build_test_arguments(work_directory: Path) -> list[str]:
    return [
        "sa_yolo",
        "test",
        str(work_directory / "fit/best.ckpt"),
        "--model.backend=triton",
        f"--out={work_directory / 'test'}",
    ]


def _build_pytest_arguments(paths: list[str], name_filter: str | None) -> list[str]:
    """A dry run selects only the tests with `name_filter` in their names."""
    needs_no_gpu = ROOT / "tests/kernels/test_compiled.py"
    arguments = [
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        *(str(ROOT / path) for path in paths),
        f"--ignore={needs_no_gpu}",
    ]
    return [*arguments, "-k", name_filter] if name_filter else arguments
