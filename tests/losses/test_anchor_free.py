"""Label assignment and the anchor-free loss, against reference loops."""

import pytest
import torch
from torch.nn import functional
from torchvision import ops

import sa_yolo
from sa_yolo.config.settings import LossGains
from sa_yolo.losses import assigner
from sa_yolo.losses.anchor_free import compute_anchor_free_loss
from sa_yolo.losses.iou import BOX_LOSSES
from sa_yolo.losses.terms import Targets


def compute_terms(output, boxes, labels, box_loss, progress):
    return list(
        compute_anchor_free_loss(output, Targets(boxes, labels, progress), BOX_LOSSES[box_loss], LossGains()).values()
    )


@pytest.fixture
def case():
    output = sa_yolo.build_model("yolo11n", 3).double()(torch.rand(3, 3, 96, 96, dtype=torch.float64))
    reach = torch.rand_like(output.boxes) * 25 + 2
    predicted = torch.cat([output.centres - reach[..., :2], output.centres + reach[..., 2:]], 2)
    output = output._replace(boxes=predicted, class_logits=torch.randn_like(output.class_logits))
    boxes = [[[10, 10, 60, 50], [14, 12, 62, 55], [69, 69, 75, 74]], [[0, 30, 96, 70], [0] * 4, [0] * 4], [[0] * 4] * 3]
    return output, torch.tensor(boxes, dtype=torch.float64), torch.tensor([[0, 2, 1], [1, -1, -1], [-1] * 3])


def compute_reference_targets(output, boxes, labels):
    """{(image, box, anchor point): class target}"""
    targets = {}
    for image in range(len(boxes)):
        claims = {}
        for box_index in (labels[image] >= 0).nonzero().flatten().tolist():
            box = boxes[image, box_index]
            options = []
            for point, centre in enumerate(output.centres):
                if all(abs(centre[k] - (box[k] + box[k + 2]) / 2) < max(box[k + 2] - box[k], 16) / 2 for k in (0, 1)):
                    overlap = max(0, 1 - ops.complete_box_iou_loss(output.boxes[image, point], box).item())
                    score = output.class_logits[image, point, labels[image, box_index]].sigmoid().item()
                    options.append((score**0.5 * overlap**6, overlap, point))
            for alignment, overlap, point in sorted(options, reverse=True)[:10]:
                claims[point] = max(claims.get(point, (-1,)), (overlap, alignment, box_index))
        for point, (_, alignment, box_index) in claims.items():
            box_claims = [claim for claim in claims.values() if claim[2] == box_index]
            targets[image, box_index, point] = (
                alignment * max(c[0] for c in box_claims) / (max(c[1] for c in box_claims) + 1e-9)
            )
    return {key: value for key, value in targets.items() if value > 0}


@pytest.mark.parametrize("max_pairs", [1, 1 << 23])
def test_label_assignment_matches_reference(case, max_pairs, monkeypatch):
    monkeypatch.setattr(assigner, "_MAX_PAIRS", max_pairs)
    point_indices, weights, _ = assigner.assign_labels(*case)
    actual = {(i, b, point_indices[i, b, k].item()): weights[i, b, k].item() for i, b, k in weights.nonzero().tolist()}
    assert actual == pytest.approx(compute_reference_targets(*case), rel=1e-4)
    assert any(key[:2] == (0, 2) for key in actual), (
        "the 6x5 box contains no anchor point, and must still be assigned some"
    )


def test_loss_terms_match_reference(case):
    output, boxes, labels = case
    targets = compute_reference_targets(*case)
    class_targets = torch.zeros_like(output.class_logits)
    box_sum = side_sum = 0
    for (image, box_index, point), weight in targets.items():
        box, centre = boxes[image, box_index], output.centres[point]
        class_targets[image, point, labels[image, box_index]] = weight
        box_sum += weight * ops.complete_box_iou_loss(output.boxes[image, point], box)
        distances = (torch.cat([centre - box[:2], box[2:] - centre]) / output.strides[point]).clamp(0, 14.99)
        for logits, distance in zip(output.side_logits[image, point], distances, strict=True):
            low, fraction = distance.long(), distance % 1
            below = functional.cross_entropy(logits, low)
            above = functional.cross_entropy(logits, low + 1)
            side_sum += weight * ((1 - fraction) * below + fraction * above) / 4
    class_sum = functional.binary_cross_entropy_with_logits(output.class_logits, class_targets, reduction="sum")
    expected = torch.stack([7.5 * box_sum, 0.5 * class_sum, 1.5 * side_sum]) / sum(targets.values())
    torch.testing.assert_close(torch.stack(compute_terms(*case, "ciou", 0.3)), expected, rtol=1e-4, atol=0)


def test_progress_affects_only_uiou_box_term(case):
    early, late = (compute_terms(*case, "uiou", progress) for progress in (0, 1))
    assert early[0] < late[0]
    assert early[1:] == late[1:]


@pytest.mark.parametrize("arch", ["sa-yolo11n", "yolov5n", "yolov7", "ssd", "faster-rcnn"])
def test_empty_batch_gives_every_parameter_a_gradient(arch):
    model = sa_yolo.build_model(arch, 2)
    nothing = Targets(torch.zeros(1, 1, 4), torch.full((1, 1), -1), 0)
    terms = model.compute_losses(torch.rand(1, 3, 64, 64), nothing, LossGains())
    sum(terms.values()).backward()
    assert terms["box"] == 0
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)


def test_small_box_mode_assigns_targets_to_12_px_box():
    boxes, labels, totals = torch.tensor([[[50.0, 50, 62, 60]]]), torch.zeros(1, 1, dtype=torch.long), []
    for floor in (0.0, 0.2):
        model = sa_yolo.build_model("yolo11n", 3)
        if floor:
            model.enable_small_box_mode()
        totals.append(assigner.assign_labels(model(torch.rand(1, 3, 128, 128)), boxes, labels, floor).weights.sum())
    assert totals[0] < 0.001 < 0.3 < totals[1]
