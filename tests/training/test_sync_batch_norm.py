import copy

import pytest
import torch
from lightning import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn

import sa_yolo
from sa_yolo.config.settings import ModelSettings
from sa_yolo.models.detection_model import calibrate_batch_norm
from sa_yolo.training.trainer import check_trainer


@pytest.fixture(params=["own", "mobilenetv4_conv_small"])
def network(request):
    network = sa_yolo.build_model("sa-yolo11n", 2, backbone=request.param)
    calibrate_batch_norm(network, torch.rand(4, 3, 64, 64))
    return network.eval()


def create_trainer():
    return Trainer(accelerator="cpu", devices=2, strategy="ddp", sync_batchnorm=True, logger=False)


@torch.no_grad()
def test_sync_batch_norm_preserves_network(network):
    images = torch.rand(2, 3, 64, 64)
    expected = network(images).boxes
    layer_types, keys = [type(layer) for layer in network.modules()], list(network.state_dict())
    trainer = create_trainer()
    check_trainer(trainer, ModelSettings(), network)
    plugin = trainer.strategy._layer_sync

    network = plugin.apply(network)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules())
    assert list(network.state_dict()) == keys
    torch.testing.assert_close(network(images).boxes, expected)
    torch.testing.assert_close(copy.deepcopy(network).fuse()(images).boxes, expected, rtol=1e-3, atol=0.1)

    network.double().float().train()(images)  # replaces the buffers, and then updates them
    state = copy.deepcopy(network.state_dict())
    network = plugin.revert(network)
    assert [type(layer) for layer in network.modules()] == layer_types
    torch.testing.assert_close(network.state_dict(), state, rtol=0, atol=0)


def test_sync_batch_norm_rejects_cpu_training():
    trainer = create_trainer()
    trainer.state.fn = TrainerFn.FITTING
    with pytest.raises(sa_yolo.UserError, match="sync_batchnorm true requires GPUs"):
        check_trainer(trainer, ModelSettings(), sa_yolo.build_model("sa-yolo11n", 1))
