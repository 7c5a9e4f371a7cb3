"""`kcache export`, `import`, `push`, `pull` and `keygen`."""

import os
from functools import partial
from typing import Any

import click

from kernel_cache.errors import ArgumentError
from kernel_cache.store.resolve import refuse_url, require_path
from kernel_cache.store.transfer.result import Transfer
from kernel_cache.store.trees.open import is_image
from kernel_cache.units import format_size

from .choosing import filter_options, names_argument, read_remote, refuse_empty
from .opening import open_cache
from .output import as_problems, complain, count, json_option, print_json, say, with_progress

_remote = click.option(
    "--remote", metavar="URL", callback=read_remote, help="Default: $KCACHE_REMOTE, which keeps a password out of ps."
)
_dry_run = click.option("--dry-run", "-n", is_flag=True, help="Say what would be copied, and copy nothing.")
_sign = click.option(
    "--sign", metavar="KEY", callback=refuse_empty, help="Sign with this private key. Default: $KCACHE_SIGNING_KEY."
)
replace_option = click.option("--replace", is_flag=True, help="Replace an entry of the same name.")


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, readable=False))
@names_argument
@filter_options
@click.option("--compress", is_flag=True, help="Deflate the files. Hits are slower.")
@_sign
@json_option
@click.pass_obj
def export(
    directory: str | None, /, file: str, names: tuple[str, ...], sign: str | None, as_json: bool, **options: Any
) -> None:
    """Write the cache's entries as one ZIP file or image.

    A NAME is an entry, a label, a folder or a glob. The same kernels always give the same bytes.

    \b
    Example:
      kcache export kernels.zip 'matmul*' --used-since 2h
      kcache export oci://registry.example/team/kernels:v1
    """
    if not is_image(file):
        refuse_url(file)
    cache = open_cache(directory, signing_key=sign)
    result = cache.export(file, names or None, progress=partial(with_progress, label="exporting"), **options)
    report(result, "exported", as_json)


@click.command("import")
@click.argument("file", type=click.Path(readable=False))
@names_argument
@replace_option
@json_option
@click.pass_obj
def import_(directory: str | None, file: str, names: tuple[str, ...], replace: bool, as_json: bool) -> None:
    """Verify and copy in a bundle's, wheel's or image's kernels.

    If it is interrupted, run it again.

    \b
    Example:
      kcache import kernels.zip
      kcache import oci://registry.example/team/kernels:v1
    """
    if not is_image(file):
        require_path(file)
    progress = partial(with_progress, label="importing")
    result = open_cache(directory).import_bundle(file, names or None, replace=replace, progress=progress)
    report(result, "imported", as_json)


@click.command()
@names_argument
@_remote
@filter_options
@replace_option
@_dry_run
@_sign
@json_option
@click.pass_obj
def push(directory: str | None, /, names: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Copy the cache's entries to the remote.

    \b
    Example:
      KCACHE_REMOTE=redis://cache.example kcache push --device cuda
    """
    cache = open_cache(directory, remote=options.pop("remote"), signing_key=options.pop("sign"))
    result = cache.push(names or None, progress=partial(with_progress, label="pushing"), **options)
    report(result, "pushed", as_json, dry_run=options["dry_run"])


@click.command()
@names_argument
@_remote
@filter_options
@replace_option
@_dry_run
@json_option
@click.pass_obj
def pull(directory: str | None, /, names: tuple[str, ...], remote: str | None, as_json: bool, **options: Any) -> None:
    """Verify the remote's entries and copy them in.

    \b
    Example:
      kcache pull --remote s3://bucket/kernels 'attention*'
    """
    cache = open_cache(directory, remote=remote)
    result = cache.pull(names or None, progress=partial(with_progress, label="pulling"), **options)
    report(result, "pulled", as_json, dry_run=options["dry_run"])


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
    from kernel_cache.store.formats.signing import generate_key  # noqa: PLC0415 (it needs an extra)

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


def report(result: Transfer, verb: str, as_json: bool, *, dry_run: bool = False) -> None:
    failed = len(result.problems)
    if as_json:
        problems = as_problems(result.problems)
        counts = {name: getattr(result, name) for name in ("present", "skipped", "bytes", "evicted")}
        planned = {"dry_run": True, "names": result.would_copy} if dry_run else {}
        left_out = {"left_out": result.left_out} if verb in ("exported", "pushed") else {}
        image = {"digest": result.digest} if result.digest else {}
        print_json({verb: result.copied, **counts, "failed": failed, "problems": problems} | left_out | planned | image)
    else:
        for reason in dict.fromkeys(line for lines in result.problems.values() for line in lines.split("\n")):
            complain(reason)
        for name in result.would_copy:
            say(name)
        parts = [f"{result.copied:,} {'would be ' if dry_run else ''}{verb} ({format_size(result.bytes)})"]
        if verb != "exported":
            parts.append(f"{result.present:,} already there")
        parts.append(f"{failed:,} failed")
        if result.skipped:
            parts.append(f"{count(result.skipped, 'other JSON file')} skipped")
        say(", ".join(parts))
        if result.digest:
            say(f"digest: {result.digest}")
        if result.left_out:
            files = f"{count(len(result.left_out), 'file')} of no kernel, such as {result.left_out[0]}"
            complain(f"left out {files}; 'kcache verify --litter' lists them")
    if result.unknown_operator:
        complain(result.unknown_operator)
    if result.evicted:
        evicted = count(result.evicted, "entry", "entries")
        complain(f"the cache's limits evicted {evicted} meanwhile; see 'kcache config'")
    if failed:
        raise SystemExit(1)
