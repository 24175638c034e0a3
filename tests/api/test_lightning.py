"""`DetectionModule` and `DetectionData` under the stock LightningCLI, Trainer and Tuner."""

import copy
import json
from dataclasses import FrozenInstanceError, fields, is_dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning import Callback, Trainer
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner

import sa_yolo
from sa_yolo import DetectionData, DetectionModule
from sa_yolo.api.config_parser import resolve_settings
from sa_yolo.config.settings import DataSettings, ModelSettings, Optimization
from sa_yolo.core.metadata import METADATA_KEY
from tests.support import TINY, TINY_SETTINGS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
TRAINER_ARGUMENTS = {
    "accelerator": "cpu",
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
    "logger": False,
    "num_sanity_val_steps": 0,
    "limit_train_batches": 2,
    "limit_val_batches": 0,
}
STEM_WEIGHT = "network.backbone.stem.conv.weight"


class StepRecorder(Callback):
    """Records the learning rate of the first parameter group, and the stem's weight, before each optimizer step."""

    def __init__(self):
        self.learning_rates, self.weights = [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.learning_rates.append(optimizer.param_groups[0]["lr"])
        self.weights.append(module.get_parameter(STEM_WEIGHT).detach().clone())


def run_lightning_cli(*arguments, callbacks=(), run=True):
    defaults = TRAINER_ARGUMENTS | {"callbacks": list(callbacks)}
    options = {
        "trainer_defaults": defaults,
        "save_config_kwargs": {"overwrite": True},
        "seed_everything_default": False,
    }
    return LightningCLI(DetectionModule, DetectionData, args=list(map(str, arguments)), run=run, **options)


def build_trainer(**arguments):
    return Trainer(**TRAINER_ARGUMENTS | arguments)


def build_tiny_pair(scenes, module_class=DetectionModule):
    return module_class(arch="sa-yolo11n", pretrained="none"), DetectionData(scenes, image_size=64, batch_size=4)


def test_lightning_cli_has_a_flag_for_every_setting(scenes):
    parser = run_lightning_cli("--data.path", scenes, run=False).parser
    for section, settings_class in (("model", ModelSettings), ("data", DataSettings)):
        for field in fields(settings_class):
            assert f"--{section}.{field.name}" in parser._option_string_actions
            for nested_field in fields(field.type) if is_dataclass(field.type) else ():
                value = getattr(field.type(), nested_field.name)
                flag = f"--{section}.{field.name}.{nested_field.name}={json.dumps(value)}"
                assert parser.parse_args([flag])[section][field.name] == {nested_field.name: value}
    assert parser.parse_args(["--model.attention=se", "--model.box_loss=nwd"]).model.box_loss == "nwd"


def test_lightning_cli_flags_override_config_and_checkpoint(scenes):
    flags = ["--data.path", scenes, *TINY, "--model.optimization.momentum=0.8", "--model.max_detections=7"]
    cli = run_lightning_cli("fit", *flags, "--model.backend=torch", "--data.workers=0", "--trainer.max_epochs=1")
    cli.trainer.save_checkpoint("last.ckpt")
    checkpoint = torch.load("last.ckpt", weights_only=True)
    assert not [key for key in checkpoint if "hyper" in key or "hparams" in key]
    assert "backend" not in checkpoint[METADATA_KEY]["settings"]["model"]
    assert "workers" not in checkpoint[METADATA_KEY]["settings"]["data"]

    cli = run_lightning_cli("test", "--data.path", scenes, "--model.max_detections=3", "--ckpt_path=last.ckpt")
    settings = cli.model.settings
    assert (settings.max_detections, settings.optimization.momentum, settings.backend) == (3, 0.8, "auto")

    flags = ["--model.config=best", "--data.config=best", "--data.batch_size=8", "--data.augmentation.scale=0.25"]
    cli = run_lightning_cli("--data.path", scenes, *flags, run=False)
    assert cli.model.settings == resolve_settings(["best"]).model
    data_settings = cli.datamodule.settings
    assert (data_settings.batch_size, data_settings.augmentation.scale, data_settings.augmentation.mosaic) == (
        8,
        0.25,
        0.7,
    )


def test_lightning_cli_optimizer_replaces_schedule_across_resume(scenes):
    flags = ["fit", "--data.path", scenes, *TINY, "--optimizer=Adam", "--optimizer.lr=0.01"]
    flags += ["--lr_scheduler=ExponentialLR", "--lr_scheduler.gamma=0.5"]
    recorder = StepRecorder()
    cli = run_lightning_cli(*flags, "--trainer.max_epochs=2", callbacks=[recorder])
    assert recorder.learning_rates == [0.01, 0.01, 0.005, 0.005]
    assert (recorder.weights[1] - recorder.weights[0]).abs().max() == pytest.approx(0.01, rel=1e-3)
    cli.trainer.save_checkpoint("last.ckpt")

    recorder = StepRecorder()
    cli = run_lightning_cli(*flags, "--trainer.max_epochs=3", "--ckpt_path=last.ckpt", callbacks=[recorder])
    assert recorder.learning_rates == [0.0025, 0.0025]
    assert not torch.equal(*recorder.weights)
    assert cli.trainer.optimizers[0].state[cli.model.get_parameter(STEM_WEIGHT)]["step"] == 6


class CustomOptimizer(DetectionModule):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4, momentum=0.5)


class CustomScheduler(DetectionModule):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


@pytest.mark.parametrize(
    ("module_class", "expected"), [(CustomOptimizer, [1e-4] * 2), (CustomScheduler, [0.005, 0.0025])]
)
def test_configure_optimizers_override_controls_learning_rates(scenes, module_class, expected):
    recorder = StepRecorder()
    module, data = build_tiny_pair(scenes, module_class)
    build_trainer(max_epochs=1, callbacks=[recorder]).fit(module, datamodule=data)
    assert recorder.learning_rates == expected


class CustomLearningRate(DetectionModule):
    def __init__(self, lr=0.001, **settings):
        super().__init__(**settings)
        self.save_hyperparameters()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


@pytest.fixture
def custom_checkpoint(scenes):
    trainer = build_trainer(max_epochs=1)
    module = CustomLearningRate(0.003, arch="sa-yolo11n", pretrained="none")
    trainer.fit(module, datamodule=DetectionData(scenes, image_size=64, batch_size=4))
    trainer.save_checkpoint("custom.ckpt")
    return "custom.ckpt"


def test_load_from_checkpoint_restores_subclass_hyperparameters(custom_checkpoint):
    assert CustomLearningRate.load_from_checkpoint(custom_checkpoint).hparams.lr == 0.003
    assert CustomLearningRate.load_from_checkpoint(custom_checkpoint, lr=0.5).hparams.lr == 0.5
    assert DetectionModule.load_from_checkpoint(custom_checkpoint).settings.arch == "sa-yolo11n"


class AuxiliaryHead(DetectionModule):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.offset = torch.nn.Parameter(torch.ones(3))

    def training_step(self, batch, batch_index):
        return super().training_step(batch, batch_index) + self.offset.square().sum()

    def configure_callbacks(self):
        return []


def test_subclass_parameters_are_trained_and_restored(scenes, caplog):
    module, data = build_tiny_pair(scenes, AuxiliaryHead)
    trainer = build_trainer(max_epochs=1)
    trainer.fit(module, datamodule=data)
    trainer.save_checkpoint("auxiliary.ckpt")
    assert (module.offset < 1).all()
    assert torch.equal(AuxiliaryHead.load_from_checkpoint("auxiliary.ckpt").offset, module.offset)
    assert sa_yolo.load("auxiliary.ckpt").class_names == data.class_names
    assert "AuxiliaryHead.configure_callbacks omits super()" in caplog.text


def test_resume_rejects_different_optimizer(custom_checkpoint, scenes):
    with pytest.raises(sa_yolo.UserError, match="custom optimizer"):
        sa_yolo.fit(resume=custom_checkpoint, epochs=3, verbose=False)
    trainer = build_trainer(max_epochs=1)
    module, data = build_tiny_pair(scenes)
    trainer.fit(module, datamodule=data)
    trainer.save_checkpoint("builtin.ckpt")
    arguments = ["--data.path", scenes, "--trainer.max_epochs=2", "--optimizer=AdamW", "--ckpt_path=builtin.ckpt"]
    with pytest.raises(sa_yolo.UserError, match="built-in optimizer"):
        run_lightning_cli("fit", *arguments, "--model.arch=sa-yolo11n", "--model.pretrained=none")


def test_lr_find_sets_learning_rate_for_next_fit(scenes, monkeypatch):
    module, data = build_tiny_pair(scenes)
    recorder, swept = StepRecorder(), StepRecorder()
    monkeypatch.setattr(
        module, "on_before_optimizer_step", lambda optimizer: swept.on_before_optimizer_step(None, module, optimizer)
    )
    trainer = build_trainer(max_epochs=2, limit_train_batches=8, limit_val_batches=1, callbacks=[recorder])
    finder = Tuner(trainer).lr_find(module, datamodule=data, min_lr=1e-5, max_lr=1e-2, num_training=14)
    assert swept.learning_rates == pytest.approx(finder.results["lr"])
    assert len(swept.learning_rates) == 14
    assert torch.equal(module.get_parameter(STEM_WEIGHT), swept.weights[0])
    assert module.hparams.optimization["learning_rate"] == finder.suggestion()

    trainer.fit(module, datamodule=data)
    assert trainer.global_step == 16
    assert recorder.learning_rates[8] == pytest.approx(finder.suggestion() * 0.505)
    assert not torch.equal(recorder.weights[0], recorder.weights[-1])


def test_scale_batch_size_changes_the_loaders(scenes):
    module, data = build_tiny_pair(scenes)
    tuner = Tuner(build_trainer(max_epochs=1, limit_train_batches=1.0))
    batch_size = tuner.scale_batch_size(module, datamodule=data, steps_per_trial=1, init_val=2, max_trials=2)
    assert len(next(iter(data.train_dataloader())).images) == batch_size == data.hparams.batch_size


def test_hparams_log_resolved_recipe(scenes):
    module, data = build_tiny_pair(scenes)
    assert (module.hparams.arch, data.hparams.batch_size) == ("sa-yolo11n", 4)
    logger = CSVLogger("logs")
    build_trainer(max_steps=1, logger=logger).fit(module, datamodule=data)
    logged = yaml.full_load(Path(logger.log_dir, "hparams.yaml").read_text())
    assert (logged["optimization"]["optimizer"], logged["padding"]) == ("muon", "tight")
    assert not logged.keys() & {"backend", "compile", "cuda_graphs", "workers"}


def test_predict_matches_detector_in_original_pixels(trained, demo_scenes):
    module = DetectionModule.load_from_checkpoint(trained / "best.ckpt")
    batches = build_trainer().predict(module, datamodule=DetectionData(demo_scenes))
    predictions = [prediction for batch in batches for prediction in batch]
    assert len(predictions) == 21
    detector = sa_yolo.load(trained / "best.ckpt")
    box_errors = []
    for prediction in predictions:
        (expected,) = detector.predict(prediction.path)
        assert (prediction.width, prediction.height) == (expected.width, expected.height)
        if prediction.names == expected.names != []:
            box_errors.append(np.abs(prediction.boxes[0] - expected.boxes[0]).max())
    assert len(box_errors) >= 10
    assert np.median(box_errors) < 2


def test_config_applies_below_explicit_arguments(scenes):
    expected = resolve_settings(["best"], [f"--data.path={scenes}"])
    assert DetectionModule(config="best").settings == expected.model
    assert DetectionData(scenes, config="best").settings == expected.data
    settings = DetectionModule(config="best", second_look=False, optimization={"backbone_rate": 0.1}).settings
    assert (settings.second_look, settings.optimization.backbone_rate) == (False, 0.1)
    assert settings.optimization.learning_rate == 0.006

    Path("recipe.yaml").write_text(f"model.optimization.learning_rate: 1e-3\ndata: {{path: {scenes}, batch_size: 2}}\n")
    assert DetectionModule(config=Path("recipe.yaml")).learning_rate == 0.001
    assert DetectionData(config="recipe.yaml").settings.path == str(scenes)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("model:\n  arch: yolo11n\n   grid: 2\n", r"bad\.yaml, line 3"),
        ("data:\n  split_ratios: [8, 1\nmodel: {}\n", r"bad\.yaml, line 3.* at line 2"),
        ("- model\n", r"bad\.yaml must contain a mapping"),
        ("modle: {arch: yolo11n}\n", "modle"),
    ],
)
def test_invalid_config_names_the_file_and_line(content, expected):
    Path("bad.yaml").write_text(content)
    with pytest.raises(sa_yolo.UserError, match=expected):
        DetectionModule(config="bad.yaml")
    with pytest.raises(sa_yolo.UserError, match=expected):
        sa_yolo.fit(config="bad.yaml")


def test_fit_builds_one_trainer_from_immutable_settings(scenes, monkeypatch, capsys):
    trainers, initialize = [], Trainer.__init__
    flags = [f"--data.path={scenes}", *TINY, "--model.optimization.usual_epochs=1", "--trainer.limit_train_batches=1"]
    settings = resolve_settings([], flags)
    original = copy.deepcopy(settings)
    monkeypatch.setattr(
        Trainer, "__init__", lambda self, **options: trainers.append(self) or initialize(self, **options)
    )
    run = sa_yolo.fit(config=settings)
    assert len(trainers) == 1
    assert settings == original
    with pytest.raises(FrozenInstanceError):
        Optimization().learning_rate = 1

    output = capsys.readouterr()
    assert output.out.startswith("Epoch 1/1  train loss")
    assert set(run.notes) <= set(output.err.splitlines())


def test_quiet_fit_logs_to_the_hosts_handlers(scenes, caplog, capsys):
    caplog.set_level("INFO", "sa_yolo")
    run = sa_yolo.fit(scenes, **TINY_SETTINGS, epochs=1, trainer={"limit_train_batches": 1}, verbose=False)
    assert set(run.notes) <= set(caplog.messages)
    assert any(message.startswith("Epoch 1/1") for message in caplog.messages)
    assert capsys.readouterr() == ("", "")
