"""Loggers that print their information, as programs written for NIXL expect."""

import logging
import sys

_root = logging.getLogger("nixl")
_root.addHandler(logging.StreamHandler(sys.stdout))
_root.setLevel(logging.INFO)
_root.propagate = False


def get_logger(name: str) -> logging.Logger:
    return _root.getChild(name)
