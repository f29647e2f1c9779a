"""API call context: error translation, warning collection and global state restoration."""

import logging
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import overload

from fedrt.shared.errors import FedrtError
from fedrt.shared.filesystem import expand_user

StrPath = str | os.PathLike[str]

IMAGING_PACKAGES = {
    "torch",
    "monai",
    "nibabel",
    "SimpleITK",
    "pydicom",
    "gdcm",
    "isal",
    "contourpy",
    "PIL",
}


@overload
def to_path(path: StrPath) -> Path: ...
@overload
def to_path(path: None) -> None: ...
def to_path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(expand_user(path))


@contextmanager
def translate_errors() -> Iterator[None]:
    """Convert `OSError` and a missing imaging package to `FedrtError`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        raise FedrtError(
            f"{prefix}{error.strerror or error}.",
            code="os-error",
            hint="Fix the cause, and try again.",
        ) from error
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in IMAGING_PACKAGES:
            raise
        raise FedrtError(
            f"This operation requires {error.name}, which the coordinator-only installation lacks.",
            code="missing-dependency",
            hint='In the fedrt source directory, run: pip install ".[client]"',
        ) from error


@contextmanager
def public_api() -> Iterator[None]:
    """Decorate an API function: translate its errors and restore the caller's `random` state."""
    random_state = random.getstate()  # importing rich draws from it
    try:
        with translate_errors():
            yield
    finally:
        random.setstate(random_state)


class _WarningCollector(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.warnings: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            self.warnings.append(record.getMessage())


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yield a list of the warnings that fedrt logs. The handler also keeps them off stderr."""
    logger, collector = logging.getLogger("fedrt"), _WarningCollector()
    logger.addHandler(collector)
    try:
        yield collector.warnings
    finally:
        logger.removeHandler(collector)


@contextmanager
def preserve_torch_settings() -> Iterator[None]:
    """Restore the global torch settings that `Device.activate` changes."""
    import torch

    thread_count, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    deterministic_mode = torch.get_deterministic_debug_mode()
    device_index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
        if torch.cuda.is_initialized():
            torch.cuda.set_device(device_index)
            torch.backends.cudnn.benchmark = benchmark
            torch.set_deterministic_debug_mode(deterministic_mode)
