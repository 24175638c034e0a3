"""Tests of reading zipped datasets."""

import shutil
import zipfile
from pathlib import Path

import pytest

from sa_yolo import UserError
from sa_yolo.data import split_files
from sa_yolo.data.formats import archives, read_dataset
from tests.data.sets import FORMATS, read_contents, write_single_image_dataset


def write_archive(members):
    with zipfile.ZipFile("export.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def zip_dataset(prefix="", separator="/"):
    files = {path.relative_to("set").as_posix(): path.read_bytes() for path in Path("set").rglob("*.*")}
    members = {(prefix + name).replace("/", separator): content for name, content in files.items()}
    write_archive(members | {"__MACOSX/._a.jpg": b"resource fork"})


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("prefix", "separator"), [("", "/"), ("Süd/", "/"), ("export/", "\\")])
def test_archive_equals_its_directory(format, prefix, separator):
    write_single_image_dataset(format)
    zip_dataset(prefix, separator)
    paths = set(Path().rglob("*"))
    assert list(read_contents("export.zip")[0].values()) == list(read_contents()[0].values())
    assert read_dataset("export.zip").display_name == str(Path("export.zip").absolute())
    assert set(Path().rglob("*")) == paths


def test_saved_split_of_archive_survives_cache_deletion():
    write_single_image_dataset("voc")
    zip_dataset()
    dataset = read_dataset("export.zip")
    split_files.save_split(Path("lists"), dataset, 0)
    shutil.rmtree(dataset.root)
    assert read_contents("lists") == read_contents()


@pytest.mark.parametrize("name", ["../a.txt", "images/../../a.txt", "/a.txt", "C:\\a.txt", "..\\a.txt"])
def test_archive_rejects_member_outside_root(name):
    write_archive({name: "0"})
    with pytest.raises(UserError, match="outside the archive's root"):
        read_dataset("export.zip")


@pytest.mark.parametrize(("limit", "message"), [("_MAX_UNCHECKED_BYTES", "100 times"), ("MAX_MEMBER_COUNT", "members")])
def test_archive_rejects_size_over_limit(monkeypatch, limit, message):
    monkeypatch.setattr(archives, limit, 1)
    write_archive({"a.txt": bytes(10**6), "b.txt": ""})
    with pytest.raises(UserError, match=message):
        read_dataset("export.zip")


def test_archive_rejects_truncated_download():
    write_archive({"a.txt": "0"})
    Path("export.zip").write_bytes(Path("export.zip").read_bytes()[:-30])
    with pytest.raises(UserError, match="not a readable zip file"):
        read_dataset("export.zip")
