"""NIXL's exception classes, and which of ferry's errors each stands for."""


class FerryError(Exception):
    """The base of every error from the engine."""

    unconfirmed = False
    """Whether bytes that were already sent may still land in the peer's memory."""


class nixlBackendError(FerryError): ...


class nixlCancelledError(FerryError): ...


class nixlInvalidParamError(FerryError): ...


class nixlMismatchError(FerryError): ...


class nixlNotAllowedError(FerryError): ...


class nixlNoTelemetryError(FerryError): ...


class nixlNotFoundError(FerryError): ...


class nixlNotPostedError(FerryError): ...


class nixlNotSupportedError(FerryError): ...


class nixlRemoteDisconnectError(FerryError): ...


class nixlRepostActiveError(FerryError): ...


class nixlUnknownError(FerryError): ...


class FerryHeldError(nixlBackendError):
    """A peer or a transfer can still touch the memory, so it must stay allocated."""


class FerryTimeoutError(nixlBackendError, TimeoutError):
    """A deadline has passed."""


class HeldAtDeadline(FerryHeldError, FerryTimeoutError): ...


class NoSuchBackend(nixlNotFoundError, nixlNotSupportedError): ...


# The names in ferry.h, in the order of their codes from -1 down.
BY_NAME: dict[str, type[FerryError]] = {
    "HELD": FerryHeldError,
    "CLOSED": nixlNotAllowedError,
    "CANCELED": nixlCancelledError,
    "FENCED": nixlCancelledError,
    "PEER_DOWN": nixlRemoteDisconnectError,
    "TIMEOUT": FerryTimeoutError,
    "STALE": nixlNotFoundError,
    "FAULT": nixlBackendError,
    "BACKLOG": nixlBackendError,
    "SLOW_PATH": nixlNotAllowedError,
    "NO_ROUTE": nixlBackendError,
    "NOT_SUPPORTED": nixlNotSupportedError,
    "LIMIT": nixlInvalidParamError,
    "ACTIVE": nixlRepostActiveError,
    "NOT_POSTED": nixlNotPostedError,
    "BAD_METADATA": nixlMismatchError,
    "UNKNOWN_PEER": nixlNotFoundError,
    "MISMATCH": nixlInvalidParamError,
    "NOT_REGISTERED": nixlNotFoundError,
    "INVALID": nixlInvalidParamError,
    "UNCONFIRMED": nixlBackendError,
}
BY_CODE = {-1 - i: error for i, error in enumerate(BY_NAME.values())}
HELD, TIMEOUT, ACTIVE, UNCONFIRMED = (
    -1 - list(BY_NAME).index(name) for name in ("HELD", "TIMEOUT", "ACTIVE", "UNCONFIRMED")
)
