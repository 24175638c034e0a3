"""Verify the package on a GPU, offline and without installing it, and write an HTML report.

Each part takes at most 8 minutes. Parts with the same --out share one report.
"""

import argparse
import importlib.metadata
import json
import platform
import shutil
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.harness.environment import ROOT

try:
    sys.path.append(str(ROOT / "kernels"))  # so that a checkout needs no install

    import torch

    from benchmarks.gpu_check import page, verdicts
    from benchmarks.gpu_check.step_runner import PASSED, StepResult, read_log_tail, run_steps
    from benchmarks.gpu_check.steps import CheckStep, build_parts
    from benchmarks.harness.inputs import copy_as_yolo
    from benchmarks.harness.report import get_device_name
    from sa_yolo.core.errors import UserError
    from sa_yolo.data.formats import read_dataset
    from sa_yolo.io import files
except ModuleNotFoundError as error:
    sys.exit(f'gpu-check installs nothing, and {error.name} is missing. Run `pip install -e ".[dev]"` first.')

PAGE = "report.html"
SUMMARY = "summary.json"
WORK = "work"
DEFAULT_DATASETS = [ROOT / "shared/data/insulators", ROOT.parent / "shared/data/insulators"]
_DRY_RUN_IMAGE_COUNT = 4  # per split
_DRY_RUN_TIMEOUT_SECONDS = 1800  # for each step


def describe_machine() -> dict[str, str]:
    """Return the hardware and the library versions, for comparing reports."""
    machine = {"device": get_device_name()}
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        machine["memory"] = f"{gpu.total_memory / 2**30:.0f} GB"
        machine["compute capability"] = f"{gpu.major}.{gpu.minor}"
        machine["CUDA"] = str(torch.version.cuda)
    machine |= {"system": platform.system(), "Python": platform.python_version()}
    for package in ("torch", "triton", "triton-windows", "lightning", "ultralytics"):
        with suppress(importlib.metadata.PackageNotFoundError):
            machine[package] = importlib.metadata.version(package)
    return machine


def load_earlier_results(directory: Path, machine: dict[str, str]) -> dict[str, StepResult]:
    """Load the results of parts that ran into `directory` before. Reject those of another machine."""
    if not (directory / SUMMARY).exists():
        files.check_no_overwrite(directory, [PAGE, WORK])
        return {}
    stored = json.loads((directory / SUMMARY).read_bytes())
    if stored.get("machine") != machine:
        raise UserError(f"{directory} holds a check of another machine, or of other versions. Choose another --out.")
    return {step["name"]: StepResult(**step) for step in stored["steps"]}


def select_dataset(options: argparse.Namespace, work_directory: Path) -> Path | None:
    """Return the dataset to train on, or None for synthetic scenes."""
    data = options.data or next((path for path in DEFAULT_DATASETS if path.is_dir()), None)
    if data is None:
        print("There is no --data, so the check trains on synthetic scenes. Give it a dataset for a real run.")
        return None
    dataset = read_dataset(data)  # reject a wrong path once, before any step
    if not options.dry_run:
        return data.resolve()
    copy_as_yolo(dataset, work_directory / "dataset_subset", _DRY_RUN_IMAGE_COUNT)
    return work_directory / "dataset_subset"


def run_check(options: argparse.Namespace) -> bool:
    """Run the selected parts, and return whether all passed. The report is rewritten after every step."""
    directory = options.out.resolve()
    work_directory = directory / WORK
    machine = describe_machine()
    results = load_earlier_results(directory, machine)

    def save_report() -> None:
        steps = [result._asdict() for result in results.values()]
        files.write_json(directory / SUMMARY, {"machine": machine, "steps": steps}, indent=2)
        files.write_text(
            directory / PAGE, page.render_page(machine, list(results.values()), work_directory, options.dry_run)
        )

    work_directory.mkdir(parents=True, exist_ok=True)
    save_report()
    all_parts = build_parts(work_directory, select_dataset(options, work_directory), options.dry_run)
    selected_parts: list[list[CheckStep]] = (
        list(all_parts.values()) if options.part == "all" else [all_parts[options.part]]
    )
    variables = {"TRITON_INTERPRET": "1" if options.dry_run else "0"}
    for steps in selected_parts:
        if options.dry_run:
            steps = [step._replace(timeout_seconds=_DRY_RUN_TIMEOUT_SECONDS) for step in steps]
        for step in steps:  # remove an earlier attempt's results
            shutil.rmtree(work_directory / step.name, ignore_errors=True)
            results.pop(step.name, None)
        for result in run_steps(steps, work_directory, variables):
            results[result.name] = result
            print(f"{result.title}: {result.status} in {result.seconds:.0f} s", flush=True)
            if result.status != PASSED:
                print(textwrap.indent(read_log_tail(work_directory, result.name, 15), "    "), flush=True)
            save_report()

    has_passed = all(result.status == PASSED for result in results.values())
    if "test" in results and not options.dry_run:
        has_passed = has_passed and bool(verdicts.judge_learning(work_directory / "test").is_met)
    for verdict in verdicts.list_verdicts(set(results), work_directory):
        print(verdict.text)
    print(f"{'Passed' if has_passed else 'Not passed'} on {machine['device']}. The results are in {directory / PAGE}")
    return has_passed


def main(arguments: list[str] | None = None) -> int | str:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(time.strftime("runs/gpu-check-%Y%m%d-%H%M%S")))
    parser.add_argument("--data", type=Path, help="a dataset; by default shared/data/insulators, if it exists")
    parser.add_argument("--part", choices=[*build_parts(Path(), None), "all"], default="basics")
    parser.add_argument(
        "--rehearsal", dest="dry_run", action="store_true", help="dry run: every step on the CPU, at tiny sizes"
    )
    options = parser.parse_args(arguments)
    if options.dry_run and torch.cuda.is_available():
        return "--rehearsal is for a machine with no GPU. Leave it out, or set CUDA_VISIBLE_DEVICES=-1."
    if not options.dry_run and not torch.cuda.is_available():
        return (
            "gpu-check needs a CUDA GPU, and PyTorch finds none, so nothing was checked. "
            "`sa-yolo doctor` says why. --rehearsal runs the steps on the CPU."
        )
    try:
        return 0 if run_check(options) else 1
    except UserError as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())
