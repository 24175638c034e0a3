"""The mask loss, and its agreement with the targets that the loader samples."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import sa_yolo
from sa_yolo.config.settings import LossGains
from sa_yolo.core.instances import Instances
from sa_yolo.core.polygons import create_polygon_column, fill_polygons
from sa_yolo.data.loading.augmentation import ImageSample
from sa_yolo.data.loading.dataset import collate_batch
from sa_yolo.losses.masks import IGNORED_POINT, compute_mask_losses
from sa_yolo.training.step import pad_boxes_for_graph

# An asymmetric stain with a hole, which touches the image's left border.
RINGS = [
    np.float32([[0, 8], [88, 8], [88, 28], [40, 28], [40, 56], [0, 56]]),
    np.float32([[8, 16], [28, 16], [28, 40], [8, 40]]),
]


def create_batch(*polygons):
    count = len(polygons)
    boxes = np.float32([[0, 8, 88, 56]] * count).reshape(-1, 4)
    instances = Instances(boxes, np.zeros(count, np.int64), polygons=create_polygon_column(polygons))
    pixels = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    return collate_batch([(0, ImageSample(pixels, instances))] * 2, has_masks=True)


@pytest.mark.parametrize(("shift", "min_loss", "max_loss"), [((0, 0), 0, 0.02), ((1, 0), 0.5, 99), ((0, 1), 0.5, 99)])
def test_mask_loss_vanishes_only_for_aligned_prototypes(shift, min_loss, max_loss):
    batch = create_batch(RINGS)
    coverage = functional.avg_pool2d(torch.from_numpy(fill_polygons(RINGS, 96, 64)).float()[None], 4)
    prototypes = (100 * (coverage - 0.5)).roll(shift, (1, 2))[..., None].expand(2, -1, -1, -1)
    losses = compute_mask_losses(prototypes, torch.ones(2, 1, 1, 1), batch.boxes, batch.masks)
    assert min_loss <= losses.min() <= losses.max() < max_loss


def test_mask_targets_ignore_boxes_and_points_outside_image():
    masks = create_batch(RINGS, None).masks[0].view(2, 32, 32)
    assert (masks[0, :, :3] == IGNORED_POINT).all()
    assert (masks[0, :, 3:30] != IGNORED_POINT).all()
    assert (masks[1] == IGNORED_POINT).all()


@pytest.mark.parametrize(("polygons", "trains_masks"), [((RINGS, None), True), ((None,), False), ((), False)])
def test_mask_head_learns_only_from_polygons(polygons, trains_masks):
    network, batch = sa_yolo.build_model("sa-yolov8n", 1, masks=True), create_batch(*polygons)
    network.enable_small_box_mode()
    terms, padded_terms = (
        network.compute_losses(item.images / 255, item.get_targets(0.5), LossGains())
        for item in (batch, pad_boxes_for_graph(batch))
    )
    torch.testing.assert_close(padded_terms, terms)
    terms["mask"].backward()
    gradients = [parameter.grad for parameter in network.mask_head.parameters()]  # DDP requires every one
    assert torch.cat([gradient.flatten() for gradient in gradients]).any() == trains_masks
