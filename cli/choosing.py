"""The options with which commands choose entries, and the remote to choose them from."""

import os
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl

import click

from kernel_cache import KernelCache
from kernel_cache.errors import ArgumentError
from kernel_cache.store.catalog.choice import Choice
from kernel_cache.store.catalog.remote_catalog import RemoteCatalog
from kernel_cache.store.remotes.remote import DeletingRemote, ListableRemote
from kernel_cache.store.remotes.url import RemoteUrl
from kernel_cache.store.transfer.connections import connect

from .opening import complete_name
from .output import complain

names_argument = click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=complete_name)


def refuse_empty(_context: click.Context, _option: click.Parameter, value: str | None) -> str | None:
    if value is not None and not value.strip():  # as from a variable that is not set
        raise click.BadParameter("it is empty")
    return value


_FILTERS = {
    "--runtime": ("NAME", "Only entries of this runtime or compiler, as triton or triton=3.2."),
    "--soc": ("CHIP", "Only those for this chip, such as sm_90 or ascend910b."),
    "--device": ("KIND", "Only those for cpu, opencl, cuda or ascend."),
    "--op": ("NAME", "Only kernels of this operator."),
    "--dtype": ("DTYPE", "Only those with a tensor of this dtype."),
    "--fusion-type": ("TYPE", "Only those of this fusion type, such as elemwise."),
    "--pattern": ("PATTERN", "Only those of this pattern, such as format_agnostic."),
    "--used-since": ("TIME", "Only what was used since, as 2h or 2025-05-04T10:00."),
    "--older-than": ("TIME", "Only what was last used before then."),
}


def filter_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the filters to a command. Their values are the keyword arguments of a Choice."""
    for name, (metavar, text) in reversed(_FILTERS.items()):
        command = click.option(name, metavar=metavar, help=text, callback=refuse_empty)(command)
    return command


def note_unknown_operator(choice: Choice) -> None:
    if note := choice.unknown_operator():
        complain(note)


def read_remote(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    return os.environ.get("KCACHE_REMOTE", "") if value == "-" else refuse_empty(context, option, value)


remote_option = click.option(
    "--remote", metavar="URL", callback=read_remote, help="Work on this remote instead. With -, on $KCACHE_REMOTE."
)


def remote_catalogs(cache: KernelCache, *, to_delete: bool = False) -> list[RemoteCatalog]:
    needed = (DeletingRemote, "deleted from") if to_delete else (ListableRemote, "listed")
    connections = connect(cache.tiers, *needed)
    if to_delete:
        for connection in connections:
            _refuse_empty_options(connection.url)
    return list(map(RemoteCatalog, connections))


def _refuse_empty_options(url: RemoteUrl) -> None:
    """An empty option has its default, so `?prefix=$UNSET` would name the entries of everybody who sets none."""
    for name, value in parse_qsl(url.query, keep_blank_values=True):
        if not value.strip():
            raise ArgumentError(f"{url}: its option {name} is empty; give it a value, or leave it out for the default")
