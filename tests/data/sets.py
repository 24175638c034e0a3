"""Write and read tiny datasets in every label format, under the directory `set`, for the reader tests."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from sa_yolo.data.formats import read_dataset

IMAGE_SIZE = (64, 48)
BOXES = [("leak", 8, 12, 24, 36), ("rust", 32, 6, 56, 18)]
CLASS_NAMES = ["leak", "rust"]


def write_file(path, content):
    path = Path("set", path)
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(content, ensure_ascii=False) if isinstance(content, dict | list) else content
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def make_random_image(seed, size=IMAGE_SIZE):
    """Return multi-scale noise that is unique to `seed`."""
    rng, layers = np.random.default_rng(seed), []
    for grid_size in (5, 12, 30):
        coarse = Image.fromarray(rng.integers(256, size=(grid_size, grid_size, 3), dtype=np.uint8))
        layers.append(np.asarray(coarse.resize(size, Image.Resampling.BICUBIC)))
    return Image.fromarray(np.average(layers, 0, [3, 2, 1]).astype(np.uint8))


def write_image(path, seed=0, size=IMAGE_SIZE, orientation=None):
    exif = Image.Exif()
    exif.update({0x0112: orientation} if orientation else {})
    make_random_image(seed, size).save(write_file(path, b""), exif=exif)


def make_yolo_rows(boxes=BOXES, size=IMAGE_SIZE):
    width, height = size
    return "".join(
        f"{CLASS_NAMES.index(name)} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} "
        f"{(x2 - x1) / width} {(y2 - y1) / height}\n"
        for name, x1, y1, x2, y2 in boxes
    )


def make_voc_xml(boxes=BOXES, size=IMAGE_SIZE, filename="stale.jpg", inner_xml=""):
    objects = "".join(
        f"<object>{inner_xml}<name>{name}</name>\n<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
        "</bndbox></object>\n"
        for name, x1, y1, x2, y2 in boxes
    )
    size_xml = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>" if size else ""
    return f"<annotation>\n<filename>{filename}</filename>{size_xml}\n{objects}</annotation>\n"


def make_coco_json(boxes=BOXES, size=IMAGE_SIZE, file_name="a.jpg"):
    ids = {name: 7 * index for index, name in enumerate(sorted({box[0] for box in boxes}))}
    return {
        "images": [{"id": 42, "file_name": file_name, "width": size[0], "height": size[1]}],
        "categories": [{"id": category_id, "name": name} for name, category_id in ids.items()],
        "annotations": [
            {"image_id": 42, "category_id": ids[name], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for name, x1, y1, x2, y2 in boxes
        ],
    }


def make_labelme_json(boxes=BOXES, size=IMAGE_SIZE):
    shapes = [{"label": box[0], "points": [box[3:], box[1:3]], "shape_type": "rectangle"} for box in boxes]
    return {"shapes": shapes, "imagePath": "..\\old\\a.jpg", "imageWidth": size[0], "imageHeight": size[1]}


def make_supervisely_json(boxes=BOXES, size=IMAGE_SIZE):
    objects = [
        {"classTitle": name, "geometryType": "rectangle", "points": {"exterior": [[x1, y1], [x2 - 1, y2 - 1]]}}
        for name, x1, y1, x2, y2 in boxes
    ]
    return {"size": {"width": size[0], "height": size[1]}, "objects": objects}


def make_cvat_xml(boxes=BOXES, size=IMAGE_SIZE, inner_xml=""):
    shapes = "".join(
        f'<box label="{name}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>\n' for name, x1, y1, x2, y2 in boxes
    )
    opening_tag = f'<image id="0" name="a.jpg" width="{size[0]}" height="{size[1]}">'
    return f"<annotations>\n<version>1.1</version>\n{opening_tag}\n{shapes}{inner_xml}</image>\n</annotations>\n"


def make_label_studio_result(value, size=IMAGE_SIZE, **extra_fields):
    return {"original_width": size[0], "original_height": size[1], "from_name": "label", "value": value, **extra_fields}


def make_label_studio_task(results, url="/data/upload/1/a.jpg"):
    return {"id": 1, "data": {"image": url}, "annotations": [{"result": results}]}


def make_label_studio_json(boxes=BOXES, size=IMAGE_SIZE):
    x_scale, y_scale = 100 / size[0], 100 / size[1]
    values = [
        {
            "x": x1 * x_scale,
            "y": y1 * y_scale,
            "width": (x2 - x1) * x_scale,
            "height": (y2 - y1) * y_scale,
            "labels": [name],
        }
        for name, x1, y1, x2, y2 in boxes
    ]
    return [
        make_label_studio_task(
            [make_label_studio_result(value, size, id=f"r{index}") for index, value in enumerate(values)]
        )
    ]


def make_via_image(regions, name="a.jpg"):
    """Return a VIA image entry. `regions` has (shape attributes, region attributes) pairs."""
    entries = [{"shape_attributes": shape, "region_attributes": attributes} for shape, attributes in regions]
    return {f"{name}9": {"filename": name, "size": 9, "regions": entries, "file_attributes": {}}}


def make_via_json(boxes=BOXES, size=IMAGE_SIZE):
    return make_via_image(
        ({"name": "rect", "x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1}, {"kind": name})
        for name, x1, y1, x2, y2 in boxes
    )


# For each format: the image path, the label path, and the function that builds the labels.
FORMATS = {
    "yolo": ("images/a.jpg", "labels/a.txt", make_yolo_rows),
    "voc": ("a.jpg", "a.xml", make_voc_xml),
    "coco": ("images/a.jpg", "annotations/instances.json", make_coco_json),
    "labelme": ("a.jpg", "a.json", make_labelme_json),
    "supervisely": ("ds/img/a.jpg", "ds/ann/a.jpg.json", make_supervisely_json),
    "cvat": ("images/a.jpg", "annotations.xml", make_cvat_xml),
    "label-studio": ("images/a.jpg", "project-1.json", make_label_studio_json),
    "via": ("a.jpg", "via_export_json.json", make_via_json),
}


def write_single_image_dataset(format, boxes=BOXES, size=IMAGE_SIZE, orientation=None):
    """Write a dataset of one image in `format`, and return the path of its label file."""
    image_path, label_path, writer = FORMATS[format]
    write_image(image_path, orientation=orientation)
    if format == "yolo":
        write_file("data.yaml", "train: images\nnames: [leak, rust]\n")
    return write_file(label_path, writer(boxes, size))


def read_contents(path="set", format=None):
    """Return the non-ignored boxes by image name, and the problems as text."""
    dataset = read_dataset(path, format)
    boxes_by_image = {
        dataset.get_image_name(labelled_image): _list_rows(
            dataset, labelled_image.instances.select(~labelled_image.instances.ignored)
        )
        for labelled_image in dataset.images
    }
    return boxes_by_image, "\n".join(map(str, dataset.problems))


def _list_rows(dataset, instances):
    boxes = instances.boxes.astype(float).round(3).tolist()
    return [(dataset.class_names[label], *box) for label, box in zip(instances.labels, boxes, strict=True)]


def read_ignored_regions():
    dataset = read_dataset("set")
    return [
        row
        for labelled_image in dataset.images
        for row in _list_rows(dataset, labelled_image.instances.select(labelled_image.instances.ignored))
    ]


def read_polygon_areas():
    """Return the polygon area of each instance in the only image, or None where there is no polygon."""
    (labelled_image,) = read_dataset("set").images
    return [None if np.isnan(area) else area for area in labelled_image.instances.area_px.tolist()]


def read_single_image_boxes():
    boxes_by_image, problems = read_contents()
    (boxes,) = boxes_by_image.values()
    return boxes, problems


def read_splits(path="set"):
    dataset = read_dataset(path)
    return {
        split: [labelled_image.path.stem for labelled_image in images]
        for split, images in dataset.splits.items()
        if images
    }
