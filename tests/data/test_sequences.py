from datetime import datetime, timedelta
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from sa_yolo import UserError
from sa_yolo.data.curation.check import check
from sa_yolo.data.curation.image_scan import scan_images
from sa_yolo.data.curation.sequences import has_overlap
from sa_yolo.data.curation.split_command import split
from sa_yolo.data.curation.thumbnails import create_thumbnail
from sa_yolo.data.detection_dataset import SPLITS
from sa_yolo.data.formats import read_dataset
from tests.data.albums import LABEL_ROW, add_images, get_image_ids, prepare_for_models
from tests.data.sets import make_random_image

pytestmark = pytest.mark.usefixtures("fast_stratification")


def create_scene(seed):
    noise = np.random.default_rng(seed).integers(256, size=(60, 200, 3), dtype=np.uint8)
    return cv2.resize(noise, None, fx=4, fy=4, interpolation=cv2.INTER_CUBIC)


def render_frame(scene, pan, zoom=1.0, angle=0.0):
    """Render a 128 px frame of `scene`. `pan` is in frame widths."""
    warp = cv2.getRotationMatrix2D((64, 64), angle, 1 / zoom)
    warp[:, 2] += (30 + 128 * pan, 56)
    return cv2.warpAffine(scene, warp, (128, 128), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


def write_video_frames(scene_count, frame_count, shuffled=False):
    """Return the scene of each image id. No two frames are similar enough to be near-duplicates."""
    names = (
        np.random.default_rng(0).permutation(scene_count * frame_count)
        if shuffled
        else np.arange(scene_count * frame_count)
    )
    add_images("set", [])
    for scene, scene_names in enumerate(names.reshape(scene_count, frame_count)):
        pixels = create_scene(scene)
        for frame, name in enumerate(scene_names):
            Image.fromarray(render_frame(pixels, 0.2 * frame, 1 + 0.01 * frame)).save(f"set/images/{name}.jpg")
            Path(f"set/labels/{name}.txt").write_text(LABEL_ROW)
    return dict(zip(names.tolist(), np.repeat(range(scene_count), frame_count).tolist(), strict=True))


def write_exif_images(seconds=None, metres=None):
    """Write 30 unrelated images, each captured at `seconds(image_id)` and `metres(image_id)` to the east."""
    add_images("set", range(30))
    for image_id in range(30):
        exif = Image.Exif()
        if seconds:
            time = datetime(2024, 5, 1, 23, 59, 58) + timedelta(seconds=seconds(image_id))
            exif[0x8769] = {0x9003: f"{time:%Y:%m:%d %H:%M:%S}"}
        if metres:
            exif[0x8825] = {1: "N", 2: (60.0, 0.0, 0.0), 3: "E", 4: (7.0, 0.0, metres(image_id) / 15.5)}
        make_random_image(image_id).save(f"set/images/{image_id}.jpg", exif=exif)


def list_split_ids(result):
    return [sorted(int(image.path.stem) for image in result.labelled.splits[name]) for name in SPLITS]


def count_splits_per_group(parts, get_group):
    """Return the mean number of splits per group, which is 1 if no group is divided."""
    return sum(len({get_group(image_id) for image_id in part}) for part in parts) / len(
        {get_group(image_id) for part in parts for image_id in part}
    )


@pytest.mark.parametrize("motion", [(0.4, 1, 0), (0.1, 1.15, 0), (0.1, 0.9, 0), (0.1, 1, 4)])
def test_has_overlap_tolerates_camera_motion(motion):
    first = create_thumbnail(render_frame(create_scene(0), 0))
    assert has_overlap(first, create_thumbnail(render_frame(create_scene(0), *motion)))
    assert not has_overlap(first, create_thumbnail(render_frame(create_scene(1), *motion)))


@pytest.mark.parametrize("shuffled", [False, True])
def test_split_keeps_video_scenes_whole(shuffled):
    scene_by_id = write_video_frames(10, 6, shuffled)
    assert len(set(scan_images(read_dataset("set")).duplicate_groups.values())) == 60
    parts = list_split_ids(split("set", out="lists"))
    assert [len(part) for part in parts] == [48, 6, 6]
    assert count_splits_per_group(parts, scene_by_id.get) == 1
    assert not [problem for problem in check("lists").problems if "leak" in problem.message]
    trained = prepare_for_models("set", "fit", size=128)
    assert [sorted(get_image_ids(trained, name)) for name in SPLITS] == parts
    assert count_splits_per_group(list_split_ids(split("set", sequences=False)), scene_by_id.get) > 1


@pytest.mark.parametrize(
    "capture_functions",
    [
        {"seconds": lambda image_id: image_id % 10 * 60 + image_id // 10 * 8},
        {"metres": lambda image_id: image_id % 10 * 150 + image_id // 10 * 18},
        {"seconds": lambda image_id: image_id % 10 * 60 + image_id // 10, "metres": lambda image_id: 5},
    ],
)
def test_split_groups_by_capture_metadata(capture_functions):
    write_exif_images(**capture_functions)
    result = split("set")
    assert [len(part) for part in list_split_ids(result)] == [24, 3, 3]
    assert count_splits_per_group(list_split_ids(result), lambda image_id: image_id % 10) == 1
    assert ("positions were not used" in " ".join(result.messages)) == (len(capture_functions) == 2)


def test_split_ignores_uninformative_metadata():
    write_exif_images()
    expected = list_split_ids(split("set"))
    write_exif_images(seconds=lambda image_id: 0, metres=lambda image_id: 70 * image_id)
    assert list_split_ids(split("set")) == expected


def test_split_cuts_unbroken_sequence():
    write_exif_images(seconds=lambda image_id: 2 * (29 - image_id), metres=lambda image_id: 10 * image_id)
    result = split("set")
    assert [len(part) for part in list_split_ids(result)] == [24, 3, 3]
    assert count_splits_per_group(list_split_ids(result), lambda image_id: image_id // 3) == 1
    assert "30 of the images form one unbroken sequence" in " ".join(result.messages)


def test_fine_tuning_keeps_new_frames_with_scene():
    scene_by_id = write_video_frames(10, 4)
    late = [path for path in Path("set/images").iterdir() if int(path.stem) % 4 == 3]
    for path in late:
        path.rename(path.with_suffix(".later"))
    first = prepare_for_models("set", "fit")
    for path in late:
        path.with_suffix(".later").rename(path)
    tuned = prepare_for_models("set", "fit", first, seed=1)
    assert count_splits_per_group([get_image_ids(tuned, name) for name in SPLITS], scene_by_id.get) == 1


def test_split_rejects_too_few_groups():
    add_images("set", range(2))
    add_images("set", range(2), "copies")
    with pytest.raises(UserError, match="only 2 group"):
        split("set")
