"""Training and prediction as they run on a GPU, with fake tensors: mixing CPU and CUDA tensors raises an error."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from lightning import Callback

import sa_yolo
from sa_yolo.config.settings import TRAINER_DEFAULTS, LossGains
from sa_yolo.core.metadata import ModelMetadata
from sa_yolo.losses.terms import Targets
from sa_yolo.torch_inference import runtime as pytorch
from sa_yolo.training.ema_callback import EmaCallback
from sa_yolo.training.muon import Muon
from sa_yolo.training.trainer import build_trainer, contain_lightning_effects
from sa_yolo_kernels import SimAMWS
from tests.kernels.fake_cuda import GPU, FakeGpu, FakeGpuStrategy, enter_fake_mode, mock_gpu_queries
from tests.models.weight_folders import write_weight_directory

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")

MIXED_DEVICES = "(?i)(different|same) device"


class StepCompleted(Exception):
    pass


class CpuGradientFunction(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * torch.full(grad.shape, 2.0))


class StopAfterOneStep(Callback):
    """The end of an epoch reads the losses, which fake tensors do not have."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step:
            raise StepCompleted


@pytest.fixture(autouse=True)
def mock_gpu(monkeypatch):
    mock_gpu_queries(monkeypatch)


@pytest.fixture
def kernel_inputs(monkeypatch):
    """The device and dtype of each feature map that reaches SimAMWS."""
    seen = []
    forward = SimAMWS.forward

    def spy(layer, x):
        seen.append((x.device, x.dtype))
        return forward(layer, x)

    monkeypatch.setattr(SimAMWS, "forward", spy)
    return seen


def predict_one_batch(monkeypatch):
    monkeypatch.setattr(pytorch, "_to_numpy", lambda outputs: outputs)
    network = sa_yolo.build_model("sa-yolo11n", 2)
    mock_gpu = ModelMetadata(network.spec.as_dict(), ["a", "b"], 64)
    with enter_fake_mode():
        runtime = pytorch.TorchRuntime(network, mock_gpu, str(GPU))
        return runtime(np.zeros((2, 64, 96, 3), np.uint8))


def train_one_step(scenes, teacher=None):
    module = sa_yolo.DetectionModule(arch="sa-yolo11n", pretrained="none", teacher=teacher, cuda_graphs=False)
    data = sa_yolo.DetectionData(scenes, image_size=64, batch_size=2, workers=0)
    with ExitStack() as stack:
        options = {
            "accelerator": FakeGpu(),
            "strategy": FakeGpuStrategy(stack),
            "max_epochs": 1,
            "limit_val_batches": 0,
        }
        trainer = build_trainer(TRAINER_DEFAULTS | options, [StopAfterOneStep()])
        with pytest.raises(StepCompleted), contain_lightning_effects():
            trainer.fit(module, datamodule=data)
    return trainer


@pytest.mark.parametrize("start", ["from scratch", "with a teacher"])
def test_default_training_step_stays_on_gpu(scenes, kernel_inputs, start):
    """The default teacher is a download, so a tiny transformer replaces it."""
    teacher = None
    if start == "with a teacher":
        teacher, _ = write_weight_directory("test_vit")
    trainer = train_one_step(scenes, teacher)
    optimizer = trainer.optimizers[0]
    (averaging,) = (callback for callback in trainer.callbacks if isinstance(callback, EmaCallback))
    weights = [weight for weight in trainer.lightning_module.parameters() if weight.requires_grad]
    assert isinstance(optimizer, Muon)
    assert averaging.update_count == 1
    assert {weight.device for weight in weights} == {GPU}
    assert all(optimizer.state[weight] for weight in weights), "each weight has had its gradient and its step"
    assert kernel_inputs == [(GPU, torch.bfloat16)] * 3


def test_anchor_based_loss_stays_on_gpu():
    """Fake tensors have no values, so a host read, which would break a CUDA graph, fails here too."""
    network = sa_yolo.build_model("yolov5n-p2-asff-edam", 2)
    with enter_fake_mode():
        boxes, labels = torch.rand(2, 32, 4, device=GPU), torch.zeros(2, 32, dtype=torch.int64, device=GPU)
        targets = Targets(boxes, labels, torch.zeros((), device=GPU))
        terms = network.to(GPU).compute_losses(torch.rand(2, 3, 64, 64, device=GPU), targets, LossGains())
    assert {term.device for term in terms.values()} == {GPU}


def test_prediction_stays_on_gpu(monkeypatch, kernel_inputs):
    boxes, scores = predict_one_batch(monkeypatch)
    assert (boxes.device, boxes.dtype) == (GPU, torch.float32)
    assert (scores.device, scores.shape[2]) == (GPU, 2)
    assert kernel_inputs == [(GPU, torch.bfloat16)] * 3


def test_cpu_tensor_in_training_step_raises(scenes, monkeypatch):
    monkeypatch.setattr(SimAMWS, "forward", lambda layer, x: x + torch.zeros(x.shape[3]))
    with pytest.raises(RuntimeError, match=MIXED_DEVICES):
        train_one_step(scenes)
    with pytest.raises(RuntimeError, match=MIXED_DEVICES):
        predict_one_batch(monkeypatch)


def test_cpu_tensor_in_backward_or_foreach_raises():
    with enter_fake_mode():
        weight = torch.ones(3, device=GPU, requires_grad=True)
        with pytest.raises(RuntimeError, match=MIXED_DEVICES):
            torch._foreach_lerp_([torch.ones(3)], [weight.detach()], 0.5)
        with pytest.raises(RuntimeError, match=MIXED_DEVICES):
            CpuGradientFunction.apply(weight).sum().backward()
