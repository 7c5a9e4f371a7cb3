"""The runtimes' own caches under the gate. They start empty, as on a new node, and what ends up in them was compiled.

Each Python of a job under the gate imports this at its start, so the rest is imported where it is needed.
"""

import os

from kernel_cache.integrations.adapters.table import RUNTIMES
from kernel_cache.runtime_names import GATE_VARIABLE, SERVED_FOLDER

TYPE_CHECKING = False  # `typing` is slow to import, and type checkers go by the name
if TYPE_CHECKING:
    from pathlib import Path

    from kernel_cache.store.run_log import RunLog

_IN_A_RUN = "own"


def make_empty_caches(run_folder: str) -> dict[str, str]:
    """Return the variables that lead every runtime to a new folder. The user's own folders are not touched."""
    gate = f"{run_folder}/{_IN_A_RUN}"
    variables = {GATE_VARIABLE: gate}
    os.makedirs(f"{gate}/{SERVED_FOLDER}")
    for runtime, row in RUNTIMES.items():
        if row.cache_variables:
            os.mkdir(f"{gate}/{runtime}")
        if not row.has_common_variable:
            variables |= _variables_for(runtime, gate)
    return variables


def keep_caches_empty(package: str | None = None) -> None:
    """Set the variables again, of one package or of all, since a launch script may have named a folder that is warm."""
    if gate := os.environ.get(GATE_VARIABLE):
        for runtime, row in RUNTIMES.items():
            is_due = not row.has_common_variable if package is None else package == row.package
            if is_due:
                os.environ.update(_variables_for(runtime, gate))


def note_outputs(log: "RunLog") -> None:
    """Log the compiles that have left their outputs, and that nothing else in the log accounts for."""
    from pathlib import Path  # noqa: PLC0415 (see the top of this file)

    from kernel_cache.store.run_folder import with_nested  # noqa: PLC0415
    from kernel_cache.store.run_log import UNHOOKED, RunLog  # noqa: PLC0415
    from kernel_cache.store.run_report import by_runtime, read_events  # noqa: PLC0415

    gate = Path(log.folder, _IN_A_RUN)
    made = {}
    try:
        served = [each.read_bytes() for each in (gate / SERVED_FOLDER).iterdir()]
        for runtime, row in RUNTIMES.items():
            outputs = [path for pattern in row.outputs for path in (gate / runtime).rglob(pattern) if path.is_file()]
            if compiled := _not_unpacked(outputs, served):
                made[runtime] = compiled
    except OSError:
        log.note_loss()
    if not made:
        return
    reports = by_runtime(read_events(*map(RunLog, with_nested(log.folder))))
    for runtime, paths in made.items():
        did = reports.get(runtime, {"hits": {}, "builds": 0, "unhooked": []})
        if len(paths) > sum(did["hits"].values()) + did["builds"] and not did["unhooked"]:
            log.add(UNHOOKED, runtime, paths[0].name, reason=RUNTIMES[runtime].why_not_cached)


def _not_unpacked(outputs: "list[Path]", served: list[bytes]) -> "list[Path]":
    """A compile may give the same bytes as a file of a served binary, so each such file accounts for only one."""
    if not served:
        return outputs
    alike: dict[bytes, list[Path]] = {}
    for path in outputs:
        alike.setdefault(path.read_bytes(), []).append(path)
    return [path for data, paths in alike.items() for path in paths[sum(binary.count(data) for binary in served) :]]


def _variables_for(runtime: str, gate: str) -> dict[str, str]:
    folder, variables = f"{gate}/{runtime}", {}
    for name, template in RUNTIMES[runtime].cache_variables.items():
        present = os.environ.get(name, "")
        wanted = template.format(folder=folder, present="")
        if not present.endswith(wanted):
            variables[name] = template.format(folder=folder, present=present)
    return variables
