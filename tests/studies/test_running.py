import csv
import json
import logging
import os
import shutil
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest

from sa_yolo import UserError
from sa_yolo.core.boxes import get_corners
from sa_yolo.data.formats import read_dataset
from sa_yolo.studies import scheduling
from sa_yolo.studies.definition import Study, read_study
from sa_yolo.studies.directory import StudyRun, plan_runs
from sa_yolo.studies.running import run_study
from sa_yolo.studies.variants import resolve_variant_settings
from tests.support import TINY, read_history, run_cli, run_failing_cli, start_python
from tests.wandb_records import build_offline_environment, list_dashboard_keys, read_sessions

STUDY = """
variants:
  plain: {model.attention: none}
  modules: {model.p2: true, model.asff: true, model.deformable: edam}
columns: [map50, classes, scenarios, fps, nms_ms, file_mb, memory_mb]
pictures: [detections, heat_maps, features]
"""


def read_table(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


@pytest.fixture
def in_process_execution(monkeypatch):
    """Execute runs in this process, because a new one takes seconds to import Lightning."""
    monkeypatch.setattr(scheduling, "execute_runs", lambda task, runs, _: [(run, task(run)) for run in runs])
    monkeypatch.setattr("sa_yolo.studies.cost._MIN_SECONDS", 0)


def test_killed_study_resumes_without_retraining(scenes, capsys, in_process_execution):
    Path("mine.yaml").write_text(STUDY)
    shutil.copytree(scenes, "photos")
    command = ["study", "mine.yaml", *TINY, "--trainer.max_epochs=3", "--seeds=1", "--out=out"]
    process, first, second = (
        start_python("-m", "sa_yolo", *command, "--data=photos"),
        *(Path(f"out/runs/{n}/seed-0") for n in ("plain", "modules")),
    )
    while not (second / "last.ckpt").exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)
    process.kill()
    process.communicate(timeout=30)  # returns only after its worker has exited too
    finished_mtime, first_epoch_row = (first / "best.ckpt").stat().st_mtime_ns, read_history(second)[0]
    assert not (second / "metrics.json").exists()

    Path("photos").rename("moved")
    run_cli(*command, "--data=moved")
    assert (first / "best.ckpt").stat().st_mtime_ns == finished_mtime
    assert (read_history(second)[0], len(read_history(second))) == (first_epoch_row, 3)
    rows = read_table("out/table.csv")
    assert [row["variant"] for row in rows] == ["plain", "modules"]
    assert float(rows[1]["map50"]) == pytest.approx(
        json.loads((second / "metrics.json").read_text())["map50"], abs=1e-6
    )
    assert float(rows[1]["file_mb"]) > float(rows[0]["file_mb"]) > 5
    assert sum(key.startswith("scenario/") and key.endswith("/map50") for key in rows[0]) == 4
    pictures = {"means", "differences", "curves", "detections", "heat_maps", "features"}
    assert {path.stem for path in Path("out").glob("*.png")} == pictures

    assert "trainer.max_epochs was 3, and is now 4" in run_failing_cli(
        capsys, *command, "--data=moved", "--trainer.max_epochs=4"
    )
    assert "holds the study 'mine'" in run_failing_cli(capsys, "study", "splits", *command[2:], "--data=moved")
    next(Path("moved/labels/train").rglob("*.txt")).write_text("0 0.5 0.5 0.1 0.1")
    assert "photos and labels changed" in run_failing_cli(capsys, *command, "--data=moved")


@pytest.mark.parametrize("trains_masks", [True, False])
def test_polygon_edit_invalidates_only_mask_runs(scenes, trains_masks):
    Path("mine.yaml").write_text("variants: {plain: {}}")
    study = read_study(Path("mine.yaml"))
    _, settings = resolve_variant_settings(study, options={"model.masks": trains_masks})
    dataset = read_dataset(scenes)
    plan = partial(plan_runs, Path("out"), study, settings, dataset, [""] * len(dataset.images))
    (plan()[0].folder / "last.ckpt").touch()
    instances = next(image.instances for image in dataset.images if len(image.instances))
    instances.polygons[0] = [get_corners(instances.boxes[0])[:3]]
    with pytest.raises(UserError, match="the polygons changed") if trains_masks else nullcontext():
        assert plan()


def test_failed_run_leaves_others_reported(scenes, tmp_path):
    Path("mine.yaml").write_text(
        "variants: {right: {}, wrong: {trainer.precision: bf16-true}}\nresplits: true\nseeds: 2"
    )
    options = ["--data", scenes, *TINY, "--trainer.max_epochs=1", "--config=wandb", "--out=out"]
    process = start_python("-m", "sa_yolo", "study", "mine.yaml", *options, **build_offline_environment(tmp_path))
    errors = process.communicate()[1]
    assert process.returncode == 1
    assert "2 of 4 runs failed" in errors
    assert "Failed, and left out: wrong, seed 0 (--trainer.precision" in Path("out/table.md").read_text()
    assert [(row["runs"], row["failed"]) for row in read_table("out/table.csv")] == [("2", "0"), ("0", "2")]
    assert len({Path(f"out/splits/seed-{seed}/test.txt").read_text() for seed in (0, 1)}) == 2

    (summary,), (fit, test) = read_sessions("out"), read_sessions("out/runs/right/seed-1")
    assert summary.run.run_group == fit.run.run_group == "out"
    assert fit.run.run_id == test.run.run_id
    assert list_dashboard_keys("Study tables") <= summary.keys
    assert list_dashboard_keys("Study runs") <= fit.keys | test.keys


def test_run_study_logs_to_console(capsys, in_process_execution):
    study = Study("sizes", "Model sizes", {"plain": {}}, "plain", ["parameters"], seeds=1, trains=False)
    options = {"model.arch": "yolo11n", "data.image_size": 64, "data.synthetic_scenes": 12}
    run_study(study, out="out", options=options)
    output = capsys.readouterr().out
    assert "Model sizes\n1 runs, of which 0 are done already, in out\nFinished 1 of 1: plain, seed 0\n" in output
    assert "Parameters (M)" in output
    assert output.endswith("\nThe tables and plots are in out\n")


def test_study_rejects_foreign_directory(scenes, capsys):
    Path("out").mkdir()
    Path("out/table.csv").touch()
    assert "not a study directory" in run_failing_cli(capsys, "study", "splits", "--data", scenes, "--out=out")


def crash_on_seed_0(run):
    if run.seed == 0:
        os._exit(9)
    print(os.environ["SLOT"])
    logging.getLogger("sa_yolo.studies").info("logged")


def test_worker_crash_fails_only_its_run(tmp_path):
    runs = [StudyRun("a", seed, tmp_path, {}) for seed in range(2)]
    (_, crashed), (_, succeeded) = scheduling.execute_runs(crash_on_seed_0, runs, [{"SLOT": "first"}])
    assert ("died" in crashed, succeeded) == (True, None)
    assert Path("log.txt").read_text() == "first\nlogged\n"
    assert "SLOT" not in os.environ
