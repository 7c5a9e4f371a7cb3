"""Why an invocation has no build in the cache."""

import functools
import os
from contextlib import suppress

from kernel_cache.compiler.changes import changes_since
from kernel_cache.compiler.dependencies import check
from kernel_cache.compiler.flags import include_folders
from kernel_cache.compiler.includes import Scanned, reachable, scan, why_unkeyable
from kernel_cache.compiler.invocation import Invocation
from kernel_cache.compiler.program import is_installed
from kernel_cache.compiler.recording.secrets import KeyWithoutSecrets
from kernel_cache.compiler.scratch import open_scratch
from kernel_cache.compiler.watch.trace import why_refused
from kernel_cache.errors import DamagedError
from kernel_cache.pack.files import MAX_BINARY_BYTES, read_file
from kernel_cache.store.explain import Explainer, Explanation, differences, nearest
from kernel_cache.store.formats.deps import entry_name
from kernel_cache.store.key import KernelKey
from kernel_cache.store.source_builds import local_results


def explain_miss(explainer: Explainer, invocation: Invocation, base: KernelKey, name: str) -> Explanation:
    # With a record, only what the compiler depended on can differ.
    candidates = {}
    for digest, groups in (*local_results(explainer.lookup, base), *explainer.remote_results(base)):
        entry = entry_name(base.name, digest)
        changes = list(changes_since(invocation, groups))
        candidates[entry] = changes or [explainer.why_unusable(entry, digest) or "it was evicted or removed"]
    never = _why_never_cached(invocation)
    candidates = candidates or _against_other_builds(explainer, invocation, base)
    # A file that changed is likelier than a build from a checkout with other files.
    ranked = sorted(candidates.items(), key=lambda each: sum(reason.endswith(" is gone") for reason in each[1]))
    explained = {entry: reasons + never for entry, reasons in ranked}
    return nearest(name, explained, never[0] if never else "no build of it is in the cache")


def _against_other_builds(explainer: Explainer, invocation: Invocation, base: KernelKey) -> dict[str, list[str]]:
    now = KeyWithoutSecrets(base.label, base.fields).recorded_fields()
    candidates = {}
    for name, fields in explainer.requests_with_label(base.label):
        then = {field: value for field, value in fields.items() if field not in ("version", "files", "system_files")}
        changes = []
        if then.get("compiler") != now["compiler"]:
            then["compiler"] = now["compiler"]
            changes.append(_compiler_change(invocation, str(fields.get("version"))))
        if {then.get("output"), now.get("output")} == {"object", "library"}:
            changes.append(f"it was built {'with' if then['output'] == 'object' else 'without'} --link")
            then["output"] = now["output"]
        if isinstance(sources := then.get("source"), dict) and sources.keys() == now.get("source", {}).keys():
            then["source"] = now["source"]  # it is among the files, which name it better
        if isinstance(files := fields.get("files"), dict):
            changes += check.changes(
                invocation.host, invocation.movable, {"files": files, "programs": {}, "absent": {}}
            )
        candidates[name] = changes + differences(then, now) or ["its dependency record is gone"]
    return candidates


def _compiler_change(invocation: Invocation, before: str) -> str:
    with open_scratch(invocation.name, invocation.root, runs_in_root=invocation.runs_in_root) as scratch:
        after = invocation.version(scratch)
    if before == after:
        return f"the compiler changed, though it is still {after}"
    family = before.partition(" ")[0] + " "
    return f"{before} -> {after.removeprefix(family)}"


def _why_never_cached(invocation: Invocation) -> list[str]:
    """Return what can be told without compiling."""
    reasons = []

    def scanned(path: str) -> Scanned | None:
        with suppress(OSError, DamagedError):
            text = b"" if is_installed(path, invocation.program) else read_file(path, MAX_BINARY_BYTES)
            if reason := why_unkeyable(text):
                shown = invocation.movable.shown(invocation.movable.names_of(path)[0])
                reasons.append(f"it is never cached while {shown} {reason}")
            return scan(text)
        return None

    folders = [
        os.path.join(invocation.root, each) for each in (*include_folders(invocation.words()), *invocation.paths())
    ]
    for source in invocation.sources():
        reachable(os.path.join(invocation.root, source), list(filter(os.path.isdir, folders)), functools.cache(scanned))
    if (doubt := invocation.why_doubtful()) and (refusal := invocation.host.once("refusal", why_refused)):
        reasons.append(f"it is not cached here, because {doubt}, and it cannot be watched ({refusal})")
    return reasons[:1]
