"""Match labels to images, allowing for the file name changes that labelling tools and web servers make."""

import posixpath
import re
from functools import cached_property
from urllib.parse import unquote

from sa_yolo.io.directory import (
    DirectoryIndex,
    count_common_prefix,
    find_closest_images,
    get_parent_directory,
    get_stem,
    group_by_key,
    normalize_case,
    select_highest_scoring,
)
from sa_yolo.io.file_types import IMAGE_SUFFIXES, get_suffix

# The prefix that Label Studio adds to an uploaded or downloaded file's name. Dates are excluded.
_RANDOM_PREFIX = re.compile(r"^(?!(19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}(-|__)")


class ImageFinder:
    """Matches the exact name first, and falls back to names that an upload would have changed to it."""

    def __init__(self, directory: DirectoryIndex) -> None:
        self.directory = directory

    def match_label_file(self, label_file: str) -> list[str]:
        """Return the candidate images of a sidecar file. Both `a.json` and `a.jpg.json` match `a.jpg`."""
        stem = get_stem(label_file)
        exact_matches = self.directory.find_images_by_stem(stem) or self.directory.find_images_by_name(stem)
        if exact_matches:
            return exact_matches
        return self._match_upload_name(get_stem(stem) if get_suffix(stem) in IMAGE_SUFFIXES else stem)

    def match_declared_name(self, declared_name: str, label_file: str, subset: str = "") -> list[str]:
        """Return the best matches of a path or URL in `label_file`. CVAT stores each `subset` in a subdirectory."""
        path = declared_name.replace("\\", "/").strip()
        sibling_path = posixpath.normpath(posixpath.join(get_parent_directory(label_file), path))
        matches = self.directory.find_images_by_name(posixpath.join(subset, path))
        if sibling_path in matches:
            return [sibling_path]
        return find_closest_images(
            matches or self._match_approximately(posixpath.join(subset, extract_url_path(path))), label_file
        )

    def mirrors_other_directory(self, label_file: str, image: str) -> bool:
        """Return whether the label directory is named after other images, as `labels/south` is for `north/1.jpg`."""
        label_components = set(normalize_case(get_parent_directory(label_file)).split("/")) - set(
            normalize_case(get_parent_directory(image)).split("/")
        )
        return not label_components.isdisjoint(self._image_directory_names)

    def _match_approximately(self, path: str) -> list[str]:
        *directories, name = normalize_case(path).split("/")
        if get_suffix(name) in IMAGE_SUFFIXES:
            renamed = [
                image for image in self._match_upload_name(get_stem(name)) if get_suffix(image) == get_suffix(name)
            ]
            matches = self.directory.find_images_by_name(path) or renamed
        else:  # CVAT names a video's frames without a suffix
            matches = self.directory.find_images_by_stem(name)
        return select_highest_scoring(
            matches, lambda image: count_common_prefix(directories[::-1], normalize_case(image).split("/")[-2::-1])
        )

    def _match_upload_name(self, stem: str) -> list[str]:
        """Either name may have the random prefix. Two different prefixes are two uploads, and possibly two images."""
        name = sanitize_upload_name(stem)
        return (
            self._images_by_upload_name.get(name)
            or self._images_by_upload_name.get(_RANDOM_PREFIX.sub("", name))
            or self._images_by_unprefixed_name.get(name, [])
        )

    @cached_property
    def _images_by_upload_name(self) -> dict[str, list[str]]:
        return group_by_key((sanitize_upload_name(get_stem(image)), image) for image in self.directory.images)

    @cached_property
    def _images_by_unprefixed_name(self) -> dict[str, list[str]]:
        entries = self._images_by_upload_name.items()
        return group_by_key((_RANDOM_PREFIX.sub("", name), image) for name, images in entries for image in images)

    @cached_property
    def _image_directory_names(self) -> set[str]:
        directories = {get_parent_directory(image) for image in self.directory.images}
        return {name for directory in directories for name in normalize_case(directory).split("/") if name}


def sanitize_upload_name(stem: str) -> str:
    """Sanitize `stem` as web servers do: replace spaces with underscores, and drop brackets and other symbols."""
    return re.sub(r"[^-\w.]", "", normalize_case(unquote(stem)).strip().replace(" ", "_")) or stem


def extract_url_path(declared_name: str) -> str:
    """Return the file path in a URL, including Label Studio's form `/data/local-files/?d=PATH`."""
    address, _, query = declared_name.partition("?")
    return unquote(query.removeprefix("d=") if query.startswith("d=") else address).replace("\\", "/")
