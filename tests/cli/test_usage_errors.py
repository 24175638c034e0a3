import os
import shutil
from pathlib import Path

import pytest
import torch

from sa_yolo.core.metadata import FORMAT_VERSION
from tests.support import TINY, run_failing_cli, run_python


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--data.path=nowhere"], "nowhere does not exist"),
        (["--model.arch=yolo12"], "sa-yolo11s"),
        (["--config=papr-a"], "paper-a"),
        (["--data.image_size=100"], "multiple of 32"),
        (["--data.batch=x"], "batch"),
        (["--epoch=3"], "Did you mean --epochs?"),
        (["--batch-size", "4"], "Did you mean --data.batch_size?"),
        (["--model.image_size=64"], "Did you mean --data.image_size?"),
        (["--data.format=excel"], "yolo"),
        (["--threads=0"], "--threads"),
        (["--model.grid=0"], "model.grid"),
        (["--model.optimization.learning_rate=-1"], "learning_rate"),
        (["--trainer.max_epochs=-1"], "max_epochs"),
        (["--trainer.accelerator=quantum"], "quantum"),
        (["--trainer.precision=bf16-true"], "bf16-mixed"),
        (["--ckpt_path=gone.ckpt"], "gone.ckpt"),
    ],
)
def test_fit_rejects_invalid_option(scenes, capsys, arguments, expected_message):
    message = run_failing_cli(
        capsys, "fit", *TINY, *([] if "data.path" in arguments[0] else ["--data.path", scenes]), *arguments
    )
    assert expected_message in message
    assert len(message.splitlines()) <= 8
    assert not Path("runs").exists()


def test_missing_argument_is_named(capsys):
    assert "--data.path" in run_failing_cli(capsys, "fit")
    assert "--ckpt_path" in run_failing_cli(capsys, "test")
    assert "fit" in run_failing_cli(capsys, "train")


def test_label_error_names_line(scenes, capsys):
    shutil.copytree(scenes, "set")
    label = next(Path("set/labels/train/small").iterdir())
    label.write_text("0 0.5 0.5 0.1 0.1\n0 0.5 oops 0.1 0.1\n")
    assert f"{label.name}: line 2" in run_failing_cli(capsys, "fit", "--data.path=set")


def test_evaluation_rejects_mismatched_checkpoint(trained, scenes, capsys):
    checkpoint = f"--ckpt_path={trained / 'best.ckpt'}"
    assert "scale n, not s" in run_failing_cli(capsys, "test", checkpoint, "--model.arch=sa-yolo11s")
    shutil.copytree(scenes, "set")
    Path("set/data.yaml").write_text("train: images/train\ntest: images/test\nnames: [bird]")
    assert "bird" in run_failing_cli(capsys, "test", checkpoint, "--data.path=set")


def test_output_directory_is_never_overwritten(trained, scenes, capsys):
    assert "never writes" in run_failing_cli(capsys, "fit", scenes, *TINY, "--out", scenes)
    assert "never writes" in run_failing_cli(capsys, "test", trained / "best.ckpt", scenes, "--out", scenes / "images")
    assert "already holds" in run_failing_cli(capsys, "fit", "--data.path", scenes, *TINY, "--out", trained)
    assert "already holds" in run_failing_cli(
        capsys, "validate", "--ckpt_path", trained / "best.ckpt", "--out", trained
    )


class PicklePayload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize(
    "content", [b"", b"text", {"weights": torch.zeros(1)}, torch.zeros(1), {"sa_yolo": PicklePayload()}]
)
def test_foreign_checkpoint_is_not_executed(content, capsys):
    Path("x.ckpt").write_bytes(content) if isinstance(content, bytes) else torch.save(content, "x.ckpt")
    assert "x.ckpt is not an sa_yolo checkpoint" in run_failing_cli(capsys, "test", "--ckpt_path=x.ckpt")
    assert not Path("executed").exists()


def test_checkpoint_with_unsupported_metadata_is_rejected(trained, capsys):
    content = torch.load(trained / "best.ckpt")
    content["sa_yolo"]["settings"]["model"]["gains"] = {"class_path": "os.mkdir"}
    torch.save(content, "x.ckpt")
    assert "code to import" in run_failing_cli(capsys, "test", "--ckpt_path=x.ckpt")
    content["sa_yolo"]["format_version"] = FORMAT_VERSION + 1
    torch.save(content, "x.ckpt")
    assert "later sa_yolo" in run_failing_cli(capsys, "test", "--ckpt_path=x.ckpt")


def test_help_imports_nothing_heavy():
    program = "import sys, sa_yolo.cli; sa_yolo.cli.main(['--help']); print({'torch', 'numpy'} & set(sys.modules))"
    assert run_python("-c", program).endswith("set()\n")
