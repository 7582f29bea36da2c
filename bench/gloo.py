#!/usr/bin/env python3
"""Times torch.distributed's Gloo on the host-memory cases of bench/group. Usage: gloo.py RANKS"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.distributed as dist


def report(name: str, iters: int, each: int, once: Callable[[], object]) -> None:
    times = []
    for _ in range(iters):
        start = time.perf_counter()
        once()
        times.append((time.perf_counter() - start) * 1e6 / each)
    dist.barrier()
    if dist.get_rank() == 0:
        print(f"{name:32} {np.median(times):10.1f} µs")


def there_and_back(rank: int, data: torch.Tensor) -> None:
    if rank < 2:
        for call in (dist.send, dist.recv)[:: 1 - 2 * rank]:
            call(data, 1 - rank)


def main(rank: int, size: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    for n in (4 << 10, 1 << 20, 16 << 20, 64 << 20):
        iters = min(1000, max(20, (256 << 20) // n))
        report(f"send/recv {n}", iters, 2, partial(there_and_back, rank, torch.randint(256, (n,), dtype=torch.uint8)))
        if n < 64 << 20:
            send, recv = (torch.randint(256, (n * size,), dtype=torch.uint8) for _ in range(2))
            report(f"all-to-all {n}", iters, 1, partial(dist.all_to_all_single, recv, send))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(main, (int(sys.argv[1]), scratch), int(sys.argv[1]))
