"""Rank a bounded number of candidates for each view, so that registration is linear in the image count."""

from collections.abc import Sequence
from itertools import chain, zip_longest

from sa_yolo.core.geodesy import SpatialIndex, compute_grid_cell
from sa_yolo.inspection.registration.descriptor_index import TABLE_COUNT, count_votes
from sa_yolo.inspection.registration.position_veto import MAX_CAMERA_DISTANCE, may_overlap
from sa_yolo.inspection.registration.scene_loader import SceneLoader
from sa_yolo.inspection.registration.views import View
from sa_yolo.inspection.stage_progress import StageProgress

_SIMILAR_VIEW_COUNT = 24
_NEAREST_VIEW_COUNT = 8
_MAX_EXHAUSTIVE_COUNT = 8  # in a survey with so few views, all are candidates
_EXPOSURE_NEIGHBOUR_COUNT = 2  # a camera may write a wide, a zoomed and a thermal image of one exposure
_CAMERA_CELL_SIZE = 2.0  # in metres


def rank_candidates(
    loader: SceneLoader, views: Sequence[View], earlier_views: Sequence[View] = (), table_count: int = TABLE_COUNT
) -> dict[View, list[View]]:
    """Return the candidates among `views` for each of `earlier_views` or, if that is empty, for each of `views`.

    The views that share the most descriptors alternate with the nearest cameras or, without GPS, the next view.
    `table_count` is as for `count_votes`.
    """
    all_views = [*earlier_views, *views]
    with StageProgress("Selecting image pairs", len(all_views)) as progress:
        for view in all_views:
            loader.load_scene(view.image)  # the cache has no features of a near-duplicate
            progress.advance()
    similar: dict[View, list[View]] = {view: [] for view in earlier_views or views}
    for *indices, _ in count_votes([view.scene.features for view in all_views], len(earlier_views), table_count):
        first, second = (all_views[index] for index in indices)
        for query, candidate in ((first, second), (second, first)):
            has_capacity = query in similar and len(similar[query]) < _SIMILAR_VIEW_COUNT
            if has_capacity and may_overlap(query.image, candidate.image):
                similar[query].append(candidate)

    cameras = _CameraIndex(views)
    remaining = views if len(views) <= _MAX_EXHAUSTIVE_COUNT else ()
    ranked = {}
    for index, (query, similar_views) in enumerate(similar.items()):
        nearest = cameras.find_nearest_views(query, _NEAREST_VIEW_COUNT + 1)
        if not nearest and not earlier_views:
            nearest = list(views[index + 1 : index + 2])
        candidates = dict.fromkeys(chain(*zip_longest(similar_views, nearest), remaining))
        ranked[query] = [
            view for view in candidates if view and view is not query and may_overlap(query.image, view.image)
        ]
    return ranked


def list_exposure_neighbours(views: Sequence[View]) -> dict[View, list[View]]:
    """Return the views that follow each one in file order, time or location, and so may be of the same exposure."""
    neighbour_count = len(views) if len(views) <= _MAX_EXHAUSTIVE_COUNT else _EXPOSURE_NEIGHBOUR_COUNT
    times = {view: view.image.capture.time for view in views if view.image.capture.time}
    locations = {view: view.image.location for view in views if view.image.location}
    neighbours: dict[View, dict[View, None]] = {view: {} for view in views}
    for ordered in (views, sorted(times, key=times.__getitem__), sorted(locations, key=locations.__getitem__)):
        for index, view in enumerate(ordered):
            for other in ordered[index + 1 : index + 1 + neighbour_count]:
                if view not in neighbours[other]:
                    neighbours[view][other] = None
    return {view: list(others) for view, others in neighbours.items()}


class _CameraIndex:
    """A spatial index of views. Those from one spot share an entry, so a query's cost is independent of their count."""

    def __init__(self, views: Sequence[View]) -> None:
        cells: dict[tuple[int, int], list[View]] = {}
        self._index = SpatialIndex(MAX_CAMERA_DISTANCE)
        for view in views:
            if location := view.image.location:
                cell = compute_grid_cell(location, _CAMERA_CELL_SIZE)
                if cell not in cells:
                    self._index.add_location(len(cells), location)
                cells.setdefault(cell, []).append(view)
        self._cells = list(cells.values())

    def find_nearest_views(self, query: View, count: int) -> list[View]:
        location = query.image.location
        cell_indices = self._index.find_neighbours(location)[:count] if location else []
        return [view for index in cell_indices for view in self._cells[index][:count]][:count]
