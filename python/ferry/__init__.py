"""Point-to-point transfers of GPU and host memory, with the interface of NIXL's Python agent."""

from ._agent import nixl_agent
from ._config import DEFAULT_COMM_PORT, nixl_agent_config, nixl_thread_sync_t
from ._descs import nixl_mem_t, nixlRegDList, nixlXferDList
from ._errors import (
    FerryError,
    FerryHeldError,
    FerryTimeoutError,
    nixlBackendError,
    nixlCancelledError,
    nixlInvalidParamError,
    nixlMismatchError,
    nixlNotAllowedError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    nixlNotPostedError,
    nixlNotSupportedError,
    nixlRemoteDisconnectError,
    nixlRepostActiveError,
    nixlUnknownError,
)
from ._handles import Event, Path, nixl_prepped_dlist_handle, nixl_xfer_handle, nixlXferTelemetry

nixl_backend_handle = int

__all__ = [
    "DEFAULT_COMM_PORT",
    "Event",
    "FerryError",
    "FerryHeldError",
    "FerryTimeoutError",
    "Path",
    "nixlBackendError",
    "nixlCancelledError",
    "nixlInvalidParamError",
    "nixlMismatchError",
    "nixlNoTelemetryError",
    "nixlNotAllowedError",
    "nixlNotFoundError",
    "nixlNotPostedError",
    "nixlNotSupportedError",
    "nixlRegDList",
    "nixlRemoteDisconnectError",
    "nixlRepostActiveError",
    "nixlUnknownError",
    "nixlXferDList",
    "nixlXferTelemetry",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_mem_t",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]
