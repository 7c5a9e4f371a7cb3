"""Why `kcache-cc` would run a command."""

import os
from collections.abc import Sequence

from kernel_cache.cc.arguments import Arguments
from kernel_cache.cc.invocation import CommandInvocation
from kernel_cache.compiler.batch import Outcome
from kernel_cache.compiler.build import Builder, base_key
from kernel_cache.compiler.explain import explain_outcome
from kernel_cache.compiler.host import LAUNCHER
from kernel_cache.store.cache import KernelCache
from kernel_cache.store.explain import Explanation


def explain_command(command: Sequence[str], cache: KernelCache) -> Explanation:
    compiler, *given = command[1:] if os.path.basename(command[0]) == LAUNCHER else command
    arguments = Arguments(given)
    if reason := arguments.why_not_a_build():
        return Explanation(os.path.basename(compiler), False, None, [f"it is never cached, because {reason}"])
    with Builder(cache) as builder:
        invocation = CommandInvocation(compiler, arguments, builder.host)
        base = base_key(invocation)
        build = builder.find(invocation, base, only_look=True)
        return explain_outcome(builder, Outcome(invocation.name, None, invocation=invocation, base=base, build=build))
