"""Device selection, with torch's CUDA queries mocked."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fedrt.client.config import SiteSettings
from fedrt.client.deployment import preflight
from fedrt.client.device import Device
from fedrt.simulations.in_process import assign_devices
from tests.errors import raises_code

ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_120", "compute_120"]


def mock_gpus(monkeypatch, *capabilities, architectures=ARCHITECTURES, driver_error=None):
    def initialize_cuda():
        if driver_error:
            raise RuntimeError(driver_error)

    def get_capability(device):
        return capabilities[device if isinstance(device, int) else device.index or 0]

    monkeypatch.setattr(torch.cuda, "init", initialize_cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    monkeypatch.setattr(torch.cuda, "get_device_capability", get_capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Test GPU")


@pytest.fixture
def outdated_driver(monkeypatch):
    message = "The NVIDIA driver on your system is too old (found version 12040). Please update."
    mock_gpus(monkeypatch, (8, 6), driver_error=message)


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (13, 0)])
def test_gpu_with_kernels_is_selected(monkeypatch, capability):
    mock_gpus(monkeypatch, capability)
    assert Device.from_name().torch_device == torch.device("cuda:0")


@pytest.mark.parametrize("name", ["auto", "cuda", "cuda:0"])
@pytest.mark.parametrize(("major", "minor"), [(6, 1), (7, 0), (10, 0)])
def test_gpu_without_kernels_is_rejected(monkeypatch, name, major, minor):
    mock_gpus(monkeypatch, (major, minor))
    with raises_code("gpu-unsupported", match=rf" {major}\.{minor},.* 7\.5, .*--device cpu"):
        Device.from_name(name)


@pytest.mark.parametrize("architectures", [["sm_60"], ["gfx90a"]])
def test_build_architectures_determine_usable_gpus(monkeypatch, architectures):
    mock_gpus(monkeypatch, (6, 1), architectures=architectures)
    assert Device.from_name().torch_device.type == "cuda"


def test_auto_skips_gpu_without_kernels(monkeypatch):
    mock_gpus(monkeypatch, (6, 1), (8, 6))
    assert Device.from_name().torch_device == torch.device("cuda:1")
    sites = assign_devices(dict.fromkeys("ab", SiteSettings()))
    assert {site.device for site in sites.values()} == {"cuda:1"}


def test_auto_selects_cpu_without_gpu(monkeypatch):
    mock_gpus(monkeypatch, driver_error="Found no NVIDIA driver on your system.")
    assert Device.from_name().torch_device.type == "cpu"
    with raises_code("gpu-not-found", match="cuda:0"):
        Device.from_name("cuda")


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_outdated_driver_is_rejected(outdated_driver, name):
    with raises_code(
        "gpu-driver-incompatible", match=r"too old \(found version 12040\)\. (?!Please)"
    ):
        Device.from_name(name)


def test_cpu_simulation_requires_no_driver(outdated_driver):
    settings = assign_devices({"a": SiteSettings(device="cpu")})["a"]
    assert Device.from_name(settings.device).torch_device.type == "cpu"
    with raises_code("gpu-driver-incompatible"):
        assign_devices({"a": SiteSettings()})


def test_deployed_site_validates_auto_device(outdated_driver, monkeypatch, tmp_path):
    monkeypatch.setattr("shutil.which", lambda command: command)
    monkeypatch.setattr(preflight, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    (tmp_path / "site.toml").write_text('device = "auto"')
    with raises_code("gpu-driver-incompatible"):
        preflight.validate_site_device(tmp_path)
