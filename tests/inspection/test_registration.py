"""Grouping within a survey and comparison between surveys, on synthetic scenes in memory."""

from collections import Counter
from dataclasses import replace
from itertools import chain

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.findings.scenarios import create_fixed_camera_images, create_image, create_zoom_pair, perturb_image
from benchmarks.findings.synthetic_flight import generate_texture
from sa_yolo.inspection.registration import comparison, overlaps
from sa_yolo.inspection.registration.alignment import Alignment, align_features
from sa_yolo.inspection.registration.association import Associator
from sa_yolo.inspection.registration.descriptor_index import count_votes
from sa_yolo.inspection.registration.features import extract_features
from sa_yolo.inspection.registration.scene_loader import SceneLoader
from sa_yolo.inspection.registration.thumbnails import Agreement
from sa_yolo.io.camera import CameraPose
from sa_yolo.storage.review_records import BoxDecision

BOX = (180, 100, 220, 140)
TINY_BOX = (196, 116, 204, 124)


def draw_ground(seed=1, size=(400, 240)):
    return generate_texture(*size, np.random.default_rng(seed))


def draw_stain(pixels, box, colour=(45, 30, 15)):
    x1, y1, x2, y2 = box
    centre, axes = ((x1 + x2) // 2, (y1 + y2) // 2), ((x2 - x1) // 2, (y2 - y1) // 2)
    return cv2.ellipse(pixels.copy(), centre, axes, 0, 0, 360, colour, -1)


def create_stain_image(box=BOX, zoom=1.0, angle=0, metres_east=None):
    """Return a view of a round stain, rotated and scaled about the image's centre."""
    warp = cv2.getRotationMatrix2D((200, 120), angle, zoom)
    centre = warp @ [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2, 1]
    half_size = zoom * np.subtract(box[2:], box[:2]) / 2
    pixels = cv2.warpAffine(draw_stain(draw_ground(), box), warp, (400, 240))
    return create_image(pixels, [[*(centre - half_size), *(centre + half_size)]], metres_east)


def get_group_sizes(images):
    return sorted(map(len, Associator().group_observations(images)))


def correct_observation(observation, class_name, box=None):
    observation.decision = BoxDecision("key", "accepted", class_name, box or observation.box, "finding", "person")


@pytest.mark.parametrize(("box", "shake"), [(BOX, 0), (TINY_BOX, 0), (TINY_BOX, 6)])
def test_fixed_camera_gives_one_group_without_feature_matching(monkeypatch, box, shake):
    monkeypatch.delattr(overlaps, "align_features")
    images = create_fixed_camera_images(draw_stain(draw_ground(), box), box, 40, shake)
    assert len(get_group_sizes(images)) == 1


def test_fixed_camera_separates_adjacent_defects_that_are_detected_alternately():
    boxes = [TINY_BOX, (208, 116, 216, 124)]
    pixels = draw_stain(draw_stain(draw_ground(), boxes[0]), boxes[1])
    assert get_group_sizes([create_image(pixels, [boxes[index % 2]]) for index in range(6)]) == [3, 3]


def create_disc_image(box_disc_index, parallax=0, angle=0):
    """Return a view of discs 24 px apart, each with its own texture. `parallax` shifts them against the ground."""
    discs = np.zeros((240, 400, 3), np.uint8)
    for x in range(104, 320, 24):
        cv2.ellipse(discs, (x + parallax, 120), (10, 14), 0, 0, 360, (170, 110, 90), -1)
    texture = np.roll(draw_ground(seed=7), parallax, axis=1)
    pixels = np.where(discs > 0, cv2.addWeighted(discs, 0.3, texture, 1, 0), draw_ground())
    pixels[100:140][discs[100:140] == 0] = 40
    warp = cv2.getRotationMatrix2D((200, 120), angle, 1)
    centre = warp @ [104 + 24 * box_disc_index + parallax, 120, 1]
    return create_image(cv2.warpAffine(pixels, warp, (400, 240)), [[*(centre - 8), *(centre + 8)]])


@pytest.mark.parametrize("angle", [0, 90], ids=["one view", "two views"])
@pytest.mark.parametrize(("parallax", "expected"), [(0, [2]), (24, [1, 1])])
def test_adjacent_disc_stays_separate_if_parallax_shifts_it_to_same_position(angle, parallax, expected):
    assert get_group_sizes([create_disc_image(4), create_disc_image(4 - parallax // 24, parallax, angle)]) == expected


@pytest.mark.parametrize(("disc_index", "expected"), [(4, [2]), (5, [1, 1])])
def test_keypoints_matched_to_adjacent_disc_do_not_decide_box_match(monkeypatch, disc_index, expected):
    homography = np.vstack([cv2.getRotationMatrix2D((200, 120), 90, 1), [0, 0, 1]])
    points = np.array([[x, 120.0] for x in range(170, 230, 10)])
    shifted_points = points + np.outer([1, 0, 1, 0, 1, 1], [24, 0])
    alignment = Alignment(homography, points, cv2.perspectiveTransform(shifted_points[None], homography)[0])
    monkeypatch.setattr(overlaps, "align_features", lambda *_: alignment)
    assert get_group_sizes([create_disc_image(4), create_disc_image(disc_index, angle=90)]) == expected


def test_alignment_that_fails_verification_is_retried_in_reverse(monkeypatch):
    agreements = iter([Agreement(0.0, np.zeros((0, 2))), Agreement(1.0, np.zeros((0, 2)))])
    images = [create_stain_image((100, 60, 140, 100), angle=angle) for angle in (0, 60)]
    scenes = [SceneLoader().load_scene(image) for image in images]
    monkeypatch.setattr("sa_yolo.inspection.registration.alignment.compute_agreement", lambda *_: next(agreements))
    projection = align_features(*scenes, is_nadir_pair=False).project_point(images[0].observations[0].centre)
    assert projection.position == pytest.approx(images[1].observations[0].centre, abs=3)


def test_equal_descriptors_at_inconsistent_positions_get_few_votes():
    features = extract_features(draw_ground()[..., 0], 400, 240)
    shuffled = features._replace(positions=np.random.default_rng(0).permutation(features.positions))
    votes = {(first, second): count for first, second, count in count_votes([features, features, shuffled])}
    assert votes[0, 1] > 5 * votes.get((0, 2), 0)


def test_earlier_image_without_alignment_is_searched_with_more_hash_tables(monkeypatch):
    rank_candidates = comparison.rank_candidates

    def rank_only_on_retry(loader, views, earlier_views, *table_count):
        return rank_candidates(loader, views if table_count else [], earlier_views, *table_count)

    monkeypatch.setattr(comparison, "rank_candidates", rank_only_on_retry)
    matches, coverage = Associator().compare_surveys([create_stain_image()], [create_stain_image(angle=60)])
    assert (len(matches), len(coverage)) == (1, 1)


def test_alignment_count_is_linear_in_image_count(monkeypatch):
    calls = []
    monkeypatch.setattr(overlaps, "align_features", lambda *arguments: calls.append(arguments))
    images = [create_stain_image(angle=angle, metres_east=angle / 20) for angle in range(0, 360, 15)]
    get_group_sizes(images)
    assert len(images) / 2 <= len(calls) <= 4 * len(images)


@pytest.mark.parametrize(
    ("positions", "expected"),
    [([0, 15, 30], [3]), ([0, 70, 5], [1, 2]), ([0, None, 70], [1, 2]), ([0, 35, 70], [1, 2])],
    ids=["one tower", "two towers", "bridged without GPS", "chained"],
)
@pytest.mark.parametrize("angle_step", [0, 20])
def test_positions_veto_identical_hardware(positions, expected, angle_step):
    images = [create_stain_image(angle=index * angle_step, metres_east=east) for index, east in enumerate(positions)]
    assert get_group_sizes(images) == expected


def test_views_around_one_tower_merge_through_intermediate_view():
    assert get_group_sizes([create_stain_image(angle=east, metres_east=east) for east in (0, 25, 50)]) == [3]


@pytest.mark.parametrize(("yaws", "expected"), [((20, -20), [2]), ((0, 0), [1, 1]), ((-20, 20), [1, 1])])
def test_distant_cameras_merge_only_if_their_rays_converge(yaws, expected):
    images = [create_stain_image(metres_east=0), create_stain_image(angle=20, metres_east=70)]
    for image, yaw in zip(images, yaws, strict=True):
        image.pose = CameraPose(yaw, -10, 0, 4)
    assert get_group_sizes(images) == expected


@pytest.mark.parametrize(("camera_east", "target_east", "expected"), [(70, 0, [2]), (5, 70, [1, 1])])
def test_rangefinder_targets_override_camera_positions(camera_east, target_east, expected):
    images = [create_stain_image(metres_east=0), create_stain_image(angle=20, metres_east=camera_east)]
    for image, east in zip(images, (0, target_east), strict=True):
        target = create_stain_image(metres_east=east).location
        image.capture = image.capture._replace(rangefinder_target=(*target, 60))
    assert get_group_sizes(images) == expected


@pytest.mark.parametrize("zoom", [3, 5, 10, 16])
def test_wide_and_zoomed_images_merge_only_for_same_scene(zoom):
    box = (985, 585, 1015, 615)
    wide, zoomed = create_zoom_pair(draw_stain(draw_ground(1, (2000, 1200)), box), box, zoom, 1000)
    _, elsewhere = create_zoom_pair(draw_stain(draw_ground(2, (2000, 1200)), box), box, zoom, 1000)
    assert (get_group_sizes([wide, zoomed]), get_group_sizes([wide, elsewhere])) == ([2], [1, 1])


@pytest.mark.parametrize(
    ("second_class", "corrected_class", "is_equipment", "expected"),
    [
        ("rust", None, False, [1, 1]),
        ("rust", "rust", False, [2]),
        ("oil", "rust", False, [2]),
        ("oil", None, True, [1, 1]),
    ],
)
def test_grouping_uses_corrected_and_detected_classes(second_class, corrected_class, is_equipment, expected):
    images = [create_stain_image(), create_stain_image(angle=20)]
    first, second = (image.observations[0] for image in images)
    second.class_name, second.is_equipment = second_class, is_equipment
    if corrected_class:
        correct_observation(first, corrected_class)
    assert get_group_sizes(images) == expected


def test_drawn_box_joins_group_but_not_box_of_same_image():
    images = [create_stain_image(), create_stain_image()]
    images[0].observations[0].score = None
    images[1].observations.append(replace(images[1].observations[0], box=(178, 98, 224, 144)))
    groups = Associator().group_observations(images)
    assert [[observation.score for observation in group] for group in groups] == [[0.8, None], [0.8]]


@pytest.mark.parametrize(
    ("box", "zoom", "angle", "expected_ratio"),
    [
        (BOX, 1, 0, 1),
        (BOX, 1.8, 30, 1),
        ((170, 90, 230, 150), 1, 0, 2.25),
        ((170, 90, 230, 150), 0.7, 20, 2.25),
        ((176, 70, 316, 190), 1, 0, 10.5),
        ((190, 110, 210, 130), 1, 0, 0.25),
    ],
)
def test_area_ratio_is_measured_through_registration(box, zoom, angle, expected_ratio):
    (match,), _ = Associator().compare_surveys([create_stain_image()], [create_stain_image(box, zoom, angle)])
    assert match.area_ratio == pytest.approx(expected_ratio, rel=0.1)
    assert match.has_same_appearance == (expected_ratio == 1)


def test_area_ratio_ignores_noise_of_tiny_box_and_part_outside_earlier_image():
    pixels = draw_stain(draw_stain(draw_ground(), TINY_BOX), (60, 100, 140, 160))
    earlier = create_image(pixels[:, 100:], [(96, 116, 104, 124), (0, 100, 40, 160)])
    matches, _ = Associator().compare_surveys(
        [earlier], [create_image(pixels, [(195, 115, 205, 125), (60, 100, 140, 160)])]
    )
    assert [match.area_ratio for match in matches] == [1, 1]


@pytest.mark.parametrize("stain_box", [None, (186, 106, 214, 134), (204, 122, 214, 132)])
def test_new_stain_in_same_box_changes_appearance_but_lighting_does_not(stain_box):
    pixels = draw_stain(draw_ground(), stain_box, (20, 15, 10)) if stain_box else draw_ground()
    current, box = perturb_image(pixels, BOX, 4, np.random.default_rng(0))
    (match,), _ = Associator().compare_surveys([create_image(draw_ground(), [BOX])], [create_image(current, [box])])
    assert match.has_same_appearance == (stain_box is None)


@pytest.mark.parametrize(("metres_east", "expected_count"), [(0, 3), (70, 0)])
def test_textureless_copy_matches_by_content_id(metres_east, expected_count):
    boxes = [(10 + 9 * index, 10, 17 + 9 * index, 21) for index in range(3)]
    earlier, current = (create_image(np.full((90, 120, 3), 99, np.uint8), boxes, east) for east in (0, metres_east))
    earlier.content_id = current.content_id = "content"
    matches, _ = Associator().compare_surveys([earlier], [current])
    actual = [
        (match.earlier.box == match.current.box, match.has_same_appearance, match.area_ratio) for match in matches
    ]
    assert actual == [(True, True, 1)] * expected_count


def test_best_view_is_compared_with_every_earlier_view():
    earlier_images = [create_stain_image(angle=angle) for angle in (5, 40, 80)]
    images = [create_stain_image(angle=angle) for angle in range(0, 360, 24)]
    best = images[7].observations[0]
    best.score = 0.9
    matches, _ = Associator().compare_surveys(earlier_images, images)
    assert [match.earlier.image for match in matches if match.current is best] == earlier_images


@pytest.mark.parametrize(
    ("left", "zoom", "expected_box"),
    [(40, 1, (146, 116, 170, 140)), (200, 1, None), (0, 0.4, None)],
    ids=["inside", "cut off", "too small"],
)
def test_coverage_requires_whole_box_at_detectable_size(left, zoom, expected_box):
    ground = draw_ground(1, (1000, 600))
    earlier = create_image(ground[:360, :600], [(186, 116, 210, 140)])
    pixels = cv2.resize(ground, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)[:360, left : left + 600]
    earlier.observations.append(replace(earlier.observations[0], box=(300, 100, 400, 200)))
    _, coverage = Associator().compare_surveys([earlier], [create_image(pixels, [])])
    boxes = {item.earlier: item.box for item in coverage}
    assert earlier.observations[1] in boxes
    assert boxes.get(earlier.observations[0]) == (expected_box and pytest.approx(expected_box, abs=2))


@pytest.mark.parametrize("state", ["valid", "corrupt", "other version", "box corrected"])
def test_stored_scene_replaces_view_unless_unusable(monkeypatch, state):
    earlier = create_stain_image()
    with monkeypatch.context() as patch:
        if state == "other version":
            patch.setattr("sa_yolo.inspection.registration.scene._FORMAT_VERSION", 0)
        content = Associator().serialize_scene(earlier)
    view_reads = []
    view = earlier.stored_view()
    earlier.stored_view = lambda: view_reads.append(1) or view
    earlier.stored_scene = lambda: content[:-9] if state == "corrupt" else content
    if state == "box corrected":
        correct_observation(earlier.observations[0], "oil", (181, 101, 221, 141))
    (match,), _ = Associator().compare_surveys([earlier], [create_stain_image(angle=25)])
    assert (match.has_same_appearance, bool(view_reads), len(content) < 50_000) == (True, state != "valid", True)


BOXES = st.lists(st.tuples(*[st.floats(-0.2, 1.1)] * 2, *[st.floats(0, 1)] * 2), max_size=3)
SIDES = st.sampled_from([1, 7, 40, 150, 400])


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(SIDES, SIDES, st.lists(st.tuples(st.sampled_from([1, 0.95, 0.2]), BOXES), min_size=2, max_size=4))
def test_groups_partition_observations_and_matches_are_one_to_one(width, height, views):
    images = []
    for crop_fraction, boxes in views:
        pixels = cv2.resize(draw_ground()[: int(240 * crop_fraction), : int(400 * crop_fraction)], (width, height))
        corners = [np.multiply((x, y, x + dx, y + dy), (width, height) * 2) for x, y, dx, dy in boxes]
        images.append(create_image(pixels, corners))
    groups = Associator().group_observations(images)
    assert Counter(chain(*groups)) == Counter(chain(*(image.observations for image in images)))
    assert all(len({observation.image for observation in group}) == len(group) for group in groups)
    matches, _ = Associator().compare_surveys(images[:1], images[1:])
    assert len({match.current for match in matches}) == len(matches)
    assert len({(match.earlier, match.current.image) for match in matches}) == len(matches)
    assert all(0 < match.area_ratio < np.inf for match in matches)
