"""Validation of the GPUs against the driver and the installed PyTorch build."""

import re

import torch

from fedrt.shared.errors import FedrtError

_CPU_HINT = 'To use the CPU, give `--device cpu`, or set `device = "cpu"` in site.toml.'


def list_usable_gpus() -> list[str]:
    """List the device names of the usable GPUs. Raise if GPUs exist and none is usable."""
    errors = {index: _find_capability_error(index) for index in range(_count_gpus())}
    if errors and all(errors.values()):
        raise next(filter(None, errors.values()))
    return [f"cuda:{index}" for index, error in errors.items() if not error]


def validate_gpu(index: int) -> None:
    if index >= (gpu_count := _count_gpus()):
        raise FedrtError(
            f"This machine has no device cuda:{index}: torch detects {gpu_count} GPUs.",
            code="gpu-not-found",
            hint=f"Check the driver. {_CPU_HINT}",
        )
    if error := _find_capability_error(index):
        raise error


def _count_gpus() -> int:
    # Until CUDA is initialized, torch counts through NVML, which works with an outdated driver too.
    if torch.cuda.device_count():
        try:
            torch.cuda.init()
        except RuntimeError as error:
            cause = str(error).partition(". ")[0].rstrip(".")
            raise FedrtError(
                f"PyTorch {torch.__version__} cannot use this machine's GPU: {cause}.",
                code="gpu-driver-incompatible",
                hint=f"Install an NVIDIA driver that supports CUDA {torch.version.cuda}, or "
                "a PyTorch build for the CUDA version that `nvidia-smi` shows. "
                f"{_CPU_HINT}",
            ) from None
    return torch.cuda.device_count()


def _find_capability_error(index: int) -> FedrtError | None:
    """Return an error if PyTorch has no kernels for GPU `index`.

    Machine code (`sm`) runs within its major version, and PTX (`compute`) on all later versions.
    """
    architectures = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    targets = [(kind, divmod(int(version), 10)) for kind, version in architectures]
    capability = torch.cuda.get_device_capability(index)
    if not targets or any(  # a ROCm build lists none
        target <= capability and (kind == "compute" or target[0] == capability[0])
        for kind, target in targets
    ):
        return None
    supported = ", ".join(
        f"{major}.{minor}" for major, minor in sorted({target for _, target in targets})
    )
    return FedrtError(
        f"cuda:{index} ({torch.cuda.get_device_name(index)}) has compute capability "
        f"{capability[0]}.{capability[1]}, and PyTorch {torch.__version__} has kernels only for "
        f"{supported}.",
        code="gpu-unsupported",
        hint=f"Use another GPU, or install a PyTorch build that supports it. {_CPU_HINT}",
    )
