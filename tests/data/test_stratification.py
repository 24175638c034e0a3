from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sa_yolo.data.curation.stratification import compute_split_sizes, stratify_images
from tests.support import build_labelled_image


def create_images(labels):
    return [
        build_labelled_image([[0, 0, 9, 9]] * len(image_labels), image_labels, path=f"{index}.jpg")
        for index, image_labels in enumerate(labels)
    ]


def get_image_ids(parts):
    return [[int(image.path.stem) for image in part] for part in parts]


@given(
    st.lists(st.integers(1, 30), min_size=3, max_size=40),
    st.sampled_from([(8, 1, 1), (1, 1, 1), (4, 1, 0)]),
    st.integers(0, 9),
)
def test_stratify_images_partitions_whole_groups(sizes, ratios, seed):
    groups = np.repeat(range(len(sizes)), sizes)
    parts = get_image_ids(stratify_images(create_images([[0]] * len(groups)), groups, [""] * len(groups), ratios, seed))
    assert sorted(index for part in parts for index in part) == list(range(len(groups)))
    assert sum(len(set(groups[part])) for part in parts) == len(sizes)
    assert [bool(part) for part in parts] == [ratio > 0 for ratio in ratios]


@pytest.mark.parametrize(
    ("total", "expected"), [(2000, [1600, 200, 200]), (71, [57, 7, 7]), (16, [13, 2, 1]), (3, [1, 1, 1])]
)
def test_compute_split_sizes_apportions_total(total, expected):
    assert (
        compute_split_sizes(total, (8, 1, 1)).tolist()
        == compute_split_sizes(total, (0.8, 0.1, 0.1)).tolist()
        == expected
    )


def test_stratify_images_balances_reproducibly():
    rng = np.random.default_rng(0)
    labels = [[0] * rng.integers(4) + [1] * (index % 50 == 0) for index in range(2000)]
    scenarios = [f"scenario {index // 500}" for index in range(2000)]
    groups = np.concatenate([np.arange(600) // 3, 1000 + np.arange(1400)])
    first, repeated, other = (
        get_image_ids(stratify_images(create_images(labels), groups, scenarios, (8, 1, 1), seed)) for seed in (0, 0, 1)
    )
    assert first == repeated != other
    assert [len(part) for part in first] == [1600, 200, 200]
    for part in first[1:]:
        assert sum(1 in labels[index] for index in part) == 4
        assert all(abs(count - 50) <= 1 for count in Counter(scenarios[index] for index in part).values())


def test_stratify_images_fits_uneven_groups_exactly():
    groups = np.repeat(range(7), [31, 27, 22, 7, 6, 4, 3])
    for seed in range(5):
        assert list(map(len, stratify_images(create_images([[0]] * 100), groups, [""] * 100, (8, 1, 1), seed))) == [
            80,
            10,
            10,
        ]
