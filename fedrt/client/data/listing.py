"""List and fingerprint files without opening them.

Paths are `str` here, since creating a `Path` per file would double the time.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import create_not_found_error

MAX_DEPTH = 32
MAX_FILES = 2_000_000  # 10,000 patients of 200 slices

_SYSTEM_NAMES = frozenset(
    (
        *("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "lost+found"),
        *("$recycle.bin", "system volume information"),
        *("@eadir", "@recycle", "#recycle", "#snapshot", "~snapshot"),  # on network drives
    )
)


def resolve_existing_path(path: Path) -> Path:
    """Return the absolute path. Symlinks stay unresolved: a link name may be a patient id."""
    path = Path(os.path.abspath(path))  # noqa: PTH100
    if not (path.is_dir() or path.is_file()):
        raise create_not_found_error(path)
    return path


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(".zip")


def is_directory_or_archive(path: Path) -> bool:
    return path.is_dir() or (path.is_file() and is_archive(path))


def is_empty_or_absent(directory: Path) -> bool:
    """Return whether `directory` is absent or has only hidden and system entries."""
    if not directory.is_dir():
        return not directory.exists()
    return all(is_hidden_name(path.name) for path in directory.iterdir())


def is_hidden_name(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def iter_files(
    root_path: Path, on_error: Callable[[Path, OSError], None] = lambda directory, error: None
) -> Iterator[str]:
    """Yield the visible files in sorted order. `on_error` receives each unreadable directory."""
    visited_paths = set(map(str, root_path.resolve().parents))  # guards against symlink cycles
    entry_count = 0

    def walk_directory(directory: str, depth: int) -> Iterator[str]:
        nonlocal entry_count
        if (real_path := os.path.realpath(directory)) in visited_paths:
            return
        visited_paths.add(real_path)
        if depth > MAX_DEPTH:
            raise FedrtError(
                f"{directory} is nested over {MAX_DEPTH} directories deep.",
                code="directory-too-deep",
                hint="Move the scans to a higher directory.",
            )
        try:
            with os.scandir(directory) as scanner:
                entries = list(islice(scanner, MAX_FILES + 1))
            if (entry_count := entry_count + len(entries)) > MAX_FILES:
                raise build_too_many_files_error(root_path)
            for entry in sorted(entries, key=lambda entry: entry.name):
                if is_hidden_name(entry.name):
                    continue
                is_broken_link = entry.is_symlink() and not Path(entry).exists()
                if is_broken_link or entry.is_file():  # a broken link is reported when read
                    yield entry.path
                elif entry.is_dir():
                    yield from walk_directory(entry.path, depth + 1)
        except OSError as error:
            on_error(Path(directory), error)

    return walk_directory(str(root_path), 0) if root_path.is_dir() else iter([str(root_path)])


def build_too_many_files_error(root_path: Path) -> FedrtError:
    return FedrtError(
        f"{root_path} contains over {MAX_FILES:,} files and directories.",
        code="too-many-files",
        hint="Pass a directory with fewer entries.",
    )


def compute_file_fingerprint(files: Iterable[str | os.PathLike[str]]) -> str:
    """Compute a digest that changes when a file is modified, replaced, renamed or removed."""
    digest = hashlib.sha256()
    for file in files:
        try:
            # An archive member overrides `Path.stat`.
            stat = file.stat() if isinstance(file, Path) else os.stat(file)  # noqa: PTH116
            state = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        except OSError:
            state = "absent"
        digest.update(os.fsencode(f"{file}\0{state}\0"))
    return digest.hexdigest()
