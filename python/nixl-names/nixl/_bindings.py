"""The exceptions, lists and constants. The low-level agent is not supported."""

from typing import NoReturn

from ferry import *  # noqa: F403
from ferry import nixl_mem_t, nixlNotSupportedError

DRAM_SEG, VRAM_SEG, BLK_SEG, OBJ_SEG, FILE_SEG = nixl_mem_t
NIXL_INIT_AGENT = ""
HAVE_UCX_GPU_DEVICE_API = False


def nixlAgent(*args: object, **kwargs: object) -> NoReturn:
    raise nixlNotSupportedError("ferry provides nixl_agent, but not the bindings beneath it")


nixlAgentConfig = nixlRemoteDList = nixlAgent
