#!/usr/bin/env python3
"""Measures what transfers and a matrix product on one GPU cost each other. It needs PyTorch.

The transfers are 4,096 scattered blocks of 32 KiB, to another process.
"""

import multiprocessing
import os
import time
from multiprocessing.connection import Connection

import numpy as np
import torch

import ferry

BLOCK, COUNT, RATE = 32 << 10, 4096, 50e9


def cache(name: str) -> tuple[ferry.nixl_agent, torch.Tensor, np.ndarray]:
    agent, pool = ferry.nixl_agent(name), torch.randint(256, (2 * COUNT, BLOCK), dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    agent.register_memory(pool)
    return agent, pool, np.array([(pool.data_ptr(), BLOCK, 0, BLOCK, 2 * COUNT)], np.uint64)


def own(pipe: Connection) -> None:
    agent, _pool, runs = cache("owner")
    pipe.send((agent.get_agent_metadata(), runs))
    pipe.recv()


def main() -> None:
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    context.Process(target=own, args=(theirs,), daemon=True).start()
    agent, _pool, runs = cache("model")
    blob, remote_runs = pipe.recv()
    local, remote = (
        agent.prep_xfer_dlist("", runs, "VRAM"),
        agent.prep_xfer_dlist(agent.add_remote_agent(blob), remote_runs, "VRAM"),
    )
    picks = [np.random.default_rng(seed).permutation(2 * COUNT)[:COUNT] for seed in (1, 2)]
    handle = agent.make_prepped_xfer("WRITE", local, picks[0], remote, picks[1])

    def transfer() -> float:
        start = time.perf_counter()
        agent.transfer(handle)
        agent.wait_xfer(handle)
        return (time.perf_counter() - start) * 1e6

    print(f"a transfer alone: {np.median([transfer() for _ in range(200)]):.0f} µs")
    for side, products in ((8192, 300), (4096, 900)):
        x, y, z = (torch.randn(side, side, dtype=torch.bfloat16, device="cuda") for _ in range(3))
        graph = torch.cuda.CUDAGraph()
        torch.mm(x, y, out=z)
        with torch.cuda.graph(graph):
            for _ in range(products):
                torch.mm(x, y, out=z)
        took: dict[bool, list[float]] = {False: [], True: []}
        times = []
        for busy in [False, True] * 4:  # in turns, since the clock falls as the GPU warms
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            due = time.perf_counter()
            while not end.query():
                if busy and time.perf_counter() >= due:
                    times.append(transfer())
                    due += BLOCK * COUNT / RATE
            took[busy].append(start.elapsed_time(end))
        alone, loaded = np.median(took[False][1:]), np.median(took[True][1:])
        p50, p99 = np.percentile(times, [50, 99])
        print(
            f"{side}³ bfloat16 product: {alone / products * 1e3:.0f} µs alone, {loaded / alone - 1:.1%} slower under "
            f"{len(times) * BLOCK * COUNT / sum(took[True]) / 1e6:.0f} GB/s; "
            f"a transfer under it: {p50:.0f} µs, p99 {p99:.0f}"
        )
    pipe.send(None)


if __name__ == "__main__":
    os.environ["FERRY_LISTEN"] = "127.0.0.1:0"
    main()
