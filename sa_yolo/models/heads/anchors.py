"""Refit anchors to a dataset's boxes, as YOLOv5's AutoAnchor does."""

import torch
from torch import Tensor

from sa_yolo.losses.anchor_matching import MAX_ANCHOR_RATIO, compute_anchor_fit

MIN_RECALL = 0.98
_MIN_SIDE = 2.0
_MAX_BOXES = 20_000
_KMEANS_ITERATIONS = 30
_GENERATIONS = 1000


def compute_anchor_recall(sizes: Tensor, anchors: Tensor) -> float:
    """Return the fraction of boxes that at least one anchor can match."""
    return (compute_anchor_fit(sizes, anchors.reshape(-1, 2)).amax(1) > 1 / MAX_ANCHOR_RATIO).float().mean().item()


def refit_anchors(sizes: Tensor, anchors: Tensor) -> Tensor | None:
    """Run k-means and then evolution. Return None if the recall of `anchors` is over 98%, or is not improved."""
    usable = sizes[(sizes >= _MIN_SIDE).any(1)]
    if not len(usable) or compute_anchor_recall(sizes, anchors) > MIN_RECALL:
        return None
    generator = torch.Generator().manual_seed(0)
    usable = usable[torch.randperm(len(usable), generator=generator)[:_MAX_BOXES]]
    best = _evolve_anchors(_cluster_sizes(usable, count=anchors.numel() // 2), usable, generator)
    best = best[best.prod(1).argsort()].view_as(anchors)
    return best if compute_anchor_recall(sizes, best) > compute_anchor_recall(sizes, anchors) else None


def _cluster_sizes(sizes: Tensor, count: int) -> Tensor:
    """Run k-means, initialized with boxes at evenly spaced quantiles of area."""
    by_area = sizes.prod(1).argsort()
    centres = sizes[by_area[torch.linspace(0, len(sizes) - 1, count).long()]]
    std = sizes.std(0, correction=0) + 1
    for _ in range(_KMEANS_ITERATIONS):
        clusters = torch.cdist(sizes / std, centres / std).argmin(1)
        centres = centres.scatter_reduce(0, clusters[:, None].expand(-1, 2), sizes, "mean", include_self=False)
    return centres


def _evolve_anchors(anchors: Tensor, sizes: Tensor, generator: torch.Generator) -> Tensor:
    """Apply random mutations, and keep each that improves the fitness."""
    best_fitness = _compute_fitness(anchors, sizes)
    for _ in range(_GENERATIONS):
        mutation = 1 + 0.1 * torch.rand((), generator=generator) * torch.randn(anchors.shape, generator=generator)
        candidate = (anchors * mutation.clamp(0.3, 3)).clamp(min=_MIN_SIDE)
        fitness = _compute_fitness(candidate, sizes)
        if fitness > best_fitness:
            anchors = candidate
            best_fitness = fitness
    return anchors


def _compute_fitness(anchors: Tensor, sizes: Tensor) -> float:
    fits = compute_anchor_fit(sizes, anchors).amax(1)
    return fits.where(fits > 1 / MAX_ANCHOR_RATIO, 0).mean().item()
