"""Training and inference on a GPU at the papers' sizes, against the textbook in mixed precision.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --device cpu --shrink 4 --steps 2

It needs only this checkout, torch and NumPy, and MONAI for the textbook. The patient is generated.
Training is timed for each patch or slice, sampling and optimizer included. Inference is timed for
a scan of 512 x 512 x 128, from the host's memory and back.
"""

import argparse
import gc
import os
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # fedrt need not be installed
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler writes into the tables

import gpu_work as work
import torch
from timing import read_clock_s
from torch.profiler import DeviceType, ProfilerActivity, profile

from fedrt.client.device import Device
from fedrt.shared.cpu import count_available_cores
from fedrt.shared.errors import FedrtError

TARGETS = "Targets: 2.0x, 90% busy, and 16 GB for the `paper` recipes"
HEADER = f"{'':38}{'Training':>10}{'':6}{'Busy':>6}{'GB':>6}{'Inference':>13}{'':6}{'Busy':>6}"


def measure_mean_duration_s(call, call_count, device):
    start_s = read_clock_s(device.torch_device)
    for _ in range(call_count):
        call()
    return (read_clock_s(device.torch_device) - start_s) / call_count


def compute_union_length(spans):
    """Return the length of the union of the intervals `spans`."""
    total, covered_until = 0, -float("inf")
    for start, end in sorted(spans):
        total += max(0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total


def profile_call(call, call_count, device):
    """Return the seconds per call, and the fraction of them in which the device is busy."""
    short_count, device_type = max(1, call_count // 5), device.torch_device.type.upper()
    measure_mean_duration_s(call, short_count, device)  # to warm up
    duration_s = measure_mean_duration_s(call, call_count, device)
    # In a separate run, since the profiler slows the host.
    with profile(activities=[getattr(ProfilerActivity, device_type)]) as profiler:
        measure_mean_duration_s(call, short_count, device)
    busy_us = compute_union_length(
        (event.time_range.start, event.time_range.end)
        for event in profiler.events()
        if event.device_type == getattr(DeviceType, device_type) and not event.is_user_annotation
    )
    return duration_s, min(1, busy_us / 1e6 / short_count / duration_s)


def measure_workload(build, steps, device):
    """Return the seconds and busy fraction of training and inference, and the peak GPU GB."""
    is_gpu = device.torch_device.type == "cuda"
    gc.collect()
    if is_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    workload = build()
    step_s, step_busy = profile_call(workload.train_step, steps, device)
    scan_s, scan_busy = profile_call(workload.predict_scan, max(1, steps // 20), device)
    peak_gb = f"{torch.cuda.max_memory_reserved() / 1e9:.1f}" if is_gpu else "-"
    return step_s / workload.batch_size, step_busy, scan_s, scan_busy, peak_gb


def print_table(title, peer, builders, steps, device):
    """Print a row per workload, with ratios to `peer`, which must be first if present."""
    print(f"\n{title}{HEADER[len(title) :]}")
    peer_times_s = None
    for name, build in builders.items():
        sample_s, step_busy, scan_s, scan_busy, peak_gb = measure_workload(build, steps, device)
        times_s = sample_s, scan_s
        peer_times_s = times_s if name == peer else peer_times_s
        ratios = [f"{peer_times_s[i] / times_s[i]:.1f}x" if peer_times_s else "-" for i in range(2)]
        print(
            f"  {name:36}{sample_s * 1e3:7.1f} ms{ratios[0]:>6}{step_busy:6.0%}{peak_gb:>6}"
            f"{scan_s * 1e3:10.0f} ms{ratios[1]:>6}{scan_busy:6.0%}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--shrink", type=int, choices=(1, 2, 4), default=1, help="divides sizes")
    parser.add_argument(
        "--workers",
        type=int,
        default=min(8, count_available_cores() - 1),
        help="that load the textbook's batches; each needs about 100 MB of shared memory",
    )
    options = parser.parse_args()
    device, slice_side = Device.from_name(options.device, options.threads), 512 // options.shrink
    device.activate(deterministic=False)
    name = torch.cuda.get_device_name() if device.torch_device.type == "cuda" else "CPU"
    print(
        f"{name}, torch {torch.__version__}, {device.autocast_dtype or torch.float32}. {TARGETS}."
    )
    if not (has_monai := find_spec("monai")):
        print("MONAI is not installed, so the textbook is skipped.")

    with tempfile.TemporaryDirectory() as directory:
        patient = work.SyntheticPatient(
            (128 // options.shrink, slice_side, slice_side), Path(directory)
        )
        for side in (192 // options.shrink, 256 // options.shrink):
            textbook = partial(work.TextbookWorkload, side, patient, device, options.workers)
            builders = {"textbook": textbook} if has_monai else {}
            for name, recipe in {
                "fast, as wide as the textbook": ("fast", side, work.TEXTBOOK_CHANNELS),
                "fast, as wide as on a GPU by default": ("fast", side),
                "paper": ("paper", side),
            }.items():
                builders[name] = partial(
                    work.SegmentationWorkload, work.build_volume_recipe(*recipe), patient, device
                )
            print_table(
                f"Patches of {side} x {side} x 32", "textbook", builders, options.steps, device
            )
        builders = {
            name: partial(
                work.CycleGanWorkload, work.build_slice_recipe(name, slice_side), patient, device
            )
            for name in ("paper", "fast")
        }
        print_table(
            f"Slices of {slice_side} x {slice_side}", "paper", builders, options.steps, device
        )


if __name__ == "__main__":
    try:
        main()
    except FedrtError as error:
        sys.exit(str(error))
