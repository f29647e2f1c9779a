"""The directories in which `fedrt check` stores its page and cache, and their expiry."""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path

from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import PRIVATE_FILE_MODE, lock_directory, write_atomically

_DIRECTORY_NAME_TEMPLATE = "check-{}"
_DIGEST_LENGTH = 12
_DATA_PATH_FILENAME = "data-path"


def get_check_directory(data_path: Path, output_directory: Path | None) -> Path:
    path_digest = hashlib.sha256(os.fsencode(data_path)).hexdigest()[:_DIGEST_LENGTH]
    parent_directory = output_directory or _get_user_cache_directory()
    return parent_directory.absolute() / _DIRECTORY_NAME_TEMPLATE.format(path_digest)


def save_data_path(check_directory: Path, data_path: Path) -> None:
    """Record the path that `remove_orphaned_checks` tests."""
    content = os.fsencode(data_path.absolute())
    write_atomically(check_directory / _DATA_PATH_FILENAME, content, mode=PRIVATE_FILE_MODE)


def remove_orphaned_checks() -> None:
    """Remove each check in the user's cache whose data path is gone, or was not recorded."""
    pattern = _DIRECTORY_NAME_TEMPLATE.format("[0-9a-f]" * _DIGEST_LENGTH)
    for check_directory in _get_user_cache_directory().glob(pattern):
        with suppress(OSError, FedrtError):  # in use by another process, or read-only
            if _is_orphaned(check_directory):
                with lock_directory(check_directory):
                    shutil.rmtree(check_directory)


def clear_check_directory(check_directory: Path) -> None:
    """Remove the page and all cached data. The caller must hold the directory's lock."""
    for path in check_directory.glob("[!.]*"):
        if path.name != _DATA_PATH_FILENAME:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _is_orphaned(check_directory: Path) -> bool:
    record_path = check_directory / _DATA_PATH_FILENAME
    has_content = any(check_directory.glob("[!.]*"))  # false while a check is starting
    return has_content and not (
        record_path.exists() and Path(os.fsdecode(record_path.read_bytes())).exists()
    )


def _get_user_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fedrt")
