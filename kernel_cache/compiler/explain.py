"""Why a kernel of a manifest would be compiled."""

from collections.abc import Sequence

from kernel_cache.compiler.batch import Options, Outcome, look_up
from kernel_cache.compiler.build import Builder
from kernel_cache.compiler.flags import include_folders
from kernel_cache.compiler.includes import reachable
from kernel_cache.compiler.scratch import in_project, open_scratch
from kernel_cache.compiler.toolchains.base import Job, Toolchain
from kernel_cache.source.kernel import Kernel
from kernel_cache.store.cache import KernelCache
from kernel_cache.store.explain import Explanation, differences, nearest, requests_with_label, why_unusable
from kernel_cache.store.key import KernelKey, recorded


def explain_kernels(
    kernels: Sequence[Kernel], cache: KernelCache, *, as_objects: bool = False, device: str | None = None
) -> list[Explanation]:
    options = Options(check=True, device=device)
    with options.builder(cache) as builder:
        return [_explain(builder, outcome) for outcome in look_up(builder, kernels, options, as_objects)]


def _explain(builder: Builder, outcome: Outcome) -> Explanation:
    job, base = outcome.job, outcome.base
    if outcome.build is not None:
        return Explanation(outcome.name, True, outcome.build.pack.name, [])
    if job is None or base is None:
        return Explanation(outcome.name, False, None, [str(outcome.error)])
    # With a record, only files can differ.
    candidates = {}
    for digest, groups in builder.recorded.results(base):
        name = f"{base.label}_{digest[:32]}"
        changes = [change for group in groups.values() for change in job.dependencies.changes(group)]
        candidates[name] = changes or [why_unusable(builder.cache._lookup, name, digest) or "it was evicted or removed"]
    never = _why_never_cached(job)
    candidates = candidates or _against_other_builds(builder, job, base)
    # A file that changed is likelier than a build from a checkout with other files.
    ranked = sorted(candidates.items(), key=lambda each: sum(reason.endswith(" is gone") for reason in each[1]))
    explained = {name: reasons + never for name, reasons in ranked}
    return nearest(outcome.name, explained, never[0] if never else "no build of it is in the cache")


def _against_other_builds(builder: Builder, job: Job, base: KernelKey) -> dict[str, list[str]]:
    now = recorded(dict(base.fields))
    candidates = {}
    for name, fields in requests_with_label(builder.cache._lookup, base.label):
        then = {field: value for field, value in fields.items() if field not in ("version", "files", "system_files")}
        changes = []
        if then.get("compiler") != now["compiler"]:
            then["compiler"] = now["compiler"]
            changes.append(_compiler_change(job, str(fields.get("version"))))
        if {then.get("output"), now.get("output")} == {"object", "library"}:
            changes.append(f"it was built {'with' if then['output'] == 'object' else 'without'} --link")
            then["output"] = now["output"]
        if isinstance(sources := then.get("source"), dict) and sources.keys() == now.get("source", {}).keys():
            then["source"] = now["source"]  # it is among the files, which name it better
        if isinstance(files := fields.get("files"), dict):
            changes += job.dependencies.changes({"files": files, "programs": {}, "absent": {}})
        candidates[name] = changes + differences(then, now) or ["its dependency record is gone"]
    return candidates


def _compiler_change(job: Job, before: str) -> str:
    with open_scratch(job.name, job.root) as scratch:
        after = job.version(scratch)
    if before == after:
        return f"the compiler changed, though it is still {after}"
    family = before.partition(" ")[0] + " "
    return f"{before} -> {after.removeprefix(family)}"


def _why_never_cached(job: Job) -> list[str]:
    if isinstance(job, Toolchain):
        folders = include_folders([*job.include_flags(), *job.flags()[0]])
        for header in reachable(job.source, folders, job.dependencies.scanned)[0]:
            found = None if header.startswith("/") else job.dependencies.scanned(header)
            if found and found.unkeyable:
                return [f"it is never cached while {header.removeprefix(in_project(''))} {found.unkeyable}"]
    return []
