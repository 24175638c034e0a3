"""Tests of dataset concatenation and class renaming."""

import pytest

from sa_yolo.core.errors import UserError
from sa_yolo.data.concatenation import parse_renames
from sa_yolo.data.formats import read_dataset
from tests.data.sets import BOXES, make_coco_json, make_voc_xml, make_yolo_rows, write_file, write_image

LEAK, RUST = BOXES
NEST = ("nest", 1, 2, 9, 9)


def write_voc_dataset(directory, boxes):
    write_image(f"{directory}/a.jpg")
    write_file(f"{directory}/a.xml", make_voc_xml(boxes))
    return f"set/{directory}"


def summarize_labels(dataset):
    """Return, per image, the classes of its boxes and its unlabelled classes."""
    names = dataset.class_names
    return {
        dataset.get_image_name(labelled_image): (
            [names[label] for label in labelled_image.instances.labels],
            [names[label] for label in labelled_image.unlabelled_classes],
        )
        for labelled_image in dataset.images
    }


def test_concatenation_tracks_unlabelled_classes_by_name():
    write_image("north/val/a.jpg")
    write_file("north/val/a.txt", make_yolo_rows([LEAK]))
    write_file("north/classes.txt", "leak\nrust\n")
    dataset = read_dataset(
        ["set/north", write_voc_dataset("south", [NEST, RUST]), write_voc_dataset("clean", [])], format="voc"
    )
    assert dataset.class_names == ["leak", "rust", "nest"]
    expected = {
        "north/val/a.jpg": (["leak"], ["nest"]),
        "south/a.jpg": (["nest", "rust"], ["leak"]),
        "clean/a.jpg": ([], []),
    }
    assert summarize_labels(dataset) == expected
    assert [part.has_val_split for part in dataset.parts] == [True, False, False]
    assert summarize_labels(dataset.remap_classes(["nest", "bird", "rust", "leak"])) == expected


def test_unique_part_names_are_order_independent():
    paths = [write_voc_dataset("2023/photos", [LEAK]), write_voc_dataset("2024/photos", [RUST])]
    assert summarize_labels(read_dataset(paths)).keys() == {"2023-photos/a.jpg", "2024-photos/a.jpg"}
    assert summarize_labels(read_dataset(paths)) == summarize_labels(read_dataset(paths[::-1]))
    assert summarize_labels(read_dataset([paths[0], paths[0] + "/"])).keys() == {"a.jpg"}


def test_shared_image_merges_unless_labels_conflict():
    write_image("a.jpg")
    files = [write_file("one.json", make_coco_json([LEAK])), write_file("two.json", make_coco_json([RUST]))]
    assert summarize_labels(read_dataset(files)) == {"set/a.jpg": (["leak", "rust"], [])}
    with pytest.raises(UserError, match="label 'leak' differently"):
        read_dataset(files, rename={"rust": "leak"})


@pytest.mark.parametrize(
    ("arguments", "expected_classes", "expected_labels"),
    [
        (["leak=oil"], ["oil", "nest", "rust"], ["oil", "rust", "nest"]),
        (["leak=rust", "rust=leak"], ["rust", "nest", "leak"], ["rust", "leak", "nest"]),
        (["leak=rust", "nest="], ["rust"], ["rust", "rust"]),
    ],
)
def test_rename_maps_classes(arguments, expected_classes, expected_labels):
    dataset = read_dataset(write_voc_dataset("one", [LEAK, RUST, NEST]), rename=parse_renames(arguments))
    assert dataset.class_names == expected_classes
    assert summarize_labels(dataset) == {"a.jpg": (expected_labels, [])}


def test_rename_merges_classes_before_concatenation():
    paths = [write_voc_dataset("one", [LEAK, ("Leak", *LEAK[1:])]), write_voc_dataset("two", [RUST])]
    dataset = read_dataset(paths, rename={"Leak": "leak", "rust": "leak"})
    assert summarize_labels(dataset) == {"one/a.jpg": (["leak"], []), "two/a.jpg": (["leak"], [])}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["leek=oil"], "Did you mean 'leak'"),
        (["leak"], "write OLD=NEW"),
        (["leak="], "drops every class"),
        (["leak=a", "leak=b"], "two new names"),
    ],
)
def test_rename_rejects_invalid_arguments(arguments, message):
    with pytest.raises(UserError, match=message):
        read_dataset(write_voc_dataset("one", [LEAK]), rename=parse_renames(arguments))
