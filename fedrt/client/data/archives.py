"""Present the members of zip archives as files, which are extracted on demand."""

import errno
import os
import shutil
import stat
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence, Set
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from fedrt.client.data.listing import MAX_DEPTH, is_archive, is_hidden_name
from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import lock_directory

MAX_ARCHIVE_ENTRIES = 500_000  # including those of nested archives
MAX_ARCHIVE_LEVELS = 3
MAX_MEMBER_BYTES = 8 << 30
MAX_EXPANSION_RATIO = 200  # enforced above `MAX_UNCHECKED_BYTES`: a mask compresses 1,000-fold
MAX_UNCHECKED_BYTES = 1 << 30
MAX_EXTRACTED_BYTES = 1 << 30  # above this, the least recently used members are deleted

_MIN_EXTRACTED_FILES = 8  # another thread may be about to open one of these
_DIRECTORY_PREFIX = "fedrt-unzip-"
_ENCRYPTED_FLAG, _UTF8_FLAG = 0x1, 0x800
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError)
_EXTRACT_HINT = "Extract the scans, and remove the archive."


@dataclass(frozen=True, slots=True)
class _MemberLocation:
    archive: Path  # an `ArchiveMember` if the archive is nested
    name: str
    byte_count: int


class ArchiveMember(Path):
    """A file in an archive, under the path that it would have after extraction.

    `os.fspath` and `open` extract it, `stat` does not, and an f-string shows its real location.
    Derived paths, such as `parent`, are plain paths that need not exist.
    """

    def __init__(self, path: Path, location: _MemberLocation, extractor: ArchiveExtractor) -> None:
        super().__init__(path)
        self.location, self._extractor = location, extractor

    def with_segments(self, *segments: str | os.PathLike[str]) -> Any:
        return Path(*segments)

    def __reduce__(self) -> tuple[Any, ...]:
        return ArchiveMember, (Path(self), self.location, self._extractor)

    def __format__(self, format_spec: str) -> str:
        return format(f"{self.location.archive}/{self.location.name}", format_spec)

    def __fspath__(self) -> str:
        return str(self._extractor.extract_member(self))

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        """Return the member's size with the archive's times, which are stable across runs."""
        archive_stat = self.location.archive.stat()
        return os.stat_result(
            (*archive_stat[:6], self.location.byte_count, *archive_stat[7:]),
            {"st_mtime_ns": archive_stat.st_mtime_ns, "st_ctime_ns": archive_stat.st_ctime_ns},
        )


def get_source_file(path: Path) -> Path:
    """Return the file in the data directory that is or contains `path`."""
    return get_source_file(path.location.archive) if isinstance(path, ArchiveMember) else path


def is_extracted(archive: Path, members: Sequence[ArchiveMember], files: Set[Path]) -> bool:
    """Return whether `files` has a copy of `archive`, in a subdirectory or directly beside it."""
    if not files.isdisjoint(members):
        return True
    for member in members:
        source = member
        while isinstance(source.location.archive, ArchiveMember):
            source = source.location.archive
        copy = archive.parent / source.location.name
        if not (copy in files and copy.is_file() and copy.stat().st_size == source.stat().st_size):
            return False
    return True


class ArchiveExtractor:
    """Extracts members to an owner-only temporary directory, deleted with the last member path."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open_archive = lru_cache(MAX_ARCHIVE_LEVELS + 1)(zipfile.ZipFile)
        self._extracted_paths: OrderedDict[_MemberLocation, Path] = OrderedDict()
        self._extracted_bytes = 0
        self._file_numbers = count()
        self._directory: Path | None = None
        self._resources = ExitStack()
        weakref.finalize(self, self._resources.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return ArchiveExtractor, ()

    def delete_extracted_files(self) -> None:
        """Free the disk space. Members remain readable."""
        with self._lock:
            self._open_archive.cache_clear()
            self._extracted_paths.clear()
            self._extracted_bytes, self._directory = 0, None
            self._resources.close()

    def list_members(self, archive: Path) -> list[ArchiveMember]:
        """List the visible files in `archive` and in nested archives, validating the limits."""
        members, entry_count, byte_count = [], 0, 0
        pending_archives = [(archive, 1)]
        try:
            max_bytes = max(MAX_UNCHECKED_BYTES, MAX_EXPANSION_RATIO * archive.stat().st_size)
            while pending_archives:
                path, level = pending_archives.pop()
                if level > MAX_ARCHIVE_LEVELS:
                    raise _build_limit_error(archive, f"{MAX_ARCHIVE_LEVELS} levels of archives")
                entries = self._open_archive(path).infolist()
                if (entry_count := entry_count + len(entries)) > MAX_ARCHIVE_ENTRIES:
                    raise _build_limit_error(archive, f"{MAX_ARCHIVE_ENTRIES:,} entries")
                if (byte_count := byte_count + sum(e.file_size for e in entries)) > max_bytes:
                    raise _build_limit_error(archive, f"{MAX_EXPANSION_RATIO} times its own size")
                for member in self._iter_members(path, entries):
                    if is_archive(member):
                        pending_archives.append((member, level + 1))
                    else:
                        members.append(member)
        except (*_ZIP_ERRORS, OSError) as error:
            raise FedrtError(
                f"{archive} cannot be read as a zip archive: {error}.",
                code="corrupt-archive",
                hint="Check its permissions, or copy it again.",
            ) from None
        if len(set(members)) < len(members):
            raise _build_unsupported_error(archive, "two files with the same name")
        return members

    def _iter_members(
        self, archive: Path, entries: list[zipfile.ZipInfo]
    ) -> Iterator[ArchiveMember]:
        files = [
            (entry, parts)
            for entry in entries
            if not (entry.is_dir() or stat.S_ISLNK(entry.external_attr >> 16))
            and not any(map(is_hidden_name, parts := _split_member_name(archive, entry)))
            and parts
        ]
        # `P1.zip` becomes the directory `P1`, unless it holds `P1/` or the file `P1` itself.
        is_self_named = {parts[0] for _, parts in files} == {archive.stem} or (
            len(files) == 1 and files[0][1][0].partition(".")[0] == archive.stem
        )
        directory = archive.parent if is_self_named else archive.parent / archive.stem
        for entry, parts in files:
            _validate_entry(archive, entry)
            location = _MemberLocation(archive, entry.filename, entry.file_size)
            yield ArchiveMember(directory.joinpath(*parts), location, self)

    def extract_member(self, member: ArchiveMember) -> Path:
        """Return the extracted copy of `member`. Like `open`, raise `OSError` on failure."""
        location = member.location
        with self._lock:
            if location not in self._extracted_paths:
                self._extracted_paths[location] = self._copy_member(member)
                self._extracted_bytes += location.byte_count
            self._extracted_paths.move_to_end(location)
            while (
                self._extracted_bytes > MAX_EXTRACTED_BYTES
                and len(self._extracted_paths) > _MIN_EXTRACTED_FILES
            ):
                oldest_location, oldest_path = self._extracted_paths.popitem(last=False)
                self._extracted_bytes -= oldest_location.byte_count
                oldest_path.unlink(missing_ok=True)
            return self._extracted_paths[location]

    def _copy_member(self, member: ArchiveMember) -> Path:
        self._directory = self._directory or _create_locked_directory(self._resources)
        # The member's name never becomes part of the path. ITK needs the suffix.
        suffix = member.suffix.lower() if member.suffix[1:].isalpha() else ""
        path = self._directory / f"{next(self._file_numbers)}{suffix:.8}"
        try:
            archive = self._open_archive(member.location.archive)
            with archive.open(member.location.name) as source, path.open("wb") as target:
                shutil.copyfileobj(source, target, 1 << 20)
        except (*_ZIP_ERRORS, KeyError, RuntimeError, OSError) as error:
            path.unlink(missing_ok=True)
            message = (
                f"extraction to {self._directory.parent} failed: {error.strerror}"
                if isinstance(error, OSError) and error.strerror
                else f"the archive {get_source_file(member)} is corrupt"
            )
            raise OSError(errno.EIO, message, f"{member}") from error
        return path


def _create_locked_directory(resources: ExitStack) -> Path:
    """Create a directory that `resources` deletes, and delete those of killed processes."""
    for directory in Path(tempfile.gettempdir()).glob(f"{_DIRECTORY_PREFIX}*"):
        with suppress(OSError, FedrtError):
            # A directory without extracted files may not be locked yet.
            is_ours = directory.lstat().st_uid == os.getuid() and not directory.is_symlink()
            if is_ours and any(directory.glob("[0-9]*")):
                with lock_directory(directory):
                    shutil.rmtree(directory)
    directory = Path(tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX))
    resources.callback(shutil.rmtree, directory, ignore_errors=True)
    resources.enter_context(lock_directory(directory))
    return directory


def _split_member_name(archive: Path, entry: zipfile.ZipInfo) -> list[str]:
    name = entry.filename
    if not entry.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):  # macOS and Info-ZIP write UTF-8 without the flag
            name = name.encode("cp437").decode()
    parts = name.replace("\\", "/").split("/")
    if ".." in parts or not parts[0] or parts[0].endswith(":"):
        raise _build_unsupported_error(archive, f"a path outside the archive, {name!r:.200}")
    if len(parts) > MAX_DEPTH:
        raise _build_limit_error(archive, f"{MAX_DEPTH} levels of directories")
    return [part for part in parts if part not in ("", ".")] if parts[-1] else []


def _validate_entry(archive: Path, entry: zipfile.ZipInfo) -> None:
    if entry.file_size > MAX_MEMBER_BYTES:
        raise _build_limit_error(archive, f"{MAX_MEMBER_BYTES >> 30} GiB in one file")
    if entry.flag_bits & _ENCRYPTED_FLAG:
        raise _build_unsupported_error(archive, "encrypted files")
    # `zipfile` does not bound the memory that the other methods use.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise _build_unsupported_error(archive, "a compression method other than Deflate")


def _build_limit_error(archive: Path, limit: str) -> FedrtError:
    return FedrtError(
        f"{archive} contains over {limit}.", code="archive-too-large", hint=_EXTRACT_HINT
    )


def _build_unsupported_error(archive: Path, content: str) -> FedrtError:
    return FedrtError(
        f"{archive} contains {content}.", code="unsupported-archive", hint=_EXTRACT_HINT
    )
