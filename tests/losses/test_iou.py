import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torchvision import ops

from sa_yolo.losses import complete_iou_loss, unified_iou_loss, unified_iou_scale
from sa_yolo.losses.iou import BOX_LOSSES

centred_boxes = st.tuples(*[st.floats(0, 60)] * 2, *[st.floats(1, 80)] * 2)


def compute_corners(box, factor=1.0):
    x, y, width, height = box
    half_width, half_height = factor * width / 2, factor * height / 2
    return torch.tensor([[x - half_width, y - half_height, x + half_width, y + half_height]], dtype=torch.float64)


@given(centred_boxes, centred_boxes, st.floats(0, 1))
def test_unified_iou_follows_equations_9_to_12(first, second, progress):
    alpha = 1 + 0.5 * math.cos(math.pi * progress)
    expected = 1 - ops.box_iou(compute_corners(first, alpha), compute_corners(second, alpha))[0]
    torch.testing.assert_close(
        unified_iou_loss(compute_corners(first), compute_corners(second), progress=progress), expected
    )


def test_unified_iou_scale_decays_with_progress():
    assert [unified_iou_scale(progress) for progress in (0, 0.5, 1)] == [1.5, 1, 0.5]
    with pytest.raises(ValueError, match="progress"):
        unified_iou_scale(30)


@given(centred_boxes, centred_boxes)
def test_complete_iou_matches_torchvision(first, second):
    expected = ops.complete_box_iou_loss(compute_corners(first), compute_corners(second))
    torch.testing.assert_close(
        complete_iou_loss(compute_corners(first), compute_corners(second)), expected, atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize("loss", [complete_iou_loss, lambda a, b: unified_iou_loss(a, b, 0.1)])
def test_box_loss_is_finite_for_degenerate_inputs(loss):
    predicted = torch.tensor([[0, 0, 400, 400], [5, 5, 5, 5], [1, 1, 9, 9]], dtype=torch.float16, requires_grad=True)
    values = loss(predicted, torch.tensor([[0, 0, 400, 400], [0, 0, 0, 0], [0, 0, 0, 0]], dtype=torch.float16))
    values.sum().backward()
    assert values[0] == 0
    assert values.isfinite().all()
    assert predicted.grad.isfinite().all()


def compute_reference_losses(first, second):
    """EIoU, SIoU and WIoU v1 from their papers, on centres and sizes."""
    (x, y, w, h), (tx, ty, tw, th) = first, second
    iou = ops.box_iou(compute_corners(first), compute_corners(second)).item()
    hull_w = max(x + w / 2, tx + tw / 2) - min(x - w / 2, tx - tw / 2)
    hull_h = max(y + h / 2, ty + th / 2) - min(y - h / 2, ty - th / 2)
    sigma = math.hypot(x - tx, y - ty)
    nearness = sigma**2 / (hull_w**2 + hull_h**2)
    angle = 1 - 2 * math.sin(math.asin(abs(y - ty) / sigma) - math.pi / 4) ** 2
    distance = sum(1 - math.exp(-(2 - angle) * rho**2) for rho in ((x - tx) / hull_w, (y - ty) / hull_h))
    shape = sum((1 - math.exp(-abs(a - b) / max(a, b))) ** 4 for a, b in ((w, tw), (h, th)))
    efficient = 1 - iou + nearness + (w - tw) ** 2 / hull_w**2 + (h - th) ** 2 / hull_h**2
    return efficient, 1 - iou + (distance + shape) / 2, math.exp(nearness) * (1 - iou), 1 - iou


@given(centred_boxes, centred_boxes)
def test_iou_variants_match_reference(first, second):
    assume(math.dist(first[:2], second[:2]) > 0.5)
    pair, (efficient, scylla, _, _) = (
        (compute_corners(first), compute_corners(second)),
        compute_reference_losses(first, second),
    )
    expected = {
        "giou": ops.generalized_box_iou_loss(*pair).item(),
        "diou": ops.distance_box_iou_loss(*pair).item(),
        "eiou": efficient,
        "siou": scylla,
        "uciou": ops.complete_box_iou_loss(compute_corners(first, 1.5), compute_corners(second, 1.5)).item(),
    }
    assert {name: BOX_LOSSES[name](*pair, 0.0, None).item() for name in expected} == pytest.approx(expected, abs=1e-5)


def test_wise_iou_normalizes_by_masked_mean():
    predictions, target = [(21, 20, 20, 20), (26, 23, 20, 25), (90, 90, 5, 5)], (20, 20, 20, 20)
    _, _, first_version, iou_losses = zip(
        *(compute_reference_losses(predicted, target) for predicted in predictions), strict=True
    )
    outliers = [loss / ((iou_losses[0] + iou_losses[1]) / 2) for loss in iou_losses]
    expected = [beta / (3 * 1.9 ** (beta - 3)) * loss for beta, loss in zip(outliers, first_version, strict=True)]
    values = BOX_LOSSES["wiou"](
        torch.cat([compute_corners(predicted) for predicted in predictions]),
        compute_corners(target),
        0,
        torch.tensor([True, True, False]),
    )
    assert values.tolist() == pytest.approx(expected, rel=1e-5)
