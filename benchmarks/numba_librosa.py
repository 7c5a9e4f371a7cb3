"""The share of librosa's compile time that a new node saves, with MFCCs, beat tracking and pYIN.

Compile time is the CPU time under Numba's compiler lock, so it includes kcache's keys and loads.
"""

import json
import sys
import tempfile
from pathlib import Path

from machine import describe_machine

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.nodes import Node, builds

LEAST_SAVED = 0.85
PROGRAM = """
import hashlib, json, time
import numpy as np
from numba.core import event

class CompileClock(event.Listener):
    seconds = depth = 0
    def on_start(self, _event):
        if self.depth == 0:
            self.started = time.thread_time()
        self.depth += 1
    def on_end(self, _event):
        self.depth -= 1
        if self.depth == 0:
            self.seconds += time.thread_time() - self.started

clock = CompileClock()
event.register("numba:compiler_lock", clock)

import librosa
sound = librosa.chirp(fmin=110, fmax=440, duration=3) + librosa.clicks(times=np.arange(6) / 2, length=3 * 22050)
results = [librosa.feature.mfcc(y=sound), *librosa.beat.beat_track(y=sound), *librosa.pyin(sound, fmin=100, fmax=500)]
digest = hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in results)).hexdigest()
print(json.dumps({"compile": clock.seconds, "process": time.process_time(), "results": digest}))
"""


def main(scratch):
    def node(name, **variables):
        return Node(scratch / name, NUMBA_CACHE_DIR=scratch / name / "numba", **variables)

    def show(label, printed):
        run = json.loads(printed)
        print(f"| {label} | {run['compile']:.3g} s | {run['process']:.3g} s |", flush=True)
        return run

    print("| Node | Compiling | Whole process |")
    stock = show("Own cache, cold", node("stock").run_alone("-c", PROGRAM))
    first = node("first")
    built = builds(first.run("-c", PROGRAM))
    cold = show(f"kcache, cold, {built} builds", first.stdout)
    second = node("second", KCACHE_LAYERS=first.export())
    second.run("-c", PROGRAM, options=["--fail-on-miss"])
    new = show("kcache, new node", second.stdout)

    saved = 1 - new["compile"] / stock["compile"]
    print(f"A new node saves {saved:.0%} of the compile time; the target is at least {LEAST_SAVED:.0%}")
    assert stock["results"] == cold["results"] == new["results"], "the results differ"
    assert saved >= LEAST_SAVED


if __name__ == "__main__":
    print(f"librosa on a new node, in CPU seconds ({describe_machine()})")
    with tempfile.TemporaryDirectory(prefix="kcache-bench-") as folder:
        main(Path(folder))
