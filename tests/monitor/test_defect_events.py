from pathlib import Path

import numpy as np
import pytest

from benchmarks.monitor.simulation import Conditions
from sa_yolo.core.polygons import compute_polygon_area
from sa_yolo.inspection.area.marks import ScaleMarks
from sa_yolo.monitor.tracking.frames import encode_jpeg
from sa_yolo.reports.builder import report
from tests.monitor.site import OTHER_STAIN, PLAIN_FLOOR, STAIN, Site, get_background

NEW, GROWN, CLEARED = "defect.new", "defect.grown", "defect.cleared"


@pytest.fixture
def site():
    with Site("out") as site:
        yield site


@pytest.mark.parametrize(("background", "has_masks"), [(None, False), (None, True), (PLAIN_FLOOR, False)])
def test_each_change_raises_one_event_in_its_third_image(background, has_masks):
    with Site("out", background, has_masks) as site:
        assert site.show(4) == []
        for stains, expected in (([STAIN], NEW), ([STAIN.scale_area(1.5)], GROWN), ([], CLEARED), ([STAIN], NEW)):
            assert [site.show(count, *stains) for count in (2, 1, 6)] == [[], [expected], []]
    assert len({event.defect_id for event in site.events}) == 1
    assert len({event.id for event in site.events}) == 4
    assert site.events[1].fields["area_ratio"] == pytest.approx(1.5, abs=0.05)
    assert ("polygons" in site.events[0].fields) == has_masks


@pytest.mark.parametrize("missed_index", range(3))
def test_one_missed_detection_does_not_delay_an_event(site, missed_index):
    site.show(8)
    for stain, expected in ((STAIN, NEW), (STAIN.scale_area(1.5), GROWN)):
        assert [site.show(1, stain, is_detected=index != missed_index) for index in range(3)] == [[], [], [expected]]
        assert site.show(4, stain) == []


def test_transient_detections_raise_nothing(site):
    assert site.show(3, STAIN) == [NEW]
    assert site.show(2, STAIN, OTHER_STAIN) + site.show(4, STAIN) == []
    assert site.show(2, STAIN.scale_area(2)) + site.show(4, STAIN) == []
    assert site.show(8, STAIN, is_detected=False) == []


@pytest.mark.parametrize("background", [None, PLAIN_FLOOR])
@pytest.mark.parametrize("obstacle", [(80, 100, 142, 160), (70, 40, 150, 230), (40, 60, 185, 200)])
def test_occluded_defect_is_not_cleared(background, obstacle):
    with Site("out", background) as site:
        assert site.show(4, STAIN) == [NEW]
        assert site.show(6, STAIN, obstacle=obstacle) + site.show(3, STAIN) == []
        assert site.show(3) == [CLEARED]


def test_slow_growth_raises_one_event_per_step(site):
    site.show(8, STAIN)
    for start in (1, 1.5):
        types = [site.show(1, STAIN.scale_area(start * factor)) for factor in np.geomspace(1, 1.5, 25)]
        assert list(filter(None, types)) == [[GROWN]]


def test_regrowth_after_partial_cleaning_raises_an_event(site):
    site.show(4, STAIN)
    assert site.show(8, STAIN.scale_area(0.4)) == []
    assert site.show(3, STAIN) == [GROWN]


def test_late_images_never_clear_a_defect(site):
    site.show(3, STAIN)
    assert site.show(5, is_late=True) == []


def test_equipment_raises_nothing(site):
    assert site.show(6, STAIN, label=1) == []


def test_ignored_region_discards_only_its_detections():
    with Site("out", ignore=(((60, 80), (160, 80), (160, 180), (60, 180)),)) as site:
        assert site.show(6, STAIN, OTHER_STAIN) == [NEW]
    assert site.events[0].fields["xyxy"][0] > 200


@pytest.mark.parametrize("marked_image", [None, Path("marked.jpg")])
def test_scale_gives_the_area_in_square_metres(marked_image):
    Path("marked.jpg").write_bytes(encode_jpeg(get_background()))
    marks = ScaleMarks(marked_image, [[50, 50], [250, 50], [250, 200], [50, 200]], [[0, 0], [2, 0], [2, 1.5], [0, 1.5]])
    with Site("out", has_masks=True, scale=marks) as site:
        site.show(3, STAIN)
    expected = pytest.approx(compute_polygon_area([STAIN.ring]) / 100**2, rel=0.03)
    assert site.events[0].fields["area_m2"] == expected
    assert report("out")[1].findings[0].metric_area.value == expected


def test_restarts_do_not_change_the_events():
    def run_timeline(directory, restarts):
        with Site(directory) as site:
            site.camera.conditions = Conditions()
            for stains in ([], [STAIN], [STAIN.scale_area(1.6), OTHER_STAIN], [OTHER_STAIN]):
                for _ in range(7):
                    site.show(1, *stains)
                    if restarts:
                        site.restart()
        return site.events

    expected = run_timeline("continuous", restarts=False)
    assert sorted(event.type for event in expected) == [CLEARED, GROWN, NEW, NEW]
    assert run_timeline("restarted", restarts=True) == expected
