import json
import logging
import os
import random
import signal
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback
from lightning.pytorch.loggers import CSVLogger
from PIL import Image

import sa_yolo
from sa_yolo.config.settings import Optimization
from sa_yolo.models.checkpoint import read_checkpoint
from tests.support import TINY, TINY_SETTINGS, read_history, run_cli


def capture_host_state():
    return {
        "environment": {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "warnings": list(warnings.filters),
        "logging": (logging.root.manager.disable, logging.getLogger("lightning.pytorch").level),
        "pillow": Image.MAX_IMAGE_PIXELS,
    }


class EpochCounter(Callback):
    epochs = 0

    def on_train_epoch_end(self, trainer, pl_module):
        self.epochs += 1


def test_api_matches_cli_without_host_side_effects(scenes, capsys):
    run_cli("fit", scenes, *TINY, "--epochs", 1, "--seed_everything=3", "--out=command")
    run_cli("test", "command/best.ckpt", scenes, "--out=command-test")
    printed = capsys.readouterr().out

    before, counter = capture_host_state(), EpochCounter()
    options = {"trainer": {"logger": CSVLogger("logs")}, "callbacks": [counter], "verbose": False}
    run = sa_yolo.fit(scenes, **TINY_SETTINGS, epochs=1, seed=3, out="call", **options)
    scores = sa_yolo.evaluate(run.best, out="call-test", verbose=False)
    assert not sa_yolo.check(scenes).problems
    assert len(list(sa_yolo.load(run.best).predict(scenes / "images/test"))) == scores.images == 4
    assert capture_host_state() == before
    assert capsys.readouterr() == ("", "")

    actual, expected = read_checkpoint(run.last), read_checkpoint("command/last.ckpt")
    torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=0)
    assert Path("call/config.yaml").read_text() == Path("command/config.yaml").read_text()
    assert scores.as_dict() | {"fps": 0} == json.loads(Path("command-test/metrics.json").read_text()) | {"fps": 0}
    assert str(replace(run, folder=Path("command"), best=Path("command/best.ckpt"))) in printed
    assert run.history[0]["train/loss"] == pytest.approx(read_history("command")[0]["train/loss"])
    assert counter.epochs == run.best_epoch == 1
    assert "val/map50" in next(Path("logs").rglob("metrics.csv")).read_text()


def test_fit_reraises_keyboard_interrupt(scenes):
    class Interrupt(Callback):
        def on_train_batch_start(self, *_):
            raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        sa_yolo.fit(scenes, **TINY_SETTINGS, callbacks=[Interrupt()], trainer={"deterministic": True})
    assert signal.getsignal(signal.SIGINT) is handler
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"imagesize": 64}, "Did you mean image_size?"),
        ({"optimization": {"learningrate": 1}}, "learningrate"),
        ({"batch_size": "many"}, "batch_size"),
        ({"arch": object()}, "A setting is"),
        ({"trainer": {"max_epoch": 2}}, "max_epoch"),
    ],
)
def test_fit_error_names_invalid_argument(scenes, arguments, words):
    with pytest.raises(sa_yolo.UserError, match=words):
        sa_yolo.fit(scenes, **arguments)
    assert not Path("runs").exists()


def test_fit_repeats_small_dataset_only_without_run_length(scenes):
    class StopImmediately(Callback):
        def on_train_batch_start(self, trainer, *_):
            raise ZeroDivisionError(trainer.max_epochs, trainer.num_training_batches)

    for epochs, expected in ((None, (100, 12)), (7, (7, 4))):
        with pytest.raises(ZeroDivisionError) as stop:
            sa_yolo.fit(
                scenes, **TINY_SETTINGS, epochs=epochs, optimization=Optimization(), callbacks=[StopImmediately()]
            )
        assert stop.value.args == expected


def test_public_names_have_docstrings():
    for name in sa_yolo.__all__:
        assert len(getattr(sa_yolo, name).__doc__) > 30, name
