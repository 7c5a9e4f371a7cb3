"""Counting a command that kcache-cc passes through. A configure script has hundreds, so this opens no cache."""

import os

from kernel_cache.store.counters_file import CountersFile
from kernel_cache.store.run_log import RUN_VARIABLE
from kernel_cache.store.settings import Settings

_ONE_MORE = {"passed_through": 1}


def count_passing() -> None:
    if run_folder := os.environ.get(RUN_VARIABLE):
        CountersFile(run_folder).update(_ONE_MORE, {})
    settings = Settings(None, {"remote": "none", "signing_key": "", "trusted_keys": ""})
    if settings.directory is None or settings.readonly or settings.disable:
        return
    if not os.path.isdir(settings.directory):
        from kernel_cache.store.local.directory import Directory  # noqa: PLC0415 (only the first command needs it)

        Directory.of(settings).create()
    CountersFile(settings.directory).update(_ONE_MORE, {})
