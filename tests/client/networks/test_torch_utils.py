import copy

import pytest
import torch
from torch import nn

from fedrt.client.networks.torch_utils import enable_onednn_convolutions


@pytest.mark.parametrize(
    "options",
    [
        {"padding": 1},
        {"padding": (0, 1, 2), "stride": (1, 2, 3), "bias": False},
        {"dilation": 2, "groups": 2},
        {"padding": "same"},
        {"padding": 1, "padding_mode": "reflect"},
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_onednn_convolution_matches_torch(options, layout):
    reference_layer = nn.Conv3d(4, 6, 3, **options).to(memory_format=layout).eval()
    enable_onednn_convolutions(onednn_layer := copy.deepcopy(reference_layer))
    volume = torch.randn(1, 4, 7, 8, 9, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(onednn_layer(volume), reference_layer(volume))
    torch.testing.assert_close(onednn_layer(volume[0]), reference_layer(volume[0]))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_convolution_avoids_slow_kernel_on_single_volume():
    def is_using_slow_kernel(layer):
        with torch.profiler.profile() as profiler:
            layer(torch.zeros(1, 16, 24, 24, 24))
        return any("slow_conv" in event.name for event in profiler.events())

    layer = nn.Conv3d(16, 16, 3).eval()
    assert is_using_slow_kernel(layer)  # if this fails, _OneDnnConv3d is obsolete
    enable_onednn_convolutions(layer)
    assert not is_using_slow_kernel(layer)
