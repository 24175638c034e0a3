"""Create the crops and views (downscaled copies) that a report shows, and that its register keeps for later ones."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import PIL.Image

from sa_yolo.core.errors import UserError
from sa_yolo.drawing.boxes import compute_crop_decode_size, iterate_box_crops
from sa_yolo.inspection.register.pictures import PictureStore, get_region_name, get_scene_name, get_view_name
from sa_yolo.inspection.register.state import DefectState
from sa_yolo.inspection.registration.association import Associator
from sa_yolo.inspection.registration.features import downscale_image
from sa_yolo.inspection.stage_progress import StageProgress
from sa_yolo.inspection.survey import Finding, ImageRegion, Observation, SurveyImage
from sa_yolo.inspection.worklist import Worklist
from sa_yolo.io.images import ANNOTATED_IMAGE_COMMENT, encode_image, save_image
from sa_yolo.reports.tables import get_crop_name
from sa_yolo.system.process import count_usable_cores

CROPS_DIRECTORY = "crops"
VIEWS_DIRECTORY = "views"
CROP_SIDE = 192
_CROP_OPTIONS = {"quality": 85, "comment": ANNOTATED_IMAGE_COMMENT}
_VIEW_SIDE = 1280
_MAX_DISPLAYED_COUNT = 24  # views per finding
_MAX_THREADS = 4


def select_displayed_observations(finding: Finding) -> list[Observation]:
    """Return the best still-image observations and the best of each track, best first."""
    best_by_track: dict[object, Observation] = {}
    for observation in finding.observations:
        best_by_track.setdefault(
            observation if observation.track_id is None else (observation.image.source, observation.track_id),
            observation,
        )
    return list(best_by_track.values())[:_MAX_DISPLAYED_COUNT]


def get_history_crop_name(finding: Finding, region: ImageRegion) -> str:
    """Return the relative path of the crop of `region`. That of the best view is the finding's own crop."""
    is_best = region == (finding.best.image, finding.best.corrected_box)
    return get_crop_name(finding.id) if is_best else get_region_name(region)


def save_crop(crop: PIL.Image.Image, path: Path) -> None:
    save_image(crop, path, **_CROP_OPTIONS)


def encode_view(pixels: np.ndarray) -> bytes:
    view = PIL.Image.fromarray(downscale_image(pixels, _VIEW_SIDE))
    return encode_image(view, "JPEG", quality=72, comment=ANNOTATED_IMAGE_COMMENT)


def store_pictures(
    pictures: PictureStore, states: Collection[DefectState], worklist: Worklist, associator: Associator
) -> list[str]:
    """Put the pictures of all defects in the new register, and return the sources that could not be decoded.

    The register keeps a crop per defect and survey, the views that the report displays, and the views and scenes that
    a repetition of this report or a later one compares.
    """
    class_indices = {name: index for index, name in enumerate(worklist.survey.class_names)}
    references = {observation.image for state in states for observation in state.select_references(survey_count=2)}
    view_images = references | set(_list_displayed_images(worklist.listed_findings))
    regions: dict[SurveyImage, dict[ImageRegion, int]] = defaultdict(dict)  # with each one's class index
    for finding in (state.finding for state in states):
        for region in filter(None, (entry.region for entry in finding.history)):
            regions[region.image][region] = class_indices.get(finding.class_name, 0)

    def try_store_image(image: SurveyImage) -> bool:
        missing_regions = {key: label for key, label in regions[image].items() if get_region_name(key) not in pictures}
        try:
            _store_image(pictures, image, missing_regions, image in view_images and not image.stored_view)
            is_scene_outdated = not image.stored_scene or any(item.is_corrected for item in image.observations)
            if image.file and image in references and is_scene_outdated:
                image.stored_scene = None
                if scene := associator.serialize_scene(image):
                    pictures.write(get_scene_name(image), scene)
        except UserError:
            return False
        return True

    for image in view_images:
        regions.setdefault(image, {})
    pending_images = [image for image in regions if image.has_pixels]
    unreadable = []
    pool = ThreadPoolExecutor(min(count_usable_cores(), _MAX_THREADS))
    try:
        with StageProgress("Writing crops", len(pending_images)) as progress:
            for image, is_decoded in zip(pending_images, pool.map(try_store_image, pending_images), strict=True):
                progress.advance()
                if not is_decoded:
                    unreadable.append(image.source)
    finally:
        pool.shutdown(cancel_futures=True)
    pictures.copy_to_target(get_region_name(region) for group in regions.values() for region in group)
    pictures.copy_to_target([*map(get_view_name, view_images), *map(get_scene_name, references)])
    return sorted(unreadable)


def write_picture_files(directory: Path, pictures: PictureStore, worklist: Worklist) -> None:
    """Write the crops and views of the listed findings to a new `directory`."""
    findings = worklist.listed_findings
    names = {name: name for name in map(get_view_name, _list_displayed_images(findings))}  # by relative path
    for finding in findings:
        for region in filter(None, (entry.region for entry in finding.history)):
            names[get_history_crop_name(finding, region)] = get_region_name(region)
    for name in (CROPS_DIRECTORY, VIEWS_DIRECTORY):
        (directory / name).mkdir()
    for relative_path, name in names.items():
        if name in pictures:
            (directory / relative_path).write_bytes(pictures.read(name))


def _list_displayed_images(findings: Iterable[Finding]) -> list[SurveyImage]:
    images = []
    for finding in findings:
        images += [observation.image for observation in select_displayed_observations(finding)]
        if finding.covering_region:
            images.append(finding.covering_region.image)
    return images


def _store_image(pictures: PictureStore, image: SurveyImage, regions: dict[ImageRegion, int], has_view: bool) -> None:
    if not (regions or has_view):
        return
    size = (image.width, image.height)
    boxes = np.array([region.box for region in regions]).reshape(-1, 4)
    pixels = image.load_pixels(max(_VIEW_SIDE, compute_crop_decode_size(size, boxes, CROP_SIDE) if regions else 0))
    crops = iterate_box_crops(pixels, size, boxes, list(regions.values()), CROP_SIDE)
    for region, crop in zip(regions, crops, strict=True):
        pictures.write(get_region_name(region), encode_image(crop, "JPEG", **_CROP_OPTIONS))
    if has_view:
        pictures.write(get_view_name(image), encode_view(pixels))
