"""The agent."""

from ferry import *  # noqa: F403
