"""Ignored regions in each family's loss, against float64 reference loops."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sa_yolo
from sa_yolo.config.settings import LossGains
from sa_yolo.losses.anchor_based import AnchorLoss
from sa_yolo.losses.anchor_free import compute_anchor_free_loss
from sa_yolo.losses.anchor_matching import match_by_cost, match_by_shape
from sa_yolo.losses.assigner import assign_labels
from sa_yolo.losses.ignored_regions import mask_unknown_objectness, merge_into_background
from sa_yolo.losses.iou import BOX_LOSSES
from sa_yolo.losses.outputs import AnchorFreeOutput, AnchorOutput
from sa_yolo.losses.terms import Targets

CLASSES = 3
LEVELS = ((4, 8, 8), (2, 4, 16), (1, 2, 32))
ANCHOR_POINTS = [
    ((column + 0.5) * stride, (row + 0.5) * stride, stride)
    for rows, columns, stride in LEVELS
    for row in range(rows)
    for column in range(columns)
]
# The first image has an object inside a crowd of its class, and class 2 unlabelled on the left. The second has only a
# region too small to contain an anchor point.
BOXES = torch.tensor(
    [
        [[10, 6, 31, 27], [5, 0, 47, 32], [0, 0, 30, 32], [41, 9, 62, 29]],
        [[45, 13, 50, 18], [0] * 4, [0] * 4, [0] * 4],
    ],
    dtype=torch.float64,
)
LABELS = torch.tensor([[0, -2, -4, 1], [-3, -1, -1, -1]])
WITH_REGIONS = Targets(BOXES, LABELS, 0.5)
WITHOUT_REGIONS = Targets(BOXES, LABELS.clamp(min=-1), 0.5)
UNIT_GAINS = LossGains(box=1, cls=1, dfl=1, obj=1)


def find_ignored_classes(image, x, y):
    classes = set()
    for (left, top, accepted_labels, bottom), label in zip(BOXES[image].tolist(), LABELS[image].tolist(), strict=True):
        along_x = abs(x - (left + accepted_labels) / 2) < max(accepted_labels - left, 16) / 2
        along_y = abs(y - (top + bottom) / 2) < max(bottom - top, 16) / 2
        if label < -1 and along_x and along_y:
            classes.add(-2 - label)
    return classes


def create_random_predictions(seed, per_point, width):
    """Return boxes around the anchor points, and logits."""
    generator = torch.Generator().manual_seed(seed)
    centres = torch.tensor(ANCHOR_POINTS, dtype=torch.float64)[:, :2].repeat_interleave(per_point, 0)
    reach = 3 + 12 * torch.rand(2, len(centres), 4, dtype=torch.float64, generator=generator)
    boxes = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], 2)
    return boxes, torch.randn(2, len(centres), width, dtype=torch.float64, generator=generator).requires_grad_()


def create_anchor_free_output(seed):
    boxes, logits = create_random_predictions(seed, 1, CLASSES)
    points = torch.tensor(ANCHOR_POINTS, dtype=torch.float64)
    return AnchorFreeOutput(boxes.new_zeros(*boxes.shape, 16), logits, boxes, points[:, :2], points[:, 2:])


@settings(max_examples=20)
@given(st.integers(0, 1000))
def test_anchor_free_loss_masks_only_ignored_scores(seed):
    output = create_anchor_free_output(seed)
    points, weights, _ = assign_labels(output, BOXES, WITHOUT_REGIONS.labels, 0.2)
    targets = {
        (image, points[image, box, rank].item(), LABELS[image, box].item()): weights[image, box, rank].item()
        for image, box, rank in weights.nonzero().tolist()
    }
    total = max(1, sum(targets.values()))
    expected = 0
    expected_gradient = torch.zeros_like(output.class_logits)
    for index in itertools.product(range(2), range(len(ANCHOR_POINTS)), range(CLASSES)):
        image, point, label = index
        if index in targets or label not in find_ignored_classes(image, *ANCHOR_POINTS[point][:2]):
            score = output.class_logits[index].sigmoid().item()
            target = targets.get(index, 0)
            expected -= (target * math.log(score) + (1 - target) * math.log(1 - score)) / total
            expected_gradient[index] = (score - target) / total

    terms = compute_anchor_free_loss(output, WITH_REGIONS, BOX_LOSSES["ciou"], UNIT_GAINS, is_small_box_mode=True)
    baseline = compute_anchor_free_loss(output, WITHOUT_REGIONS, BOX_LOSSES["ciou"], UNIT_GAINS, is_small_box_mode=True)
    assert terms["cls"].item() == pytest.approx(expected)
    torch.testing.assert_close(torch.autograd.grad(terms["cls"], output.class_logits)[0], expected_gradient)
    assert terms["cls"] < baseline["cls"]
    assert (terms["box"], terms["dfl"]) == (baseline["box"], baseline["dfl"])


def test_anchor_free_loss_has_no_host_synchronization():
    """Meta tensors hold no values, so whatever would break a CUDA graph fails on them."""
    output = AnchorFreeOutput(*(field.to("meta") for field in create_anchor_free_output(0)[:5]))
    targets = Targets(BOXES.to("meta"), LABELS.to("meta"), torch.zeros((), device="meta"))
    assert compute_anchor_free_loss(output, targets, BOX_LOSSES["uiou"], LossGains())["cls"].is_meta


@pytest.mark.parametrize("match", [match_by_shape, match_by_cost])
def test_anchor_loss_penalizes_only_labelled_classes(match):
    boxes, logits = create_random_predictions(0, 3, 5 + CLASSES)
    anchors = torch.tensor([[10.0, 12], [20, 20], [90, 90]], dtype=torch.float64).expand(3, 3, 2)
    output = AnchorOutput(logits, boxes, anchors, LEVELS)
    matches = list(zip(*(field.tolist() for field in match(output, BOXES, LABELS).drop_padding()[:3]), strict=True))
    matched = {(image, prediction) for image, _, prediction in matches}
    chances = logits.sigmoid().tolist()

    class_change = 0
    for image, box, prediction in matches:
        x, y, stride = ANCHOR_POINTS[prediction // 3]
        on_level = sum(ANCHOR_POINTS[other // 3][2] == stride for _, _, other in matches)
        for label in find_ignored_classes(image, x, y) - {LABELS[image, box].item()}:
            class_change += math.log(1 - chances[image][prediction][5 + label]) / CLASSES / on_level

    objectness_change = 0
    for image, prediction in itertools.product(range(2), range(3 * len(ANCHOR_POINTS))):
        x, y, stride = ANCHOR_POINTS[prediction // 3]
        ignored = find_ignored_classes(image, x, y)
        if ignored and (image, prediction) not in matched:
            objectness, *classes = chances[image][prediction][4:]
            absence = sum(-math.log(1 - objectness * classes[label]) for label in set(range(CLASSES)) - ignored)
            weight = {8: 4, 16: 1, 32: 0.4}[stride] / (2 * 3 * 64 * 32 / stride**2)
            objectness_change += weight * (absence + math.log(1 - objectness))

    terms = AnchorLoss(match, 1, 1)(output, WITH_REGIONS, BOX_LOSSES["ciou"], UNIT_GAINS)
    baseline = AnchorLoss(match, 1, 1)(output, WITHOUT_REGIONS, BOX_LOSSES["ciou"], UNIT_GAINS)
    changes = {name: (terms[name] - baseline[name]).item() for name in terms}
    assert changes == pytest.approx({"box": 0, "cls": class_change, "obj": objectness_change})
    assert max(class_change, objectness_change) < 0


def test_softmax_loss_merges_ignored_class_into_background():
    _, logits = create_random_predictions(0, 1, 1 + CLASSES)
    candidates = torch.tensor([[x - 9, y - 9, x + 9, y + 9] for x, y, _ in ANCHOR_POINTS], dtype=torch.float64)
    target_labels = torch.arange(2 * len(ANCHOR_POINTS)).view(2, -1) % 3
    expected = 0
    for image, point in itertools.product(range(2), range(len(ANCHOR_POINTS))):
        accepted_labels = [target_labels[image, point].item()]
        if accepted_labels == [0]:
            accepted_labels += [1 + label for label in find_ignored_classes(image, *ANCHOR_POINTS[point][:2])]
        expected = expected - logits[image, point].softmax(0)[accepted_labels].sum().log()

    merged = merge_into_background(logits, [candidates] * 2, target_labels == 0, WITH_REGIONS)
    loss = torch.nn.functional.cross_entropy(torch.cat(merged), target_labels.flatten(), reduction="sum")
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, logits), torch.autograd.grad(expected, logits))


@torch.no_grad()
def test_ssd_has_no_background_loss_in_ignored_region():
    network = sa_yolo.build_model("ssd", 1)
    for parameter in network.detector.head.classification_head.parameters():
        parameter.zero_()
    targets = Targets(torch.tensor([[[9.0, 9, 40, 40], [0, 0, 64, 64]]]), torch.tensor([[0, -2]]), 0.5)
    # Each matched anchor costs log 2. Without the region, so would three background anchors for each.
    assert network.compute_losses(torch.rand(1, 3, 64, 64), targets, LossGains())["cls"] == pytest.approx(math.log(2))


@pytest.mark.parametrize(("right", "expected"), [(20, [True, False, False]), (96, [False, False, False])])
def test_objectness_keeps_negatives_if_class_is_unlabelled(right, expected):
    anchors = torch.tensor([[0.0, 0, 32, 32], [32, 0, 64, 32], [64, 0, 96, 32]])
    assert (
        mask_unknown_objectness(anchors, torch.tensor([[0.0, 0, right, 32]]), torch.tensor([-2]), 2).tolist()
        == expected
    )


@pytest.mark.parametrize(("label", "is_ignored"), [(-2, True), (-1, False)])
def test_faster_rcnn_has_no_loss_in_ignored_region(label, is_ignored):
    model = sa_yolo.build_model("faster-rcnn", 1)
    targets = Targets(torch.tensor([[[0.0, 0, 64, 64]]]), torch.tensor([[label]]), 0.5)
    losses = model.compute_losses(torch.rand(1, 3, 64, 64), targets, LossGains())
    assert (losses["cls"] == 0, losses["obj"] == 0) == (is_ignored, is_ignored)
    gradients = torch.autograd.grad(sum(losses.values()), list(model.detector.rpn.parameters()))
    assert all(gradient.isfinite().all() for gradient in gradients)
