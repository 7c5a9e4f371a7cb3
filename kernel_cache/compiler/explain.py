"""Why a kernel of a manifest, or any other invocation, would be compiled."""

from collections.abc import Sequence

from kernel_cache.compiler.batch import Options, Outcome, look_up
from kernel_cache.compiler.build import Builder
from kernel_cache.compiler.miss_reasons import explain_miss
from kernel_cache.source.kernel import Kernel
from kernel_cache.store.cache import KernelCache
from kernel_cache.store.explain import Explanation


def explain_kernels(
    kernels: Sequence[Kernel], cache: KernelCache, *, as_objects: bool = False, device: str | None = None
) -> list[Explanation]:
    options = Options(check=True, device=device)
    with options.builder(cache) as builder:
        return [explain_outcome(builder, outcome) for outcome in look_up(builder, kernels, options, as_objects)]


def explain_outcome(builder: Builder, outcome: Outcome) -> Explanation:
    invocation, base = outcome.invocation, outcome.base
    if outcome.build is not None:
        return Explanation(outcome.name, True, outcome.build.pack.name, [])
    if invocation is None or base is None:
        return Explanation(outcome.name, False, None, [str(outcome.error)])
    return explain_miss(builder.tiers.explainer, invocation, base, outcome.name)
