"""ferry, under NIXL's import names."""

from . import _api, _bindings, _utils, logging  # noqa: F401
from ._bindings import *  # noqa: F403
