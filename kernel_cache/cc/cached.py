"""Answering a compiler command from the cache, or running it and storing what it wrote."""

import os
import time
from contextlib import suppress

from kernel_cache.cc.issuing import issue_receipt
from kernel_cache.cc.look import Look, open_cache
from kernel_cache.cc.noting import Notes
from kernel_cache.compiler.build import Build
from kernel_cache.errors import KernelCacheError, MissError, UncacheableError
from kernel_cache.log import LOG_VARIABLE, logger


def run_cached(command_line: list[str], runtime: str, environment: dict[bytes, bytes], started: float) -> int | str:
    """Return the compiler's status. If it has not run and there is no hit, return why it must run by itself."""
    notes = Notes()
    with open_cache(notes) as cache:
        if cache.is_off():
            return "the cache is disabled"
        look = None
        try:
            look = Look(command_line, cache, notes)
            with look.builder:
                build = _restore(look) or _fetch_or_compile(look)
            cache.note_use(look.base, build.pack)
            if cache.are_hits_plain():
                with suppress(KernelCacheError, OSError):
                    issue_receipt(look if look.build else _look_again(command_line), command_line, environment)
            if not build.compiled:
                cache.count_cost_of_hit(time.monotonic() - started, runtime)
            return 0
        except MissError:
            raise
        except UncacheableError as error:
            reason = str(error)
            if LOG_VARIABLE in os.environ:  # not a warning: a configure script takes any word on stderr for a failure
                logger().info("kcache: %s: is not cached, because %s", look and look.invocation.name, reason)
        except KernelCacheError as error:
            reason = str(error)
            if look is None or not look.invocation.status:
                cache.report(error, "the command is not cached")
        except OSError as error:
            reason = str(error)  # if an output cannot be written, the compiler is about to say so in its own words
        if look is None or look.invocation.status is None:
            return reason
        return look.invocation.status


def _restore(look: Look) -> Build | None:
    if look.build is not None and look.restoration is not None:
        look.restoration.write()
        look.build.count_hit()
    return look.build


def _fetch_or_compile(look: Look) -> Build:
    if not look.invocation.can_restore_outputs():
        raise UncacheableError("its output is not a plain file")
    look.cache.wait_for_fetching(look.base)
    try:
        build = look.builder.get_or_compile(look.invocation, look.base)
    finally:
        look.invocation.put_back_outputs()
    if build.uncached:
        raise UncacheableError(build.uncached)
    if not build.compiled:
        look.restoration_of(build).write()
    return build


def _look_again(command_line: list[str]) -> Look:
    """The entry has only just come to this host, so no look has found it yet."""
    notes = Notes()
    with open_cache(notes) as cache:
        return Look(command_line, cache, notes)
