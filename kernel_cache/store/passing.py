"""Counting a command that kcache-cc passes through. A configure script has hundreds, so this opens no cache."""

import os

from kernel_cache.store.counters_file import CountersFile
from kernel_cache.store.run_log import MISS, UNCACHEABLE, RunLog
from kernel_cache.store.runtime_counts import counter_of, runtimes_file
from kernel_cache.store.settings import Settings


def count_passing(runtime: str, compiled: str | None, reason: str) -> None:
    """`compiled` names what the command compiles, and is None for a mere question."""
    if compiled is not None and (log := RunLog.of_this_job()):
        log.add(MISS, runtime, compiled, reason="uncacheable")
        log.add(UNCACHEABLE, runtime, compiled, reason=reason)
    settings = Settings(None, {"remote": "none", "signing_key": "", "trusted_keys": ""})
    if settings.directory is None or settings.readonly or settings.disable:
        return
    if not os.path.isdir(settings.directory):
        from kernel_cache.store.local.directory import Directory  # noqa: PLC0415 (only the first command needs it)

        Directory.of(settings).create()
    CountersFile(settings.directory).update({"passed_through": 1}, {})
    if compiled is not None:
        runtimes_file(settings.directory).update({counter_of(runtime, "uncacheable"): 1}, {})
