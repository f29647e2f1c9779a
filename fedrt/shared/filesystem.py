"""Atomic writes, directory locks, input file validation, and escaping of file names and CSV."""

import csv
import io
import os
import re
import shutil
import tempfile
import unicodedata
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from urllib.parse import quote

from fedrt.shared.errors import FedrtError

_FORMULA_PATTERN = re.compile(r"[\t\r]|\s*+[=+@-]")  # an import may trim the whitespace
_PARTIAL_NAME_TEMPLATE = ".{}.partial"  # a file or directory that is being written
_LOCK_SUFFIX = ".lock"  # of the sibling file that is locked while a partial directory is in use

# For outputs with patient ids or images.
PRIVATE_FILE_MODE = 0o600
PRIVATE_DIRECTORY_MODE = 0o700


def write_atomically(path: Path, content: bytes | str, *, mode: int = 0o666) -> None:
    with replace_file_atomically(path, mode=mode) as partial_path:
        partial_path.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def replace_file_atomically(path: Path, *, mode: int = 0o666) -> Iterator[Path]:
    """Yield a temporary file that replaces `path` on success, atomically even on power loss."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _reserve_partial_path(path.parent, target_path=path) as partial_path:
        partial_path.touch(mode)
        initial_mode = partial_path.stat().st_mode
        yield partial_path
        if partial_path.stat().st_mode != initial_mode:  # a library replaced the file
            partial_path.chmod(initial_mode)
        _fsync_file(partial_path)
        partial_path.replace(path)


@contextmanager
def create_directory_atomically(directory: Path, *, mode: int = 0o777) -> Iterator[Path]:
    """Yield a temporary directory, moved into `directory` on success, never overwriting.

    `mode` limits the permissions of every new directory and file.
    """
    is_new = not directory.exists()
    with _create_partial_directory(
        directory.parent if is_new else directory, mode, target_path=directory
    ) as partial_path:
        yield partial_path
        for path in partial_path.rglob("*"):
            if (current_mode := path.stat().st_mode) & 0o777 & ~mode:
                with suppress(OSError):  # SMB and FAT mounts have fixed modes
                    path.chmod(current_mode & mode)
            if path.is_file():
                _fsync_file(path)
        moves = (
            {directory: partial_path}
            if is_new
            else {directory / entry.name: entry for entry in partial_path.iterdir()}
        )
        if existing_path := min(filter(Path.exists, moves), default=None):
            raise FedrtError(
                f"{existing_path} already exists.",
                code="output-exists",
                hint="Choose another directory, or remove it.",
            )
        for target, source in moves.items():
            source.rename(target)


def create_directories(directory: Path, mode: int) -> None:
    """Create `directory` and its missing parents with `mode`. Existing ones keep their mode."""
    if not directory.parent.exists():
        create_directories(directory.parent, mode)
    directory.mkdir(mode, exist_ok=True)


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """Yield an owner-only temporary directory. After a kill, the next call removes it."""
    parent_directory = Path(tempfile.gettempdir())
    remove_abandoned_directories(parent_directory)
    with _create_partial_directory(
        parent_directory, PRIVATE_DIRECTORY_MODE, target_path=parent_directory
    ) as scratch_directory:
        yield scratch_directory


def remove_partial_files(directory: Path) -> None:
    """Remove temporary files of killed processes. The caller must hold the directory's lock."""
    for partial_path in directory.glob(_PARTIAL_NAME_TEMPLATE.format("?" * 32)):
        _remove_if_abandoned(partial_path) if partial_path.is_dir() else _remove_path(partial_path)


def remove_abandoned_directories(directory: Path) -> None:
    """Remove temporary directories of killed processes. Those of running processes stay."""
    for partial_path in filter(
        Path.is_dir, directory.glob(_PARTIAL_NAME_TEMPLATE.format("?" * 32))
    ):
        _remove_if_abandoned(partial_path)


def _remove_if_abandoned(partial_directory: Path) -> None:
    # filelock's `Timeout` is an OSError.
    with suppress(OSError), _lock_partial_directory(partial_directory):
        shutil.rmtree(partial_directory)


@contextmanager
def _lock_partial_directory(partial_directory: Path) -> Iterator[None]:
    from filelock import FileLock  # slower to import than a cached `fedrt check`

    lock_path = partial_directory.with_name(partial_directory.name + _LOCK_SUFFIX)
    with FileLock(lock_path, timeout=0):
        try:
            yield
        finally:
            _remove_path(lock_path)


@contextmanager
def _create_partial_directory(directory: Path, mode: int, *, target_path: Path) -> Iterator[Path]:
    create_directories(directory, mode)
    with (
        _reserve_partial_path(directory, target_path=target_path) as partial_path,
        _lock_partial_directory(partial_path),
    ):
        partial_path.mkdir(mode)
        yield partial_path


@contextmanager
def _reserve_partial_path(directory: Path, *, target_path: Path) -> Iterator[Path]:
    partial_path = directory / _PARTIAL_NAME_TEMPLATE.format(uuid.uuid4().hex)
    try:
        yield partial_path
    except OSError as error:
        if str(error.filename or partial_path).startswith(str(partial_path)):
            error.filename = str(target_path)  # report the destination, not the temporary name
        raise
    finally:
        _remove_path(partial_path)


def _fsync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _remove_path(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def write_csv(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], *, mode: int = 0o666
) -> None:
    """Write a CSV file, with `None` as an empty cell and spreadsheet formulas escaped."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerows(map(_escape_csv_formula, row) for row in chain([header], rows))
    write_atomically(path, buffer.getvalue(), mode=mode)


def _escape_csv_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and _FORMULA_PATTERN.match(cell)
    return f"'{cell}" if is_formula else cell


def expand_user(path: str | os.PathLike[str]) -> str:
    """Expand a leading `~`. Unlike `Path.expanduser`, accept a directory named like `~old`."""
    return os.path.expanduser(path)  # noqa: PTH111


def encode_file_name(text: str) -> str:
    """Encode `text` injectively as a single path component."""
    name = "".join(
        character if character.isalnum() or character in " @" else quote(character, safe="")
        for character in text
    )
    return "%2E" + name[1:] if name.startswith(".") else name


def escape_surrogates(text: str) -> str:
    """Make `text` encodable as UTF-8. File names from Windows archives may not be."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


@contextmanager
def lock_directory(directory: Path, *, blocking: bool = False) -> Iterator[None]:
    """Hold an inter-process lock on `directory`. The OS releases it when the process exits."""
    from filelock import FileLock, Timeout  # slower to import than a cached `fedrt check`

    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(timeout=-1 if blocking else 0)
    except Timeout:
        raise FedrtError(
            f"Another fedrt process is using {directory}.",
            code="directory-locked",
            hint="Wait for it to finish, or choose another directory.",
        ) from None
    with lock:
        yield


def validate_input_file(path: Path, max_bytes: int, file_description: str) -> None:
    """Require a regular file of at most `max_bytes`. Opening a FIFO would block indefinitely."""
    if not path.is_file():
        raise create_not_found_error(path, "file")
    if path.stat().st_size > max_bytes:
        raise FedrtError(
            f"{path} is over {max_bytes >> 20:,} MiB, the limit for {file_description}.",
            code="file-too-large",
            hint="Check that it is the intended file.",
        )


def create_not_found_error(path: Path, path_description: str = "file or directory") -> FedrtError:
    """Build the error for a missing `path`, suggesting a sibling that Windows displays alike."""
    hint = "Check the path."
    with suppress(OSError, StopIteration):
        missing_path = next(part for part in (*reversed(path.parents), path) if not part.exists())
        similar_path = next(
            sibling
            for sibling in missing_path.parent.iterdir()
            if sibling != missing_path
            and _normalize_file_name(sibling.name) == _normalize_file_name(missing_path.name)
        )
        hint = (
            f"There is {similar_path}, which differs in letter case, accents, whitespace "
            "or a .txt suffix."
        )
    return FedrtError(f"There is no {path_description} {path}.", code="path-not-found", hint=hint)


def _normalize_file_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold().removesuffix(".txt")
