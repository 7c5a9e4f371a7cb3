"""`kcache show`."""

from dataclasses import asdict
from typing import Any

import click

from kernel_cache import KernelPack
from kernel_cache.pack.binary.elf import read_header
from kernel_cache.pack.binary.symbols import functions_of
from kernel_cache.pack.info import parse_info
from kernel_cache.pack.names import REQUEST_LABEL
from kernel_cache.pack.operator import Operator
from kernel_cache.pack.tensors import tensors_of
from kernel_cache.store.catalog.summary import history_of
from kernel_cache.store.formats.signatures import signers_of
from kernel_cache.store.resolve import find_pack, find_remote_pack
from kernel_cache.store.settings import Settings
from kernel_cache.store.transfer.connections import connect
from kernel_cache.store.trees.selection import summarise
from kernel_cache.units import format_size

from .choosing import remote_option
from .opening import complete_name, open_cache
from .output import complain, json_option, print_json, print_table, say

_MOST_ENTRIES_SHOWN = 12
_SIZE_FIELDS = ("grid", "block", "global_size", "local_size")


@click.command()
@click.argument("target", metavar="NAME|FILE", shell_complete=complete_name)
@remote_option
@json_option
@click.pass_obj
def show(directory: str | None, target: str, remote: str | None, as_json: bool) -> None:
    """Verify one kernel and describe it.

    \b
    Examples:
      kcache show add
      kcache show kernels.zip/add
      kcache show kernel_meta/vector_add.json --json
    """
    if remote is None:
        report = _describe(find_pack(Settings(directory, {}), target, complain)[1])
    else:
        report = _describe(find_remote_pack(connect(open_cache(directory, remote=remote).tiers), target, complain))
    if as_json:
        print_json(report)
    else:
        _print_description(report)


def _describe(pack: KernelPack) -> dict[str, Any]:
    info, member = pack.json_info, pack.member
    request = parse_info(pack.files.get(REQUEST_LABEL) or pack.read_info())
    header = read_header(pack.binary)
    symbols = functions_of(pack.binary, pack.suffix)
    return {
        "name": pack.name,
        "path": pack.path,
        **{name: getattr(info, name) for name in ("dialect", "processor", "kernel_type")},
        "machine": header and header.machine_name,
        "suffix": pack.suffix,
        "size": len(pack.binary),
        "sha256": pack.sha256,
        **{name: getattr(info, name) for name in ("magic", "block_dim", *_SIZE_FIELDS, "shared_memory")},
        "needs": asdict(info.needs),
        "workspaces": info.workspaces,
        "op_para_size": info.op_para_size,
        "entries": [{"name": each.name, "tiling_key": each.tiling_key, "args": each.args} for each in info.entries],
        "symbols": None if symbols is None else sorted(symbols),
        "args": info.args,
        "tensors": [asdict(tensor) for tensor in tensors_of(request, pack.metadata)],
        "operators": list(map(describe_operator, pack.operators)),
        "files": {label: len(data) for label, data in pack.files.items()},
        "origin": member.get("origin"),
        **history_of(pack.path or pack.name, pack.metadata, info, lambda: request),
        "signed_by": sorted(signers_of(pack)),
        "metadata": pack.metadata,
    }


def _print_description(report: dict[str, Any]) -> None:
    def supplied(number: int) -> str:
        return "supplied by the caller" if number == -1 else f"{number:,}"

    machine = f" for {report['machine']}" if report["machine"] else ""
    operator = report["operators"][0] if len(report["operators"]) == 1 else {}
    facts = {
        **{name: report[name] for name in ("name", "path", "dialect", "processor")},
        "binary": f"{report['suffix']}{machine}, {format_size(report['size'])}",
        "sha256": report["sha256"],
        "origin": report["origin"],
        "runtime": " ".join(filter(None, (report["runtime"], report["version"]))),
        "target": report["target"],
        "built": report["built_at"] and f"{report['built_at']} on {report['built_on']}",
        "signed by": " ".join(report["signed_by"]),
        "fusion type": operator.get("fusion_type", "").replace("unknown", ""),
        "pattern": operator.get("pattern", "").replace("unknown", "").replace("common", ""),
        "operator": operator.get("op"),
        "magic": report["magic"],
        "blocks": report["magic"] and supplied(report["block_dim"]),
        **{name.replace("_", " "): " x ".join(map(str, report[name] or ())) for name in _SIZE_FIELDS},
        "shared memory": report["shared_memory"],
        "needs": report["needs"]["device"] or " ".join(report["needs"]["gpu_archs"] + report["needs"]["cpu_features"]),
        "workspaces": "; ".join(supplied(size) + ("" if size == -1 else " bytes") for size in report["workspaces"]),
        "tiling": report["op_para_size"] and f"{report['op_para_size']:,} bytes",
    }
    print_table((label, str(value)) for label, value in facts.items() if value)
    entries = [(entry["name"], _entry_note(entry, report["symbols"])) for entry in report["entries"]]
    if (hidden := len(entries) - _MOST_ENTRIES_SHOWN) > 0:
        entries[-hidden:] = [(f"and {hidden} more; --json lists them all", "")]
    tensors = [
        (each["direction"], each["name"], each["dtype"], _shape(each["shape"]), each["format"] or "")
        for each in report["tensors"]
    ]
    sections: dict[str, list[Any]] = {
        "entries": entries,
        "args": [] if tensors else [(text,) for text in report["args"] or ()],
        "tensors": tensors,
        "files": [(label, format_size(size)) for label, size in report["files"].items()],
    }
    for title, rows in sections.items():
        if rows:
            say()
            say(title)
            print_table(rows, indent="  ")


def _entry_note(entry: dict[str, Any], symbols: list[str] | None) -> str:
    notes = [] if entry["tiling_key"] is None else [f"tiling key {entry['tiling_key']}"]
    notes += entry["args"] or ()
    if symbols is not None and not any(entry["name"] + ending in symbols for ending in ("", "_mix_aic", "_mix_aiv")):
        notes.append("not in the binary")
    return ", ".join(notes)


def _shape(shape: tuple[int, ...] | None) -> str:
    return "any shape" if shape in (None, (-2,)) else str(list(shape or ()))


def describe_operator(operator: Operator) -> dict[str, Any]:
    return asdict(operator) | {"summary": summarise(operator)}
