"""Extract a zipped dataset into the cache directory. Nothing is written next to the archive."""

import hashlib
import lzma
import shutil
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath

from filelock import FileLock

from sa_yolo.core.errors import UserError
from sa_yolo.core.progress import track_progress
from sa_yolo.io.directory import infer_split
from sa_yolo.io.files import get_cache_directory, open_atomic

MAX_MEMBER_COUNT = 1_000_000
MAX_COMPRESSION_RATIO = 100
_MAX_UNCHECKED_BYTES = 2**26  # an archive that expands to less may have any ratio
_UTF8_FLAG = 0x800
_ENCRYPTED_FLAG = 0x1
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError, UnicodeDecodeError)


def extract_archive(path: Path) -> Path:
    """Return the directory of the dataset in the zip file `path`. Archives with equal members share one extraction.

    Raises:
        UserError: If the archive is damaged, encrypted, over a limit, or has a member outside its root.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            members = _index_members(path, archive)
            listing = sorted((name, member.file_size, member.CRC) for name, member in members.items())
            digest = hashlib.blake2b(ascii(listing).encode(), digest_size=16).hexdigest()
            directory = get_cache_directory("archives-v1") / digest / path.name
            directory.mkdir(parents=True, exist_ok=True)
            with FileLock(directory.with_name(".lock")):
                _extract_missing_members(path, archive, members, directory)
    except _ARCHIVE_ERRORS as error:
        raise UserError(f"{path} is not a readable zip file ({error}). Download it again, or extract it.") from None
    except UserError:
        raise
    except OSError as error:
        raise UserError(
            f"Cannot extract {path} ({error.strerror or error}). Extract it, and pass that directory."
        ) from None
    # An archive of a directory has that directory as its only top-level entry.
    top_level_names = {name.partition("/")[0] for name in members}
    if len(top_level_names) == 1 and (name := top_level_names.pop()) not in members and infer_split(name) is None:
        return directory / name
    return directory


def _index_members(path: Path, archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Return the files by their relative POSIX path, without macOS's metadata."""
    if len(archive.infolist()) > MAX_MEMBER_COUNT:
        raise UserError(
            f"{path} is over the limit of {MAX_MEMBER_COUNT:,} members. Extract it, and pass that directory."
        )
    members = {}
    for member in archive.infolist():
        name = _decode_member_name(member).replace("\\", "/")
        parts = PurePosixPath(name).parts
        if name.endswith("/") or not parts or parts[0] in ("__MACOSX", ".DS_Store"):
            continue
        if name.startswith("/") or ".." in parts or any(PureWindowsPath(part).drive for part in parts):
            raise UserError(f"{path} has the member {name!r}, which is outside the archive's root. Export it again.")
        if member.flag_bits & _ENCRYPTED_FLAG:
            raise UserError(f"{path} is encrypted. Extract it, and pass that directory.")
        members["/".join(parts)] = member
    if not members:
        raise UserError(f"{path} is empty. Download it again.")
    byte_count = sum(member.file_size for member in members.values())
    if byte_count > max(_MAX_UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size):
        raise UserError(
            f"{path} expands to {byte_count // 2**20:,} MB, over the limit of {MAX_COMPRESSION_RATIO} times its size. "
            "If you trust it, extract it, and pass that directory."
        )
    return members


def _decode_member_name(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without setting the flag, and zipfile then decodes them as CP437."""
    if not member.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


def _extract_missing_members(
    path: Path, archive: zipfile.ZipFile, members: dict[str, zipfile.ZipInfo], directory: Path
) -> None:
    """Comparing sizes resumes an interrupted extraction. zipfile never reads more than a member's declared size."""
    missing = [
        (directory / name, member)
        for name, member in members.items()
        if not (directory / name).is_file() or (directory / name).stat().st_size != member.file_size
    ]
    byte_count = sum(member.file_size for _, member in missing)
    if byte_count > shutil.disk_usage(directory.parent).free:
        raise UserError(
            f"{path} needs {byte_count // 2**20:,} MB in {directory.parent}, which has less free space. "
            "Set SA_YOLO_CACHE to a directory on a larger disk."
        )
    for target, member in track_progress(missing, "Extracting", len(missing)):
        target.parent.mkdir(parents=True, exist_ok=True)
        with archive.open(member) as source, open_atomic(target, durable=False) as file:
            shutil.copyfileobj(source, file)
