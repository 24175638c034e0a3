"""Per-image tags, such as a scenario or a site, from subdirectory names or from a CSV file."""

import csv
import io
import posixpath
import re
from pathlib import Path
from typing import NamedTuple

from sa_yolo.core.errors import UserError
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.data.formats.errors import LabelFileError
from sa_yolo.data.formats.reader import MAX_LABEL_BYTES, decode_text
from sa_yolo.io.directory import get_stem, group_by_key, match_path_suffix, normalize_case

FROM_DIRECTORIES = "folders"
_LAYOUT_DIRECTORY = re.compile(r"(jpeg)?(images?|imgs?)|(train(ing|val)?|val(id(ation)?)?|test(ing)?)\d*|\.*")
_IMAGE_COLUMN = re.compile(r"(image|photo|file)?[ _-]?(name|path|file)?")


class _TagRow(NamedTuple):
    line: int
    image_name: str
    tag: str


def read_tags(dataset: DetectionDataset, source: str, default_column: str) -> list[str]:
    """Return the tag of each image of `dataset`, or "" for an image that has none.

    Args:
        dataset: The dataset.
        source: "folders", FILE.csv, or FILE.csv:COLUMN.
        default_column: The column to read if the file has several and `source` names none.

    Raises:
        UserError: If the file is missing or invalid, or matches no image.
    """
    names = [dataset.get_image_name(image) for image in dataset.images]
    if source == FROM_DIRECTORIES:
        return [_get_directory_tag(name) for name in names]
    path = Path(source)
    requested_column = None
    if not path.is_file() and ":" in source:
        file, _, requested_column = source.rpartition(":")
        path = Path(file)
    if not path.is_file():
        raise UserError(f"{source} is not a file. Give `{FROM_DIRECTORIES}`, a CSV file, or FILE.csv:COLUMN.")
    try:
        if path.stat().st_size > MAX_LABEL_BYTES:
            raise LabelFileError(f"the file is over the limit of {MAX_LABEL_BYTES // 2**20} MB")
        return _match_rows(names, _parse_rows(decode_text(path.read_bytes()), requested_column, default_column))
    except (LabelFileError, csv.Error) as error:
        raise UserError(f"{path}: {error}") from None


def _get_directory_tag(name: str) -> str:
    """Return the image's directories, without layout directories such as `images` and `train`."""
    directories = name.split("/")[:-1]
    return "/".join(
        directory for directory in directories if not _LAYOUT_DIRECTORY.fullmatch(normalize_case(directory))
    )


def _parse_rows(text: str, requested_column: str | None, default_column: str) -> list[_TagRow]:
    """Return the rows below the header, using the first delimiter for which some line is a header."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        for header in reader:
            columns = _find_columns(header, requested_column, default_column)
            if columns is None:
                continue
            rows = []
            for cells in reader:
                padded = cells + [""] * len(header)
                image, tag = (padded[column] for column in columns)
                if cells != header and image.strip() and tag.strip():
                    rows.append(_TagRow(reader.line_num, image.strip(), " ".join(tag.split())))
            return rows
    raise LabelFileError(f"it needs a header row with the columns `image` and `{requested_column or default_column}`")


def _find_columns(header: list[str], requested_column: str | None, default_column: str) -> tuple[int, int] | None:
    """Return the indices of the image column and the tag column, or None if the line is not a header."""
    titles = {normalize_case(cell.strip()): index for index, cell in enumerate(header) if cell.strip()}
    image = next((title for title in titles if _IMAGE_COLUMN.fullmatch(title)), None)
    other_titles = [title for title in titles if title != image]
    if image is None or not other_titles:
        return None
    if requested_column:
        tag = normalize_case(requested_column)
    elif len(other_titles) == 1:
        tag = other_titles[0]
    else:
        tag = default_column
    if tag not in other_titles:
        raise LabelFileError(f"it has no column {tag!r}; name one of {', '.join(other_titles)} as FILE.csv:COLUMN")
    return titles[image], titles[tag]


def _match_rows(names: list[str], rows: list[_TagRow]) -> list[str]:
    by_name = group_by_key(
        (normalize_case(key), name) for name in names for key in (posixpath.basename(name), get_stem(name))
    )
    tags: dict[str, str] = {}
    spellings: dict[str, str] = {}  # "Site A" and "site a" are one site
    for line_number, image_name, tag in rows:
        matches = match_path_suffix(image_name, by_name)
        if len(matches) > 1:
            raise LabelFileError(
                f"line {line_number}: {image_name} could be {matches[0]} or {matches[1]}; give its directory too"
            )
        tag = spellings.setdefault(normalize_case(tag), tag)
        if matches and tags.setdefault(matches[0], tag) != tag:
            raise LabelFileError(f"line {line_number}: {image_name} is listed as both {tags[matches[0]]!r} and {tag!r}")
    if not tags:
        raise LabelFileError("none of its rows names an image of this dataset")
    return [tags.get(name, "") for name in names]
