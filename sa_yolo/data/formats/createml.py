"""Read Apple CreateML JSON: a list of images, each with boxes as a centre and a size in pixels."""

from typing import Any

from sa_yolo.data.formats.errors import translate_parse_errors
from sa_yolo.data.formats.reader import RawAnnotation, ReaderContext, normalize_class_name
from sa_yolo.data.formats.shapes import RawShape, make_centred_box
from sa_yolo.data.formats.syntax import get_aliased_field, load_json
from sa_yolo.io.directory import get_parent_directory, infer_split

IMAGE_KEYS = ("image", "imagefilename", "imageFilename")
ANNOTATION_KEYS = ("annotations", "annotation")


def read_createml(context: ReaderContext, files: list[str]) -> None:
    for path in files:
        with context.collect_errors(path):
            # LabelImg names a file after its image, so that name indicates no split.
            file_split = None if context.finder.match_label_file(path) else infer_split(path)
            annotations = []
            with translate_parse_errors("not a CreateML file"):
                entries = list(load_json(context, path))
            for index, entry in enumerate(entries, 1):
                with translate_parse_errors(f"image {index}"):
                    declared_name = str(get_aliased_field(entry, IMAGE_KEYS))
                    shapes = [
                        _parse_box(box, f"image {index}, box {box_index}")
                        for box_index, box in enumerate(get_aliased_field(entry, ANNOTATION_KEYS) or [], 1)
                    ]
                if image := context.find_image(path, declared_name):
                    split = file_split or infer_split(get_parent_directory(image))
                    annotations.append(RawAnnotation(image, path, shapes, split, declared_name=declared_name))
            context.add_annotations(annotations)
    context.report_unlabelled_images("no CreateML file lists it")


def _parse_box(box: dict[str, Any], location: str) -> RawShape:
    values = [float(box["coordinates"][key]) for key in ("x", "y", "width", "height")]
    return make_centred_box(normalize_class_name(box["label"]), values, location)
