"""The cache as a process uses it that runs one compiler command and ends. A build starts thousands of those."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kernel_cache.errors import KernelCacheError
from kernel_cache.pack.jsonio import quick_parser
from kernel_cache.pack.names import RECORD_SUFFIX
from kernel_cache.pack.pack import KernelPack
from kernel_cache.runtime_names import RUN_VARIABLE
from kernel_cache.store.cache import KernelCache
from kernel_cache.store.clock import attempts
from kernel_cache.store.key import KernelKey
from kernel_cache.store.run_log import USE, RunLog
from kernel_cache.store.run_report import read_events
from kernel_cache.store.settings import Settings

# Set by `kcache exec` to the name of the job for which it fetches ahead and keeps the list.
FETCHED_JOB_VARIABLE = "KCACHE_RUN_JOB"
_FETCHING_FILE = "fetching"
_LONGEST_PAUSE_SECONDS = 0.01


class CommandCache(KernelCache):
    """Leaves a job's fetching ahead to `kcache exec`, and heeds the outages that other processes have met."""

    _is_for_one_command = True

    def __init__(self) -> None:
        quick_parser.do_without_orjson()
        job = os.environ.get("KCACHE_JOB", "").strip()
        self.is_fetched_for = bool(job) and job == os.environ.get(FETCHED_JOB_VARIABLE)
        super().__init__(job="" if self.is_fetched_for else None)

    @property
    def settings(self) -> Settings:
        return self.tiers.settings

    def is_off(self) -> bool:
        return self.settings.disable and not self.settings.no_compile

    def are_hits_plain(self) -> bool:
        """Whether a hit has needed no more than reading files and counting: no signature, list, log or warning."""
        settings = self.settings
        has_own_list = settings.job is not None and self.tiers.has_remote
        is_unusual = has_own_list or settings.trusted_keys or settings.recache or self.tiers.counters.own("errors")
        return self.tiers.is_writable and not is_unusual

    def report(self, error: KernelCacheError, outcome: str) -> None:
        self.tiers.trouble.report(error, outcome)

    def count_cost_of_hit(self, seconds: float, runtime: str) -> None:
        self.tiers.counters.count_cost_of_hit(seconds, runtime)

    def use_of(self, base: KernelKey, pack: KernelPack) -> dict[str, str | float]:
        """Return what the job's list needs of an entry besides its name, if `kcache exec` keeps that list."""
        return {"record": base.name + RECORD_SUFFIX, "size": pack.total_size} if self.is_fetched_for else {}

    def note_use(self, base: KernelKey, pack: KernelPack) -> None:
        if (use := self.use_of(base, pack)) and (log := RunLog.of_this_job()):
            log.add(USE, base.runtime, pack.name, **use)

    def wait_for_fetching(self, base: KernelKey) -> None:
        """Wait while `kcache exec` may be about to bring this record. That is quicker than importing a client."""
        if not self.is_fetched_for:
            return
        record = f"{self.path}/{base.name}{RECORD_SUFFIX}"
        with suppress(OSError), open(f"{os.environ.get(RUN_VARIABLE)}/{_FETCHING_FILE}", "rb") as fetching:
            for _ in attempts(time, self.settings.remote_timeout, longest_pause=_LONGEST_PAUSE_SECONDS):
                if os.path.exists(record):
                    return
                with suppress(BlockingIOError):
                    fcntl.flock(fetching, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    return


class _FetchingCache(KernelCache):
    """Fetches for a job's commands. If the remote is down, they need not find that out again."""

    _is_for_one_command = True


@contextmanager
def fetching_for_commands(directory: str | None, run_folder: str) -> Iterator[dict[str, str]]:
    """In `kcache exec`: fetch ahead, and yield the variables that make kcache-cc leave the job's list to us."""
    with _FetchingCache(directory) as cache:
        if cache.tiers.settings.job is None or not cache.tiers.has_remote:
            yield {}
            return
        # The lock says that entries are still coming, and goes with this process if that is killed.
        with open(f"{run_folder}/{_FETCHING_FILE}", "wb") as fetching:
            with suppress(OSError):
                fcntl.flock(fetching, fcntl.LOCK_EX)
            cache.tiers.when_fetched(fetching.close)
            yield {FETCHED_JOB_VARIABLE: cache.tiers.settings.job}
        for event in read_events(RunLog(run_folder)):
            if event["event"] == USE:
                cache.tiers.add_to_job(event["name"], event["record"], event["size"])
