"""An agent's settings."""

import json
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum

DEFAULT_COMM_PORT = 8888


class nixl_thread_sync_t(Enum):
    """Accepted and ignored: every call is safe from any thread."""

    NIXL_THREAD_SYNC_NONE = 0
    NIXL_THREAD_SYNC_STRICT = 1
    NIXL_THREAD_SYNC_RW = 2
    NIXL_THREAD_SYNC_DEFAULT = 0


@dataclass
class nixl_agent_config:
    """NIXL's settings, of which ferry needs only the listener's, and then ferry's own.

    Those that are left unset come from the FERRY_ variables in the environment.
    """

    enable_prog_thread: bool = True
    enable_listen_thread: bool = False
    listen_port: int = DEFAULT_COMM_PORT
    capture_telemetry: bool = False
    num_threads: int = 0
    backends: list[str] | None = field(default_factory=lambda: ["UCX"])
    sync_mode: nixl_thread_sync_t | None = None
    prog_thread_delay_us: int = 0
    _: KW_ONLY
    listen: str = ""
    advertise: Sequence[str] = ()
    transports: Sequence[str] = ()
    """Some of "nvlink", "shm", "ucx" and "tcp"."""
    secret: str = field(default="", repr=False)
    plaintext: bool = False
    strict: bool = False
    timeout: float = 0
    """In seconds."""

    def __post_init__(self) -> None:
        if not isinstance(self.sync_mode, nixl_thread_sync_t | None):
            raise TypeError(f"sync_mode must be a nixl_thread_sync_t, not {type(self.sync_mode).__name__}")

    def _settings(self) -> bytes:
        return json.dumps(
            {
                "Listen": self.listen,
                "MetadataListen": f":{self.listen_port}" if self.enable_listen_thread else "",
                "Secret": self.secret,
                "Advertise": self.advertise,
                "Backends": self.transports,
                "Plaintext": self.plaintext,
                "Strict": self.strict,
                "Timeout": f"{self.timeout:f}s",
            }
        ).encode()
