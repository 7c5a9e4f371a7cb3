"""`kcache export`, `import`, `push`, `pull` and `keygen`."""

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from kernel_cache.errors import ArgumentError

from .output import complain, count, json_option, print_json, say, with_progress
from .targets import complete_name, open_cache, require_path

if TYPE_CHECKING:
    from kernel_cache.store.transfer import Transfer

_names = click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=complete_name)
_remote = click.option("--remote", metavar="URL", help="Default: $KCACHE_REMOTE, which keeps a password out of ps.")


def _refuse_empty(_context: click.Context, _option: click.Parameter, value: str | None) -> str | None:
    if value == "":  # as from a secret that is not set
        raise click.BadParameter("it is empty")
    return value


_sign = click.option(
    "--sign", metavar="KEY", callback=_refuse_empty, help="Sign with this private key. Default: $KCACHE_SIGNING_KEY."
)
replace_option = click.option("--replace", is_flag=True, help="Replace an entry of the same name.")


def _filters(command: Callable[..., Any]) -> Callable[..., Any]:
    device = click.option("--device", metavar="KIND", help="Only kernels for cpu, opencl, cuda or ascend.")
    since = click.option("--used-since", metavar="TIME", help="Only what was used since, as 2h or 2031-05-04T10:00.")
    return device(since(command))


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, readable=False))
@_names
@_filters
@click.option("--compress", is_flag=True, help="Deflate the files. Hits are slower.")
@_sign
@json_option
@click.pass_obj
def export(
    directory: str | None, /, file: str, names: tuple[str, ...], sign: str | None, as_json: bool, **options: Any
) -> None:
    """Write the cache's entries as one ZIP file.

    A NAME is an entry, a label, a folder or a glob. The same kernels always give the same bytes.

    \b
    Example:
      kcache export kernels.zip 'matmul*' --used-since 2h
    """
    cache = open_cache(directory, signing_key=sign)
    result = cache.export(file, names or None, progress=partial(with_progress, label="exporting"), **options)
    report(result, "exported", as_json)


@click.command("import")
@click.argument("file", type=click.Path(readable=False))
@_names
@replace_option
@json_option
@click.pass_obj
def import_(directory: str | None, file: str, names: tuple[str, ...], replace: bool, as_json: bool) -> None:
    """Verify a bundle's or wheel's kernels and copy them in.

    If it is interrupted, run it again.

    \b
    Example:
      kcache import kernels.zip
    """
    require_path(file)
    progress = partial(with_progress, label="importing")
    result = open_cache(directory).import_bundle(file, names or None, replace=replace, progress=progress)
    report(result, "imported", as_json)


@click.command()
@_names
@_remote
@_filters
@replace_option
@_sign
@json_option
@click.pass_obj
def push(
    directory: str | None,
    /,
    names: tuple[str, ...],
    remote: str | None,
    sign: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Copy the cache's entries to the remote.

    \b
    Example:
      KCACHE_REMOTE=redis://cache.example kcache push --device cuda
    """
    cache = open_cache(directory, remote=remote, signing_key=sign)
    report(cache.push(names or None, progress=partial(with_progress, label="pushing"), **options), "pushed", as_json)


@click.command()
@_names
@_remote
@replace_option
@json_option
@click.pass_obj
def pull(directory: str | None, names: tuple[str, ...], remote: str | None, replace: bool, as_json: bool) -> None:
    """Verify the remote's entries and copy them in.

    \b
    Example:
      kcache pull --remote s3://bucket/kernels 'attention*'
    """
    cache = open_cache(directory, remote=remote)
    result = cache.pull(names or None, replace=replace, progress=partial(with_progress, label="pulling"))
    report(result, "pulled", as_json)


@click.command()
@click.argument("file", default="kcache.key", type=click.Path(dir_okay=False, readable=False))
@json_option
def keygen(file: str, as_json: bool) -> None:
    """Make a signing key, and print its public key.

    It writes FILE (kcache.key by default) and FILE.pub, and overwrites neither.

    \b
    Example:
      kcache keygen ci.key
    """
    from kernel_cache.store.signing import generate_key

    for path in (file, file + ".pub"):
        if os.path.lexists(path):
            raise ArgumentError(f"{path}: is there already, and a key is never overwritten")
    private_key, public_key = generate_key()
    for path, data, mode in ((file, private_key, 0o600), (file + ".pub", f"{public_key}\n".encode(), 0o666)):
        with open(path, "xb", opener=partial(os.open, mode=mode)) as written:
            written.write(data)
            written.flush()
            os.fsync(written.fileno())
    if as_json:
        print_json({"signing_key": file, "public_key": public_key})
    else:
        say(public_key)
        complain(f"sign with KCACHE_SIGNING_KEY={file}, and check with KCACHE_TRUSTED_KEYS={file}.pub")


def report(result: "Transfer", verb: str, as_json: bool) -> None:
    from kernel_cache.store.units import format_size

    failed = len(result.problems)
    if as_json:
        problems = [{"name": name, "reason": reason} for name, reason in result.problems.items()]
        counts = {name: getattr(result, name) for name in ("present", "skipped", "bytes", "evicted")}
        print_json({verb: result.copied, **counts, "failed": failed, "problems": problems})
    else:
        for reason in dict.fromkeys(result.problems.values()):
            complain(reason)
        parts = [f"{result.copied:,} {verb} ({format_size(result.bytes)})"]
        parts += [f"{result.present:,} already there"] * (verb != "exported") + [f"{failed:,} failed"]
        say(", ".join(parts + [f"{count(result.skipped, 'other JSON file')} skipped"] * bool(result.skipped)))
    if result.evicted:
        complain(
            f"the cache's limits evicted {count(result.evicted, 'entry', 'entries')} meanwhile; see 'kcache config'"
        )
    if failed:
        raise SystemExit(1)
