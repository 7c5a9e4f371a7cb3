"""What has changed since a build was recorded."""

from collections.abc import Iterator

from kernel_cache.compiler.dependencies import check
from kernel_cache.compiler.dependencies.facts import (
    CIRCUMSTANCE,
    EXPANDED,
    PLAN,
    STEPS,
    WATCHED,
    facts_in,
    has_numbered_files,
    short_hash,
)
from kernel_cache.compiler.invocation import Invocation
from kernel_cache.compiler.recording import plan
from kernel_cache.store.formats.deps import Groups


def changes_since(invocation: Invocation, groups: Groups) -> Iterator[str]:
    """Yield each reason why the build that has these groups is no answer to the invocation."""
    changed = False
    for change in (
        change for group in groups.values() for change in check.changes(invocation.host, invocation.movable, group)
    ):
        changed = True
        yield change
    # A changed file would change the plan too, and says more.
    if not changed and (of_job := change_of_invocation(invocation, groups)):
        yield of_job


def change_of_invocation(invocation: Invocation, groups: Groups) -> str | None:
    for fact in facts_in(groups.values(), f"${CIRCUMSTANCE} "):
        if short_hash(invocation.circumstance(fact.subject)) != fact.value:
            return f"it was built with another {fact.subject}, which shaped the result"
    if not facts_in(groups.values(), f"${EXPANDED} ") and has_numbered_files(groups.values()):
        return "an earlier kcache built it, which did not know what __FILE__ became"
    of_job = facts_in(groups.values(), (f"${WATCHED} ", f"${PLAN} ", f"${STEPS} "))
    recorded_plan = [fact for fact in of_job if fact.kind != WATCHED]
    if of_job == recorded_plan and (reason := invocation.why_doubtful()):
        return f"that build was not watched, and {reason}"
    if recorded_plan:
        return plan.plan_change(invocation, groups, recorded_plan)
    if invocation.may_read_any_variable:
        from kernel_cache.compiler.recording.mentions import variable_change  # noqa: PLC0415 (few builds need it)

        return variable_change(invocation, groups)
    return None
