"""The timer of the training benchmarks. It requires only torch."""

import time

import torch


def read_clock_s(device):
    """Return wall time, or CPU time on a single thread, where it excludes other processes."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    elif torch.get_num_threads() == 1:
        return time.process_time()
    return time.perf_counter()
