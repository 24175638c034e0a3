import pytest
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

import sa_yolo
from sa_yolo import DetectionData, DetectionModule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


def test_module_lifecycle_under_user_trainer(scenes):
    module, data = DetectionModule(arch="sa-yolo11n", pretrained="none", grid=2), DetectionData(scenes, image_size=64)
    saver = ModelCheckpoint("saved", monitor="val/loss")
    trainer = Trainer(max_epochs=1, callbacks=[saver], **QUIET)
    trainer.fit(module, datamodule=data)
    (tested,) = trainer.test(module, datamodule=data, verbose=False)
    assert trainer.logged_metrics.keys() >= {"test/map50", "test/loss"}

    # Testing left the module whole, with the averaged weights that were saved.
    loaded = DetectionModule.load_from_checkpoint(saver.best_model_path)
    torch.testing.assert_close(dict(loaded.state_dict()), dict(module.state_dict()), rtol=0, atol=0)
    assert loaded.settings.grid == 2
    assert loaded.eval()(torch.zeros(1, 3, 64, 64, dtype=torch.uint8)).scores.shape == (1, 84, 1)
    assert sa_yolo.load(saver.best_model_path).class_names == data.class_names

    # The checkpoint alone says what the network and the frames are.
    fresh = {"model": DetectionModule(pretrained="none"), "datamodule": DetectionData(scenes)}
    assert Trainer(**QUIET).test(**fresh, ckpt_path=saver.best_model_path, verbose=False) == [tested]
    resumed = Trainer(max_epochs=2, enable_checkpointing=False, logger=False, **QUIET)
    resumed.fit(DetectionModule(pretrained="none"), datamodule=DetectionData(scenes), ckpt_path=saver.best_model_path)
    assert resumed.global_step == 8


def test_load_from_checkpoint_accepts_cli_checkpoint(trained, demo_scenes):
    module = DetectionModule.load_from_checkpoint(trained / "best.ckpt")
    (scores,) = Trainer(logger=False, **QUIET).test(module, datamodule=DetectionData(demo_scenes), verbose=False)
    assert scores["test/map50"] > 0.5


def test_module_misuse_raises_user_error(scenes):
    with pytest.raises(sa_yolo.UserError, match="Did you mean arch"):
        DetectionModule(arc="yolo11n")
    with pytest.raises(sa_yolo.UserError, match="no network yet"):
        DetectionModule()(torch.zeros(1, 3, 64, 64))
    with pytest.raises(sa_yolo.UserError, match="datamodule="):
        Trainer(max_epochs=1, logger=False, **QUIET).fit(DetectionModule(), [])
