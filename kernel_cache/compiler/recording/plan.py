"""Asking a compiler, or the wrapper around one, what it would run. That shows what it makes of the environment.

A build records the answer, and a hit needs the same one. A host remembers for which environments it has got it, so a
warm build starts no process, and a new variable that changes nothing costs one question.

A script that holds nothing but `exec /path/to/nvcc "$@"`, or the same for gcc or clang, counts as a link and not as a
wrapper.
"""

import os
import re
from contextlib import suppress

from kernel_cache.compiler.dependencies import variables
from kernel_cache.compiler.dependencies.facts import PLAN, STEPS, Fact, facts_in, short_hash
from kernel_cache.compiler.invocation import Invocation
from kernel_cache.compiler.program import family_of
from kernel_cache.compiler.scratch import ROOT_LINK, SEARCH_PATH_VARIABLES, Scratch, open_scratch
from kernel_cache.compiler.watch import events
from kernel_cache.errors import CompileError
from kernel_cache.store.formats.deps import Groups

_FLAGS = {"nvcc": "--dryrun", "gcc": "-###", "clang": "-###"}
# The commands of gcc and clang, gcc's search paths, and nvcc's commands. A wrapper's own chatter is none of these.
_PLAN_LINE = r"""(?m)^(?: "?[\w./].* "?-.*|(?:COMPILER|LIBRARY)_PATH=.*|#\$ (?!\w+=).*)$"""
# A wrapper may hand these to the programs that a driver runs, and the driver's answer does not show them.
_HANDED_ON = (*SEARCH_PATH_VARIABLES, *variables.OF_CC, *variables.LESSER, *variables.OF_THE_LOADER)
_NEW_IN_EACH_SHELL = ("_", "OLDPWD", "SHLVL")


def learn_plan(invocation: Invocation, scratch: Scratch) -> list[Fact]:
    """Return the plan's facts for what has just been compiled. It has none if no compiler can be asked."""
    family = invocation.program.family if invocation.is_plain_driver() else None
    if family in ("gcc", "clang") and not invocation.why_doubtful():
        return []  # these read only their documented variables, unless a specs file tells them to
    seen = (event for trace in scratch.traces for event in trace.events)
    families = [family, *(family_of(event.path) for event in seen if event.action == events.RUN and event.mode)]
    flag = next((_FLAGS[each] for each in families if each), None)
    return _ask(invocation, flag) if flag and invocation.question(flag) else []


def plan_change(invocation: Invocation, groups: Groups, recorded: list[Fact]) -> str | None:
    """Say how the compiler's plan differs from the one in a record, if it does."""
    if invocation.host.hashes.noted(_token(invocation, groups)) is not None:
        return None
    if recorded[0].subject not in _FLAGS.values() or _ask(invocation, recorded[0].subject) != recorded:
        name = os.path.basename(invocation.program.command[0])
        return f"{name} would run other commands in this environment; see them with {recorded[0].subject}"
    remember_plan(invocation, groups)
    return None


def remember_plan(invocation: Invocation, groups: Groups) -> None:
    if facts_in(groups.values(), f"${PLAN} "):
        invocation.host.hashes.note(_token(invocation, groups))


def _token(invocation: Invocation, groups: Groups) -> str:
    """Return a hash of all that a plan depends on: the environment, the question, and what a wrapper reads."""

    def environment() -> str:
        names = (name for name in sorted(os.environ) if name not in _NEW_IN_EACH_SHELL and name[:7] != "KCACHE_")
        return short_hash(repr([(name, os.environ[name]) for name in names]))

    return short_hash(
        repr([invocation.host.once("environment", environment), invocation.root, invocation.question(""), *groups])
    )


def _ask(invocation: Invocation, flag: str) -> list[Fact]:
    question = invocation.question(flag)

    def ask() -> list[Fact]:
        with (
            suppress(CompileError),
            open_scratch(invocation.name, invocation.root, runs_in_root=invocation.runs_in_root) as scratch,
        ):
            command = [scratch.stand_in(word) for word in question]
            is_wrapped = not invocation.is_plain_driver()
            # A wrapper that goes on to use the output fails, but by then the compiler has answered.
            answer = scratch.ask(command, watch_variables=_HANDED_ON if is_wrapped else None)
            if lines := re.findall(_PLAN_LINE, answer):
                plan = Fact(PLAN, short_hash(_portable(invocation, scratch, "\n".join(lines))), flag)
                return [plan, Fact(STEPS, short_hash(_steps(invocation, scratch)), flag)] if is_wrapped else [plan]
        return []

    return invocation.host.once(("plan", invocation.root, invocation.movable.identity, *question), ask)


def _steps(invocation: Invocation, scratch: Scratch) -> str | None:
    """Which programs and libraries a wrapper runs, and which documented variables it gives them."""
    steps = set()
    for action, path, mode in (event for trace in scratch.traces for event in trace.events):
        if action == events.VARIABLE:
            steps.add(_portable(invocation, scratch, path))
        elif (
            mode
            and path != invocation.program.command[0]
            and (action == events.RUN or re.search(r"/lib[^/]*\.so\.\d+$", path))
        ):
            steps.add(invocation.host.hashes.digest(scratch.locate(path), remember=True) or "")
    return "\n".join(sorted(steps)) or None


def _portable(invocation: Invocation, scratch: Scratch, text: str) -> str:
    """The text without this host's paths, the quotes that depend on them, and the names of temporary files."""
    text = re.sub(r'["\\]', "", text).replace(f"{scratch.path}/{ROOT_LINK}", ROOT_LINK)
    text = re.sub(rf"{re.escape(scratch.path)}[^\s,]*|tmpxft_\w+", "TEMPORARY", text)
    return invocation.movable.hide(text).replace("!\0", "\0")
