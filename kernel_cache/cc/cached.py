"""Answering a compiler command from the cache, or running it and storing what it wrote."""

import os

from kernel_cache.cc.arguments import Arguments
from kernel_cache.cc.job import CommandJob
from kernel_cache.cc.outputs import restore_files, restored_messages
from kernel_cache.compiler.build import Builder, base_key
from kernel_cache.errors import KernelCacheError, MissError, UncacheableError
from kernel_cache.log import logger
from kernel_cache.store.cache import KernelCache


def run_cached(compiler: str, arguments: Arguments, cache: KernelCache, runtime: str) -> int | None:
    """Return the compiler's status, or None if it has not run and there is no hit, so that it must run by itself."""
    with Builder(cache) as builder:
        job = None
        try:
            job = CommandJob(compiler, arguments, builder.host)
            job.runtime = runtime
            build = builder.get_or_compile(job, base_key(job))
            if build.uncached:
                raise UncacheableError(build.uncached)
            if not build.compiled:
                restore_files(build.pack, job.places, job.output_path)
                for stream, text in restored_messages(build.pack, job.places).items():
                    with open(os.dup(stream), "wb") as file:
                        file.write(text)
            return 0
        except MissError:
            raise
        except UncacheableError as reason:
            # Not a warning: a configure script takes any word on stderr for a failure.
            logger().info("kcache: %s: is not cached, because %s", job and job.name, reason)
        except (KernelCacheError, OSError) as error:
            has_failed = job is not None and job.run is not None and job.run.status != 0
            # If an output cannot be written, the compiler is about to say so in its own words.
            if not has_failed and not isinstance(error, OSError):
                cache.tiers.trouble.report(error, "the command is not cached")
        return job.run.status if job and job.run else None
