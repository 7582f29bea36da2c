"""These run the clients' own code, unmodified. `make test-clients` gives them a network namespace of their own."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

os.environ.update(
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    RAY_USAGE_STATS_ENABLED="0",
    SGLANG_HOST_IP="127.0.0.1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_TARGET_DEVICE="cpu",
)


@pytest.fixture
def processes():
    """Two processes, each of which keeps its globals from one call to the next."""
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(2)]
    yield pools
    for pool in pools:
        for process in pool._processes.values():
            process.kill()
        pool.shutdown()
