"""The package's logger. `logging` is slow to import, so it is loaded only when there is something to say."""

import os
import sys
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from logging import Logger

LOG_VARIABLE = "KCACHE_LOG"
_DEBUG = 10  # logging.DEBUG
_LEVELS = ("debug", "info", "warning", "error")


def logger() -> "Logger":
    """Return the logger, set to the level in `KCACHE_LOG` unless the program has given it a handler."""
    import logging  # noqa: PLC0415 (see the top of this file)

    log = logging.getLogger("kernel_cache")
    level = os.environ.get(LOG_VARIABLE, "").strip().lower()
    if level not in ("", "0") and not log.handlers:
        log.setLevel((level if level in _LEVELS else "debug").upper())
        if not log.hasHandlers():
            log.addHandler(logging.StreamHandler())
    return log


_known_logger = cache(logger)


def is_debugging() -> bool:
    """Whether debug messages are wanted now. Every hit asks, and nobody wants them before `logging` is imported."""
    return "logging" in sys.modules and _known_logger().isEnabledFor(_DEBUG)
