"""YOLOv5's and YOLOv7's decoding, matching and loss against reference loops."""

import itertools
import math

import pytest
import torch
from torch.nn import functional
from torchvision import ops

import sa_yolo
from sa_yolo.config.settings import LossGains
from sa_yolo.losses.anchor_matching import match_by_cost, match_by_shape
from sa_yolo.losses.terms import Targets
from sa_yolo.models.heads.anchors import compute_anchor_recall, refit_anchors

BOXES = torch.tensor(
    [[[10, 10, 61, 50], [14, 12, 63, 55], [1, 53, 6, 62]], [[1, 21, 96, 64], [0] * 4, [0] * 4]], dtype=torch.float64
)
LABELS = torch.tensor([[0, 2, 1], [1, -1, -1]])


@pytest.fixture
def network():
    return sa_yolo.build_model("yolov5n", 3).double()


@pytest.fixture
def output(network):
    return network(torch.rand(2, 3, 64, 96, dtype=torch.float64))


def get_prediction_index(level, row, column, anchor):
    return 3 * (sum(96 >> 2 * finer for finer in range(level)) + row * (12 >> level) + column) + anchor


def compute_reference_matches(output):
    """{(image, box, prediction): level}"""
    matches = {}
    for (image, box_index), level, anchor in itertools.product((LABELS >= 0).nonzero().tolist(), range(3), range(3)):
        (x1, y1, x2, y2), (width, height) = BOXES[image, box_index].tolist(), output.anchors[level, anchor].tolist()
        if max((x2 - x1) / width, width / (x2 - x1), (y2 - y1) / height, height / (y2 - y1)) < 4:
            x, y = (x1 + x2) / (16 << level), (y1 + y2) / (16 << level)
            nearer_x, nearer_y = (int(value) + (1 if value % 1 > 0.5 else -1) for value in (x, y))
            for column, row in ((int(x), int(y)), (nearer_x, int(y)), (int(x), nearer_y)):
                if 0 <= column < 12 >> level and 0 <= row < 8 >> level:
                    matches[image, box_index, get_prediction_index(level, row, column, anchor)] = level
    return matches


def list_matches(matches):
    return sorted(zip(*(field.tolist() for field in matches.drop_padding()[:3]), strict=True))


def test_anchor_decoding_matches_reference(output):
    index = get_prediction_index(level=1, row=2, column=5, anchor=2)
    x, y, width, height, objectness, *classes = output.logits[1, index].sigmoid().tolist()
    centre, size = ((2 * x - 0.5 + 5) * 16, (2 * y - 0.5 + 2) * 16), ((2 * width) ** 2 * 59, (2 * height) ** 2 * 119)
    assert ops.box_convert(output.boxes[1, index], "xyxy", "cxcywh").tolist() == pytest.approx([*centre, *size])
    assert output.scores[1, index].tolist() == pytest.approx([objectness * chance for chance in classes])


def test_match_by_shape_matches_reference(output):
    assert list_matches(match_by_shape(output, BOXES, LABELS)) == sorted(compute_reference_matches(output))


def test_simota_matches_reference(output):
    expected = []
    for image in range(2):
        candidates = sorted({key[2] for key in compute_reference_matches(output) if key[0] == image})
        costs = {}
        selected = {}
        box_indices = (LABELS[image] >= 0).nonzero().flatten().tolist()
        for box_index in box_indices:
            overlaps = ops.box_iou(BOXES[image, box_index, None], output.boxes[image, candidates])[0].tolist()
            for candidate, overlap in zip(candidates, overlaps, strict=True):
                probabilities = output.scores[image, candidate].sqrt().tolist()
                entropy = -sum(
                    math.log(p if label == LABELS[image, box_index] else 1 - p) for label, p in enumerate(probabilities)
                )
                costs[box_index, candidate] = entropy - 3 * math.log(overlap + 1e-8)
            count = max(1, int(sum(sorted(overlaps)[-10:])))
            for candidate in sorted(candidates, key=lambda index: costs[box_index, index])[:count]:
                selected.setdefault(candidate, []).append(box_index)
        for candidate, owners in selected.items():
            owner = (
                owners[0] if len(owners) == 1 else min(box_indices, key=lambda box_index: costs[box_index, candidate])
            )
            expected.append((image, owner, candidate))
    assert list_matches(match_by_cost(output, BOXES, LABELS)) == sorted(expected)
    assert 4 < len(expected) < len(compute_reference_matches(output))


def test_loss_terms_match_reference(network, output):
    box_term = class_term = objectness_term = 0
    for level, weight in enumerate((4, 1, 0.4)):
        level_matches = [key for key, value in compute_reference_matches(output).items() if value == level]
        first = get_prediction_index(level, 0, 0, 0)
        last = get_prediction_index(level + 1, 0, 0, 0)
        targets = torch.zeros(2, last - first, dtype=torch.float64)
        for image, box_index, index in level_matches:
            loss = ops.complete_box_iou_loss(output.boxes[image, index], BOXES[image, box_index]).item()
            one_hot = functional.one_hot(LABELS[image, box_index], 3).double()
            box_term += loss / len(level_matches)
            class_term += functional.binary_cross_entropy_with_logits(
                output.logits[image, index, 5:], one_hot
            ).item() / len(level_matches)
            targets[image, index - first] = max(targets[image, index - first], 1 - loss)
        objectness_term += (
            weight * functional.binary_cross_entropy_with_logits(output.logits[:, first:last, 4], targets).item()
        )
    expected = {"box": 0.05 * box_term, "cls": 0.5 * 3 / 80 * class_term, "obj": 64 * 96 / 640**2 * objectness_term}
    terms = network.compute_losses(torch.zeros(0), Targets(BOXES, LABELS, 0), LossGains(), output)
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected, rel=1e-5)


def test_anchors_are_refitted_only_at_low_recall(network):
    anchors, typical_sizes = network.float().head.anchors.clone(), torch.rand(300, 2) * 40 + 20
    assert refit_anchors(typical_sizes, anchors) is None
    wires = torch.cat([typical_sizes, torch.rand(100, 2) * torch.tensor([200, 2]) + torch.tensor([200, 2])])
    assert "refitted" in network.fit_anchors(wires)
    assert compute_anchor_recall(wires, anchors) == 0.75
    assert compute_anchor_recall(wires, network.state_dict()["head.anchors"]) == 1
    assert network.head.anchors.prod(2).flatten().diff().min() >= 0
