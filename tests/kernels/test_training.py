"""`fit` through the kernels, on a GPU if there is one, or else in Triton's interpreter."""

from collections import Counter
from unittest import mock

import pytest

from sa_yolo.models.layers.blocks import set_fused_batch_norm
from sa_yolo_kernels.batch_norm_act import launch as batch_norm_launch
from sa_yolo_kernels.simam import launch, reference, self_check
from tests.kernels.test_values import TOLERANCE
from tests.support import TINY, read_history, run_cli

STEPS = 3


def assert_outputs_close(result, expected):
    if isinstance(result, tuple):  # the output, and the statistics
        result, expected = result[0], expected[0]
    assert (result - expected).abs().max() <= TOLERANCE[result.dtype] * expected.abs().max()


@pytest.fixture
def launches(monkeypatch):
    """Count a run's launches of each kernel, and compare each with the reference on the same tensors."""
    counts = Counter()

    def wrap_kernel(name):
        kernel = getattr(launch, name)

        def checked_kernel(*arguments):
            result = kernel(*arguments)
            if arguments[0].shape != self_check._SHAPE:
                counts[name] += 1
                assert_outputs_close(result, getattr(reference, name)(*arguments))
            return result

        monkeypatch.setattr(launch, name, checked_kernel)

    wrap_kernel("forward")
    wrap_kernel("backward")
    return counts


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 0.005), ("bf16-mixed", 0.02)])
def test_fit_losses_match_between_backends(scenes, launches, capsys, monkeypatch, precision, tolerance):
    # Only the first batch norm is fused, because the interpreter takes minutes for all 77.
    monkeypatch.setattr(
        "sa_yolo.training.module.set_fused_batch_norm",
        lambda network, is_enabled: set_fused_batch_norm(next(network.backbone.children()), is_enabled),
    )
    monkeypatch.setattr(batch_norm_launch, "run_backward", mock.Mock(wraps=batch_norm_launch.run_backward))
    # One SimAMWS layer with four slices, because the interpreter is slow for each slice.
    small = ["--model.placement=[p3]", "--model.grid=2", "--data.batch_size=2", "--data.workers=0"]
    short = ["--epochs=1", f"--trainer.limit_train_batches={STEPS}", f"--trainer.precision={precision}"]
    short.append("--model.cuda_graphs=false")  # `launches` reads values on the host
    for backend in ("torch", "triton"):
        assert not launches
        run_cli("fit", scenes, *TINY, *small, *short, f"--model.backend={backend}", "--out", backend)

    assert launches["backward"] == batch_norm_launch.run_backward.call_count == STEPS
    assert "".join(capsys.readouterr()).count("SimAMWS in Triton") == 1
    (triton_metrics,) = read_history("triton")
    (torch_metrics,) = read_history("torch")
    # Only the training losses: after three steps from scratch, rounding dominates the val losses.
    for name in ("train/box_loss", "train/cls_loss", "train/dfl_loss"):
        assert triton_metrics[name] == pytest.approx(torch_metrics[name], rel=tolerance), name
