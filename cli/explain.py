"""`kcache explain`."""

import os
from typing import TYPE_CHECKING

import click

from kernel_cache.errors import ArgumentError, suggestion

from .output import device_option, json_option, print_json, say
from .targets import matching_names, no_such_entry, open_cache

if TYPE_CHECKING:
    from kernel_cache import KernelCache
    from kernel_cache.store.explain import Explanation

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
    cache, or a key's .info file, and is compared with the nearest entry of its label.

    \b
    Examples:
      kcache explain kernels.toml matmul
      kcache explain matmul_3fa19c04
    """
    from dataclasses import asdict

    cache = open_cache(directory)
    if words and _is_manifest(words[0]):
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
            hidden = len(each.reasons) - _MOST_REASONS_SHOWN
            for reason in each.reasons[:_MOST_REASONS_SHOWN] + [f"and {hidden} more; --json lists them"] * (hidden > 0):
                say(f"  {reason}")


def _is_manifest(word: str) -> bool:
    from kernel_cache.compiler.manifest import manifest_path

    if not os.path.isdir(word):
        return word.endswith(".toml")
    return "/" in word or word == "." or (os.path.isfile(manifest_path(word)) and not _are_kernels_here((word,)))


def _are_kernels_here(names: tuple[str, ...]) -> bool:
    from kernel_cache.compiler.manifest import DEFAULT_MANIFEST, read_manifest

    if not os.path.exists(DEFAULT_MANIFEST):
        return False
    kernels = read_manifest(DEFAULT_MANIFEST)
    return bool(set(names) & {name for kernel in kernels for name in (kernel.name, kernel.entry)})


def _for_manifest(
    cache: "KernelCache", manifest: str, names: tuple[str, ...], link: str | None, device: str | None
) -> list["Explanation"]:
    from kernel_cache.compiler.explain import explain_kernels
    from kernel_cache.compiler.manifest import read_manifest

    kernels = read_manifest(manifest)
    known = {name for kernel in kernels for name in (kernel.name, kernel.entry)}
    for name in names:
        if name not in known:
            raise ArgumentError(f"the manifest has no kernel {name!r}{suggestion(name, known)}")
    chosen = [kernel for kernel in kernels if not names or kernel.name in names or kernel.entry in names]
    return explain_kernels(chosen, cache, as_objects=link is not None, device=device)


def _for_entry(cache: "KernelCache", target: str) -> "Explanation":
    from kernel_cache.pack.request import read_info
    from kernel_cache.store.explain import compare_with_others, explain_fields

    root = cache._directory.root
    is_file = target.endswith(".info") and os.path.isfile(target)
    if is_file:
        path = target.removesuffix(".info") + ".json"
    elif paths := [os.path.join(root, name + ".json") for name in matching_names(root, target)]:
        path = max(paths, key=lambda each: os.lstat(each).st_mtime_ns)
    else:
        raise no_such_entry(root, target)
    request = read_info(path)
    label, digest, fields = request.get("label"), request.get("key"), request.get("fields")
    if not (isinstance(label, str) and isinstance(digest, str) and isinstance(fields, dict)):
        raise ArgumentError(f"{path.removesuffix('.json')}.info: does not hold the fields of a key")
    if is_file:
        return explain_fields(cache._lookup, label, digest, fields)
    return compare_with_others(cache._lookup, os.path.basename(path).removesuffix(".json"), label, fields)
