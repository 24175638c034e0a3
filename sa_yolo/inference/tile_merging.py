"""Merge the detections of an image's tiles.

Boxes from two tiles are one object if they match within the tiles' overlap strip. The parts of an object that a tile
border truncates therefore merge, while adjacent objects, or a small box inside a large one, stay separate. With masks,
parts whose masks match also merge, and their logits are stitched into one mask.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sa_yolo.core.boxes import compute_areas, compute_paired_iou, compute_pairwise_iou, expand_ranges
from sa_yolo.core.instances import Instances
from sa_yolo.core.lazy_masks import LazyMask
from sa_yolo.inference.tile_mask_matching import TileMaskMatcher, drop_contained_detections
from sa_yolo.inference.tile_masks import MaskFragment, StitchedMask
from sa_yolo.inference.tiling import TILE_OVERLAP

MIN_SCORE_FRACTION = 0.25  # of a group's best score, for another tile detection to extend its box
_MATCH_IOU = 0.5
_TRUNCATED_MATCH_IOU = 0.25  # two truncated parts of a diagonal object overlap less
_BORDER_MARGIN = 0.015  # of a tile's side: a box that ends this close to a tile border may be truncated
_UNCONFIRMED_SCORE_FACTOR = 0.5  # for a truncated box that the adjacent tile does not confirm
_MIN_OVERVIEW_SIDE = 0.5  # of a tile's side: smaller whole-image boxes are dropped, as tiles resolve them better
_MIN_CONTAINMENT_IOA = 0.7  # for a tile detection to count as part of a larger box
_MAX_PAIR_COUNT = 100_000  # box pairs that are compared at once
_OUTWARD_SIGNS = np.array([-1, -1, 1, 1], np.float32)


def merge_tile_detections(tile_detections: Sequence[Instances], windows: np.ndarray, overview: Instances) -> Instances:
    """Merge per-tile and whole-image detections. Coordinates are the original image's pixels, and masks are lazy.

    Args:
        tile_detections: The detections of each tile.
        windows: (tiles, 4) xyxy tile bounds.
        overview: The detections from the whole image as one input.

    Returns:
        The merged detections, by descending score.
    """
    detections = Instances.concatenate(tile_detections)
    tile_indices = np.repeat(np.arange(len(tile_detections)), [len(tile) for tile in tile_detections])
    side = float((windows[0, 2:] - windows[0, :2]).max())
    # With left and top negated, the union of boxes is their elementwise maximum.
    boxes = detections.boxes * _OUTWARD_SIGNS
    tile_bounds = windows * _OUTWARD_SIGNS
    # The image's own borders truncate nothing.
    tile_bounds = np.where(tile_bounds >= tile_bounds.max(0), np.inf, tile_bounds)
    box_bounds = tile_bounds[tile_indices]
    is_side_truncated = boxes > box_bounds - _BORDER_MARGIN * side
    is_truncated = is_side_truncated.any(1)

    matches = _find_matches(detections, tile_indices, windows, is_truncated)
    has_masks = any(detections.polygons)
    if has_masks:
        matcher = TileMaskMatcher(detections, tile_indices, windows, is_truncated)
        groups = _group_matches(detections, tile_indices, matcher.filter_matches(matches))
        groups = matcher.join_groups(groups, MIN_SCORE_FRACTION)
    else:
        groups = _group_matches(detections, tile_indices, matches)
    leaders = np.array([group[0] for group in groups], int)
    sizes = np.array([len(group) for group in groups], int)
    starts = sizes.cumsum() - sizes
    group_indices = np.repeat(np.arange(len(groups)), sizes)
    members = np.array([member for group in groups for member in group], int)
    # Each group's first member becomes its best untruncated detection.
    members = members[np.lexsort((-detections.scores[members], is_truncated[members], group_indices))]
    firsts = members[starts][group_indices]
    # Only a detection that extends beyond the first member's tile can enlarge its box.
    is_wider = (boxes[members] > box_bounds[firsts]).any(1)
    if has_masks:  # a truncated first member may be only one of several fragments in its tile
        has_several = (members != firsts) & (tile_indices[members] == tile_indices[firsts]) & is_truncated[firsts]
        is_wider |= np.logical_or.reduceat(has_several, starts)[group_indices]
    merged = np.maximum.reduceat(boxes[np.where(is_wider, members, firsts)], starts)
    merged_bounds = np.maximum.reduceat(box_bounds[members], starts)

    is_still_truncated = (merged > merged_bounds - _BORDER_MARGIN * side).any(1)
    scores = np.where(is_still_truncated, _UNCONFIRMED_SCORE_FACTOR, 1).astype(np.float32) * detections.scores[leaders]
    from_tiles = Instances(merged * _OUTWARD_SIGNS, detections.labels[leaders], scores)
    if has_masks:
        extents = (np.where(is_side_truncated, box_bounds, boxes) * _OUTWARD_SIGNS).tolist()
        bounds = list(map(tuple, (tile_bounds * _OUTWARD_SIGNS).tolist()))
        # A box that one tile holds entirely needs only that tile's mask.
        used_counts = np.where(np.logical_or.reduceat(is_wider, starts), sizes, 1)
        for row in np.flatnonzero(detections.polygons[leaders]).tolist():
            fragments = [
                MaskFragment(detections.polygons[member], extents[member], bounds[tile_indices[member]])
                for member in members[starts[row] : starts[row] + used_counts[row]].tolist()
            ]
            from_tiles.polygons[row] = StitchedMask(fragments, TILE_OVERLAP * side)
    long_sides = (overview.boxes[:, 2:] - overview.boxes[:, :2]).max(1, initial=0)
    result = _merge_overview(from_tiles, is_still_truncated, overview.select(long_sides > _MIN_OVERVIEW_SIDE * side))
    result = result.select(np.argsort(-result.scores, kind="stable"))
    return drop_contained_detections(result, _MIN_OVERVIEW_SIDE * side) if has_masks else result


def _find_matches(
    detections: Instances, tile_indices: np.ndarray, windows: np.ndarray, is_truncated: np.ndarray
) -> list[list[int]]:
    """For each box, return the boxes of other tiles that may be the same object, by descending IoU."""
    firsts, seconds, strips = _find_shared_strips(windows)
    starts = np.searchsorted(tile_indices, np.arange(len(windows) + 1))
    first_rows, first_strips, first_parts = _clip_to_strips(
        detections.boxes, starts[firsts], starts[firsts + 1], strips
    )
    second_rows, second_strips, second_parts = _clip_to_strips(
        detections.boxes, starts[seconds], starts[seconds + 1], strips
    )
    # Each part is compared with the other tile's parts in the same strip.
    lows, highs = (np.searchsorted(second_strips, first_strips, side) for side in ("left", "right"))
    chunk_size = max(1, _MAX_PAIR_COUNT // (highs - lows).max(initial=1))
    links: list[tuple[float, int, int]] = []
    for start in range(0, len(first_rows), chunk_size):
        rows, columns = expand_ranges(lows[start : start + chunk_size], highs[start : start + chunk_size])
        rows += start
        first, second = first_rows[rows], second_rows[columns]
        overlaps = compute_paired_iou(first_parts[rows], second_parts[columns]) * (
            detections.labels[first] == detections.labels[second]
        )
        is_link = overlaps > np.where(is_truncated[first] & is_truncated[second], _TRUNCATED_MATCH_IOU, _MATCH_IOU)
        links += zip(overlaps[is_link].tolist(), first[is_link].tolist(), second[is_link].tolist(), strict=True)
    matches: list[list[int]] = [[] for _ in tile_indices]
    for _, first_index, second_index in sorted(links, reverse=True):
        matches[first_index].append(second_index)
        matches[second_index].append(first_index)
    return matches


def _find_shared_strips(windows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the lower and the higher index of each pair of overlapping tiles, and their intersection."""
    overlaps = np.ones((len(windows), len(windows)), bool)
    for axis in (0, 1):
        overlaps &= (windows[:, None, axis] < windows[:, axis + 2]) & (windows[:, None, axis + 2] > windows[:, axis])
    firsts, seconds = np.nonzero(np.triu(overlaps, 1))
    first, second = windows[firsts], windows[seconds]
    return firsts, seconds, np.hstack([np.maximum(first, second)[:, :2], np.minimum(first, second)[:, 2:]])


def _clip_to_strips(
    boxes: np.ndarray, starts: np.ndarray, ends: np.ndarray, strips: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Clip `boxes[starts[i]:ends[i]]` to `strips[i]`. Return the box index, `i` and corners of each non-empty part."""
    strip_indices, box_indices = expand_ranges(starts, ends)
    parts = _clip_to_bounds(boxes[box_indices], strips[strip_indices])
    is_present = compute_areas(parts) > 0
    return box_indices[is_present], strip_indices[is_present], parts[is_present]


def _clip_to_bounds(boxes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    return boxes.clip(bounds[..., [0, 1, 0, 1]], bounds[..., [2, 3, 2, 3]])


def _group_matches(detections: Instances, tile_indices: np.ndarray, matches: list[list[int]]) -> list[list[int]]:
    """Group matching boxes, best first. A group takes at most one box per tile, which separates what a tile did."""
    scores = detections.scores.tolist()
    tiles = tile_indices.tolist()
    is_assigned = [False] * len(detections)

    def claim_matches(member: int, used_tiles: set[int], min_score: float) -> list[int]:
        claimed = []
        for other in matches[member]:
            if not is_assigned[other] and tiles[other] not in used_tiles and scores[other] >= min_score:
                is_assigned[other] = True
                used_tiles.add(tiles[other])
                claimed.append(other)
        return claimed

    groups = []
    for best in np.argsort(-detections.scores, kind="stable").tolist():
        if is_assigned[best]:
            continue
        is_assigned[best] = True
        group = [best]
        used_tiles = {tiles[best]}
        for member in group:  # the list grows during iteration
            group += claim_matches(member, used_tiles, MIN_SCORE_FRACTION * scores[best])
        for member in group:  # a low-confidence match is absorbed without extending the box
            claim_matches(member, used_tiles, 0)
        groups.append(group)
    return groups


def _merge_overview(tiled: Instances, is_truncated: np.ndarray, overview: Instances) -> Instances:
    """Let each large whole-image box confirm a tile detection, or else replace the truncated ones inside it."""
    scores = tiled.scores.copy()
    masks, overview_masks = tiled.polygons.copy(), overview.polygons.copy()
    is_kept = np.ones(len(tiled), bool)
    is_new = np.ones(len(overview), bool)
    for row, (box, score, label) in enumerate(zip(overview.boxes, overview.scores, overview.labels, strict=True)):
        class_indices = np.flatnonzero((tiled.labels == label) & is_kept)
        is_match = compute_pairwise_iou(box[None], tiled.boxes[class_indices])[0] > _MATCH_IOU
        is_confident = (
            tiled.scores[class_indices] >= np.where(is_truncated[class_indices], 1, MIN_SCORE_FRACTION) * score
        )
        confirmed = class_indices[is_match & is_confident]
        if len(confirmed):
            best = confirmed[tiled.scores[confirmed].argmax()]
            scores[best] = max(scores[best], score)
            is_new[row] = False
            if masks[best] and not masks[best].overview and (is_truncated[best] or len(masks[best].fragments) > 1):
                masks[best] = replace(masks[best], overview=overview_masks[row])
        else:
            is_inside = compute_areas(
                _clip_to_bounds(tiled.boxes[class_indices], box)
            ) > _MIN_CONTAINMENT_IOA * compute_areas(tiled.boxes[class_indices])
            replaced = class_indices[is_match | (is_inside & is_truncated[class_indices] & ~is_confident)]
            is_kept[replaced] = False
            reliable = replaced[tiled.scores[replaced] >= MIN_SCORE_FRACTION * score]
            overview_masks[row] = _refine_mask(overview_masks[row], masks[reliable].tolist())
    return Instances.concatenate(
        [
            replace(tiled, scores=scores, polygons=masks).select(is_kept),
            replace(overview, polygons=overview_masks).select(is_new),
        ]
    )


def _refine_mask(overview_mask: LazyMask | None, tile_masks: list[StitchedMask]) -> LazyMask | None:
    """Give a whole-image mask the detail of the tile detections that its box replaces."""
    if overview_mask is None or not tile_masks:
        return overview_mask
    fragments = [fragment for mask in tile_masks for fragment in mask.fragments]
    return StitchedMask(fragments, tile_masks[0].blend_width, overview_mask)
