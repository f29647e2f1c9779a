"""The compute device of a site, and its precision and determinism settings."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from numpy.typing import NDArray

from fedrt.client.gpus import list_usable_gpus, validate_gpu
from fedrt.shared.cpu import count_available_cores

if TYPE_CHECKING:
    from fedrt.shared.config.plan import HardwareSummary


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    autocast_dtype: torch.dtype | None  # None where 16-bit arithmetic is slower than float32
    thread_count: int

    @classmethod
    def from_name(cls, name: str = "auto", thread_count: int | None = None) -> Self:
        if name == "auto":
            name = next(iter(list_usable_gpus()), "cpu")
        device = torch.device(name)
        if device.type == "cuda":
            validate_gpu(device.index or 0)
        return cls(device, _select_autocast_dtype(device), thread_count or count_available_cores())

    @property
    def hardware(self) -> HardwareSummary:
        from fedrt.shared.config.plan import HardwareSummary

        if self.torch_device.type == "cpu":
            return HardwareSummary(kind="cpu")
        return HardwareSummary(kind="cuda", memory_gb=round(self.memory_bytes / 2**30))

    @property
    def memory_bytes(self) -> int:
        """Total GPU memory, or 0 for a CPU."""
        is_gpu = self.torch_device.type == "cuda"
        return torch.cuda.get_device_properties(self.torch_device).total_memory if is_gpu else 0

    def activate(self, *, deterministic: bool) -> None:
        """Configure torch for the calling thread.

        A CPU is always deterministic for a fixed `thread_count`.
        """
        torch.set_num_threads(self.thread_count)
        if self.torch_device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.cuda.set_device(self.torch_device.index or 0)
            torch.backends.cudnn.benchmark = not deterministic
            torch.use_deterministic_algorithms(deterministic)

    def autocast(self) -> AbstractContextManager:
        # All threads share torch's autocast weight cache. If another site cleared it during a
        # step, this site's gradients would be rounded differently.
        enabled = self.autocast_dtype is not None
        return torch.autocast(
            self.torch_device.type, self.autocast_dtype, enabled, cache_enabled=False
        )


@contextmanager
def disable_cudnn_benchmark() -> Iterator[None]:
    """Disable autotuning, which cuDNN would repeat for the input shape of every scan."""
    was_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled


def upload_array(array: NDArray, device: torch.device) -> torch.Tensor:
    """Copy `array` to `device` asynchronously. On a CPU, the tensor may share its memory."""
    tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _select_autocast_dtype(device: torch.device) -> torch.dtype | None:
    if device.type == "cpu":
        return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else None
    major_version, _ = torch.cuda.get_device_capability(device)
    return torch.bfloat16 if major_version >= 8 else torch.float16 if major_version == 7 else None
