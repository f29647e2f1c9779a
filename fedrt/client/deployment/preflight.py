"""Validates a site's device before a study, in a process that then releases the GPU."""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from fedrt.client.config import SITE_FILE, SiteSettings


def validate_site_device(state_directory: Path) -> None:
    device_name = SiteSettings.from_toml_file(state_directory / SITE_FILE).device
    # Every NVIDIA driver installs nvidia-smi. Without it, skip the slow import of torch.
    if device_name == "cpu" or (device_name == "auto" and not shutil.which("nvidia-smi")):
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_validate_device, device_name).result()


def _validate_device(device_name: str) -> None:
    from fedrt.client.device import Device

    Device.from_name(device_name)
