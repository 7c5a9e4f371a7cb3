"""`kcache explain`."""

import os
from dataclasses import asdict

import click

from kernel_cache import KernelCache
from kernel_cache.cc.explain import explain_command
from kernel_cache.compiler.explain import explain_kernels
from kernel_cache.compiler.flags import SOURCE_SUFFIXES
from kernel_cache.compiler.manifest import DEFAULT_MANIFEST, manifest_path, read_manifest
from kernel_cache.errors import ArgumentError, suggestion
from kernel_cache.pack.info import read_info
from kernel_cache.store.explain import Explanation
from kernel_cache.store.resolve import entries_named, last_used, no_such_entry

from .opening import open_cache
from .output import device_option, json_option, print_json, say

_MOST_REASONS_SHOWN = 8


@click.command()
@click.argument("words", metavar="[MANIFEST] [NAME]...", nargs=-1)
@click.option("--link", metavar="NAME", help="Explain the build that has this --link.")
@device_option
@json_option
@click.pass_obj
def explain(directory: str | None, words: tuple[str, ...], link: str | None, device: str | None, as_json: bool) -> None:
    """Say why kernels would miss, or why one was built.

    NAME is a kernel of MANIFEST, which is kernels.toml by default. With no manifest, NAME is an entry of the
    cache, or a key's .info file, and is compared with the nearest entry of its label. After `--` comes a
    compiler command, as kcache-cc would run it here.

    \b
    Examples:
      kcache explain kernels.toml matmul
      kcache explain matmul_3fa19c04
      kcache explain -- gcc -O2 -c main.c
    """
    cache = open_cache(directory)
    if any(word.startswith("-") or (os.path.isfile(word) and word.endswith(SOURCE_SUFFIXES)) for word in words[1:]):
        explanations = [explain_command(words, cache)]
    elif words and _is_manifest(words[0]):
        explanations = _for_manifest(cache, words[0], words[1:], link, device)
    elif not words or _are_kernels_here(words):
        explanations = _for_manifest(cache, ".", words, link, device)
    else:
        explanations = [_for_entry(cache, word) for word in words]
    if as_json:
        print_json([asdict(explanation) for explanation in explanations])
    else:
        for each in explanations:
            against = f", against {each.nearest}" if each.nearest not in (None, each.name) else ""
            say(f"{each.name}: hit" if each.hit else f"{each.name}: miss{against}")
            for reason in each.reasons[:_MOST_REASONS_SHOWN]:
                say(f"  {reason}")
            if (hidden := len(each.reasons) - _MOST_REASONS_SHOWN) > 0:
                say(f"  and {hidden} more; --json lists them")


def _is_manifest(word: str) -> bool:
    if not os.path.isdir(word):
        return word.endswith(".toml")
    return "/" in word or word == "." or (os.path.isfile(manifest_path(word)) and not _are_kernels_here((word,)))


def _are_kernels_here(names: tuple[str, ...]) -> bool:
    if not os.path.exists(DEFAULT_MANIFEST):
        return False
    kernels = read_manifest(DEFAULT_MANIFEST)
    return bool(set(names) & {name for kernel in kernels for name in (kernel.name, kernel.entry)})


def _for_manifest(
    cache: KernelCache, manifest: str, names: tuple[str, ...], link: str | None, device: str | None
) -> list[Explanation]:
    kernels = read_manifest(manifest)
    known = {name for kernel in kernels for name in (kernel.name, kernel.entry)}
    for name in names:
        if name not in known:
            raise ArgumentError(f"the manifest has no kernel {name!r}{suggestion(name, known)}")
    chosen = [kernel for kernel in kernels if not names or kernel.name in names or kernel.entry in names]
    return explain_kernels(chosen, cache, as_objects=link is not None, device=device)


def _for_entry(cache: KernelCache, target: str) -> Explanation:
    root = cache.tiers.settings.require_directory()
    is_file = target.endswith(".info") and os.path.isfile(target)
    if is_file:
        path = target.removesuffix(".info") + ".json"
    elif name := last_used(root, entries_named(root, target)):
        path = os.path.join(root, name + ".json")
    else:
        raise no_such_entry(root, target)
    request = read_info(path)
    label, digest, fields = request.get("label"), request.get("key"), request.get("fields")
    if not (isinstance(label, str) and isinstance(digest, str) and isinstance(fields, dict)):
        raise ArgumentError(f"{path.removesuffix('.json')}.info: does not hold the fields of a key")
    if is_file:
        return cache.tiers.explainer.explain(label, digest, fields)
    return cache.tiers.explainer.compare(os.path.basename(path).removesuffix(".json"), label, fields)
