"""Commands print a first line, or reject invalid options, before they import torch or Lightning."""

import inspect
from pathlib import Path

import pytest
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from sa_yolo.cli.run_options import parse_run_options
from sa_yolo.cli.run_validation import TRAINER_ARGUMENTS, validate_flags, validate_run_options
from tests.support import run_cli, start_python

HEAVY_IMPORT_STATUS = 77
# The process exits at the first import of torch or Lightning, without flushing, so its output precedes that import.
PROGRAM = f"""
import os, sys

class ExitOnHeavyImport:
    def find_spec(self, name, *_):
        if name in ("torch", "lightning"):
            os._exit({HEAVY_IMPORT_STATUS})

sys.meta_path.insert(0, ExitOnHeavyImport())
from sa_yolo.cli import main
sys.exit(main())
"""


@pytest.fixture(autouse=True)
def input_files():
    Path("dataset").mkdir()
    for name in ("model.ckpt", "image.jpg"):
        Path(name).touch()
    Path("invalid.yaml").write_text("model:\n  arch: yolo11n\n grid: 2\n")
    Path("mistyped.yaml").write_text("model:\n  arhc: yolo11n\n")
    Path("detections.json").write_text('{"images": []}')


def run_until_heavy_import(command_line, **variables):
    process = start_python("-c", PROGRAM, *command_line.split(), **variables)
    output, errors = process.communicate(timeout=300)
    return process.returncode, output, errors.splitlines()


@pytest.mark.parametrize(
    "command_line",
    [
        "fit dataset --config best --epochs 3",
        "demo",
        "test model.ckpt",
        "validate --ckpt_path model.ckpt dataset",
        "calibrate model.ckpt",
        "study ablation --data dataset --trainer.max_epochs=1",
        "predict model.ckpt image.jpg *.jpg",
        "export model.ckpt",
        "explain model.ckpt image.jpg",
    ],
)
def test_first_line_precedes_heavy_imports(command_line):
    status, output, (line,) = run_until_heavy_import(command_line)
    assert (status, output) == (HEAVY_IMPORT_STATUS, "")
    assert line.startswith(f"Starting {command_line.split()[0]}:")


def test_report_prints_first_line_to_stderr():
    status, output, lines = run_until_heavy_import("report detections.json")
    assert status == 0
    assert lines[0].startswith("Starting report:")
    assert "Starting" not in output


@pytest.mark.parametrize(
    ("command_line", "variables"), [("fit dataset", {"LOCAL_RANK": "1"}), ("fit absent --print_config", {})]
)
def test_first_line_is_omitted(command_line, variables):
    assert run_until_heavy_import(command_line, **variables) == (HEAVY_IMPORT_STATUS, "", [])


@pytest.mark.parametrize(
    ("command_line", "expected_fragments"),
    [
        ("fit dataset --epohcs 3", ["--epohcs", "Did you mean --epochs?"]),
        ("fit dataset --trainer.max_epohcs=3", ["Did you mean --trainer.max_epochs?"]),
        ("fit dataset --model.optimization.learnig_rate 1", ["Did you mean --model.optimization.learning_rate?"]),
        ("fit absent", ["absent does not exist"]),
        ("fit dataset --data.negatives absent", ["--data.negatives absent does not exist"]),
        ("fit dataset --model.init=absent.ckpt", ["absent.ckpt"]),
        ("fit --ckpt_path absent.ckpt", ["absent.ckpt"]),
        ("fit dataset --config bets", ["bets", "best"]),
        ("fit dataset --config invalid.yaml", ["invalid.yaml", "line 3"]),
        ("fit dataset --config mistyped.yaml", ["mistyped.yaml", "model.arhc", "Did you mean model.arch?"]),
        ("study invalid.yaml --data dataset", ["invalid.yaml, line 3, column 2"]),
        ("demo --trainer.acelerator cpu", ["Did you mean --trainer.accelerator?"]),
        ("test absent.ckpt", ["absent.ckpt"]),
        ("validate model.ckpt absent", ["absent does not exist"]),
        ("calibrate model.ckpt --model.alarm_recal_=1", ["Did you mean --model.alarm_recall?"]),
        ("study ablation --data absent", ["absent does not exist"]),
        ("study ablation --data dataset --trainer.devcies 2", ["Did you mean --trainer.devices?"]),
        ("study ablation --data dataset --config invalid.yaml", ["invalid.yaml", "line 3"]),
        ("predict absent.ckpt image.jpg", ["absent.ckpt"]),
        ("predict model.ckpt absent/*.jpg", ["absent/*.jpg"]),
        ("predict model.ckpt image.jpg --shard 2", ["--shard", "'2'"]),
        ("export absent.ckpt", ["absent.ckpt"]),
        ("export model.ckpt --data absent", ["absent does not exist"]),
        ("explain model.ckpt absent.jpg", ["absent.jpg"]),
        ("report detections.json --since absent", ["--since absent does not exist"]),
    ],
)
def test_usage_error_precedes_heavy_imports(command_line, expected_fragments):
    status, output, (line,) = run_until_heavy_import(command_line)
    assert (status, output) == (1, "")
    assert all(fragment in line for fragment in expected_fragments), line


def test_trainer_arguments_match_lightning():
    assert set(TRAINER_ARGUMENTS) == set(inspect.signature(Trainer).parameters)


def test_validate_flags_accepts_every_flag_of_full_parser(monkeypatch):
    flags = set()
    parse_args = LightningArgumentParser.parse_args

    def record_flags(parser, *arguments, **keywords):
        flags.update(parser._option_string_actions)
        return parse_args(parser, *arguments, **keywords)

    monkeypatch.setattr(LightningArgumentParser, "parse_args", record_flags)
    with pytest.raises(SystemExit):
        run_cli("fit", "--print_config")
    assert {"--trainer.callbacks+", "--model.optimization", "--wandb.project"} <= flags
    validate_flags("fit", sorted(flags))


@pytest.mark.parametrize(
    "arguments",
    [
        ["--data.batch=4", "--seed", "1"],
        ["--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor", "val/map50"],
        ["--model", '{"grid": 2}', "--config", '{"data": {"tile": true}}'],
        ["--trainer.max_steps", "-1", "--wandb.name", "--a b"],
        ["--data.negatives=absent", "--data.negatives=null", "--model.init", "null"],
        ["absent", "--print_config=skip_default"],
        ["absent", "--trainer.logger.help", "CSVLogger"],
        ["~"],
    ],
)
def test_validate_run_options_accepts_full_parser_syntax(arguments):
    options = parse_run_options("fit", arguments)
    assert validate_run_options("fit", options, options.positionals) is None
