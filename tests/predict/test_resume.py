"""Resuming runs that were interrupted, killed or out of disk space."""

import errno
import json
import os
import re
import shutil
import signal
import time
from contextlib import chdir, contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sa_yolo.core import progress as progress_module
from sa_yolo.core.errors import UserError
from sa_yolo.inference.predictor import Predictor
from sa_yolo.inspection.registration import scene_cache
from sa_yolo.io.content_id import compute_content_id
from sa_yolo.io.files import lock_output_directory
from sa_yolo.io.incremental_file import IncrementalFile
from sa_yolo.io.video import read_video
from sa_yolo.predict import annotated_images, journal
from sa_yolo.predict.job import PredictionJob
from sa_yolo.predict.settings import PredictionSettings
from tests.support import draw_stain_scene, run_cli, run_failing_cli, start_python, write_video

FLAGS = ["--labels=yolo", "--batch-size=2"]
IMAGE_COUNT = 15


@pytest.fixture(scope="module")
def flight(tmp_path_factory, exports):
    """A directory with every input type, and the output files of an uninterrupted run on it."""
    directory = tmp_path_factory.mktemp("flight")
    images = [Image.fromarray(draw_stain_scene(seed)[0]) for seed in range(3)]
    images[0].save(directory / "a.jpg")
    write_video(directory / "b.mp4", [np.roll(draw_stain_scene()[0], step, 1) for step in range(5)])
    images[0].save(directory / "d.tif", save_all=True, append_images=images[1:])
    write_video(directory / "e.mp4", [np.roll(draw_stain_scene(2)[0], step, 0) for step in range(5)])
    images[2].save(directory / "f.jpg")
    (directory / "c.jpg").write_text("no")
    with chdir(tmp_path_factory.mktemp("uninterrupted")):
        create_job(exports, directory).execute()
        return directory, read_output_files()


def create_job(exports, directory):
    return PredictionJob(
        exports["onnx"], [str(directory)], PredictionSettings(out=Path("out"), labels="yolo", batch_size=2)
    )


def read_output_files():
    """The databases are omitted: they record their own location, or the order in which threads finished."""
    paths = (path for path in Path("out").rglob("*") if path.is_file())
    return {
        str(path): path.read_bytes() for path in paths if path.name not in (scene_cache.FILE_NAME, "register.sqlite")
    }


def read_detections():
    return json.loads(Path("out/detections.json").read_text())


def interrupt_after(job, image_count):
    record_result = job._record_result

    def record_and_interrupt(*arguments):
        record_result(*arguments)
        if job.summary.image_count == image_count:
            raise KeyboardInterrupt

    job._record_result = record_and_interrupt
    with pytest.raises(KeyboardInterrupt):
        job.execute()


@pytest.mark.parametrize("interruption_counts", [[1], [6], [8], [15], [4, 2, 11]])
def test_resume_writes_identical_files_and_skips_recorded_images(exports, flight, monkeypatch, interruption_counts):
    directory, expected_files = flight
    for image_count in interruption_counts:
        interrupt_after(create_job(exports, directory), image_count)
        assert not read_detections()["complete"]

    predicted_images = []
    original_call = Predictor.__call__
    monkeypatch.setattr(
        Predictor,
        "__call__",
        lambda self, prepared_images: predicted_images.extend(prepared_images) or original_call(self, prepared_images),
    )
    create_job(exports, directory).execute()
    assert read_output_files() == expected_files
    assert len(predicted_images) <= IMAGE_COUNT - interruption_counts[-1] + 1


def test_predict_records_content_id_of_every_file(flight):
    images = json.loads(flight[1]["out/detections.json"])["images"]
    assert [image["content_id"] for image in images] == [compute_content_id(image["path"]) for image in images]


def test_unreadable_file_makes_run_incomplete_without_journal(flight):
    assert not json.loads(flight[1]["out/detections.json"])["complete"]
    assert f"out/{journal.FILE_NAME}" not in flight[1]


def test_resume_adds_content_ids_to_older_journal(exports, flight):
    directory, expected_files = flight
    interrupt_after(create_job(exports, directory), 8)
    path = Path("out", journal.FILE_NAME)
    text, removed_count = re.subn(r', "content_id": "\w+"', "", path.read_text())
    assert removed_count == 8
    path.write_text(text)
    create_job(exports, directory).execute()
    assert read_output_files() == expected_files


def test_resumed_predict_logs_progress_over_remaining_images(exports, capsys, monkeypatch):
    write_video("a.mp4", [draw_stain_scene()[0]] * 10)
    interrupt_after(
        PredictionJob(exports["onnx"], ["a.mp4"], PredictionSettings(out=Path("out"), labels="yolo", batch_size=2)), 4
    )
    monkeypatch.setattr(progress_module, "_FIRST_RECORD_SECONDS", 0)
    run_cli("predict", exports["onnx"], "a.mp4", "--out=out", *FLAGS)
    log = capsys.readouterr().err
    assert "Resuming the stopped run after 4 image(s)." in log
    assert re.search(r"Replaying the journal: 1 of 4, \S+ remaining", log)
    assert re.search(r"Detecting: 1 of 6, \S+ remaining", log)


def test_resume_regenerates_deleted_outputs(exports, flight):
    directory, expected_files = flight
    interrupt_after(create_job(exports, directory), 13)
    shutil.rmtree("out/pictures")
    create_job(exports, directory).execute()
    assert read_output_files() == expected_files


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_killed_run_keeps_completed_results_and_resumes(exports, signal_number):
    write_video("long.mp4", [draw_stain_scene()[0]] * 60)
    command = ["predict", exports["onnx"], "long.mp4", "--out=out", "--batch-size=2"]
    process = start_python("-m", "sa_yolo", *command)
    while not (Path("out/detections.csv").exists() and Path("out/detections.csv").read_text().count(",16,1.6,")):
        assert process.poll() is None, process.communicate()
        time.sleep(0.002)
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate()[1]
    assert not read_detections()["complete"]
    max_lost_frames = 1 if signal_number == signal.SIGTERM else 12
    assert len(list(read_video("out/pictures/long.mp4"))) >= len(read_detections()["images"]) - max_lost_frames

    run_cli(*command)
    assert [image["frame"] for image in read_detections()["images"]] == list(range(60))
    assert len(list(read_video("out/pictures/long.mp4"))) == 60
    assert Path("out/findings.csv").read_text("utf-8").count(",0.0,5.9,60,") >= 1


def test_resume_rejects_changed_model_settings_or_inputs(exports, flight, capsys):
    directory = Path(shutil.copytree(flight[0], "in"))
    interrupt_after(create_job(exports, directory), 4)
    before = read_output_files()
    command = ["predict", exports["onnx"], "in", "--out=out", *FLAGS]
    assert "another --conf" in run_failing_cli(capsys, *command, "--conf=0.123")
    assert "other outputs" in run_failing_cli(capsys, *command, "--no-pictures")
    assert "another model" in run_failing_cli(capsys, "predict", exports["openvino"], *command[2:])
    with lock_output_directory(Path("out"), "predict"):
        assert "locked by another process" in run_failing_cli(capsys, *command)
    os.utime("in/f.jpg", (0, 0))
    assert "changed inputs" in run_failing_cli(capsys, *command)
    assert read_output_files() == before


@contextmanager
def limit_file_size(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_failed_append_leaves_file_valid():
    file = IncrementalFile(Path("a.json"), b"[0", b"]")
    with limit_file_size(10), pytest.raises(OSError, match=r"a\.json"):
        file.append(b", 1" * 9, b"]")
    assert Path("a.json").read_text() == "[0]"
    file.close()


def test_video_write_failure_is_recorded_as_problem(exports):
    write_video("a.mp4", [np.roll(draw_stain_scene()[0], 9 * step, 0) for step in range(12)])
    job = PredictionJob(exports["onnx"], ["a.mp4"], PredictionSettings(out=Path("out"), findings=False))
    with limit_file_size(12_000):
        job.execute()
    assert (len(read_detections()["images"]), read_detections()["complete"]) == (12, False)
    assert "annotated video cannot be written" in read_detections()["problems"][0]["message"]


def test_run_stops_on_full_disk_and_resumes(exports, flight, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    directory, expected_files = flight
    with monkeypatch.context() as patch:
        patch.setattr(annotated_images.VideoWriter, "close", raise_disk_full)
        with pytest.raises(UserError, match="No space left"):
            create_job(exports, directory).execute()
    assert not read_detections()["complete"]
    with limit_file_size(3000), pytest.raises(UserError, match="Free disk space"):
        create_job(exports, directory).execute()
    assert not read_detections()["complete"]
    create_job(exports, directory).execute()
    assert read_output_files() == expected_files
