"""AKG's calling convention, with a kernel written here in its shape."""

import json

import numpy as np
import pytest

from kernel_cache import ArgumentError, KernelCache, KernelManager, KernelPack

from support.samples import akg_cpu, compile_c, write_pair

SOURCE = """
#include <stddef.h>
typedef int (*task)(int, int, void *);
struct table { int (*parallel_for)(task, void *, int); void *(*allocate)(size_t); void (*release)(void *); };
struct job { float *state, *x, *twice; };

static int share(int id, int count, void *data) {
    struct job *job = data;
    for (int i = id; i < 1000; i += count) job->twice[i] = 2 * job->x[i], job->state[i] += 1;
    return 0;
}

void Fused_1_kernel(void **arguments) {
    struct table *table = arguments[0];
    struct job *job = table->allocate(sizeof *job);
    *job = (struct job){arguments[1], arguments[2], arguments[3]};
    table->parallel_for(share, job, 0);
    table->release(job);
}
"""


def tensor(name):
    return {"tensor_name": name, "data_type": "float32", "format": "DefaultFormat", "shape": [1000]}


@pytest.fixture(params=[".o", ".so"])
def path(request, tmp_path):
    binaries = {".o": compile_c(SOURCE, "-c"), ".so": compile_c(SOURCE)}
    metadata = akg_cpu("Fused_1", binaries[".so"], binaries[".o"])
    written = write_pair(tmp_path / "akg", "Fused_1", binaries[request.param], metadata, request.param)
    info = {
        "op": "Fused_1",
        "input_desc": [[tensor("input_0")], [tensor("input_1")]],
        "output_desc": [tensor("output_0")],
        "op_desc": [{"name": "InplaceAssign", "input_desc": [[tensor("input_0")], [tensor("sum")]]}],
    }
    written.with_suffix(".info").write_text(json.dumps(info))
    return written


def check(mod):
    state, x = np.zeros(1000, np.float32), np.arange(1000, dtype=np.float32)
    np.testing.assert_array_equal(mod(state, x), 2 * x)
    np.testing.assert_array_equal(state, 1)


def test_runs_with_shapes_from_its_info(manager, path):
    mod = manager.load(KernelPack.load(path))
    check(mod)
    frozen = np.frombuffer(bytes(4000), np.float32)
    with pytest.raises(ArgumentError, match="'input_0' is read-only"):
        mod(frozen, frozen)


def test_shapes_travel_without_the_info(manager, cache, path):
    pack = KernelPack.load(path)
    stored = cache.insert("fused", pack)
    path.with_suffix(".info").unlink()
    (path.parents[1] / "cache/fused.info").unlink()
    for each in (KernelPack.load(stored.path), KernelPack.deserialize(pack.serialize())):
        check(manager.load(each))


def test_info_of_another_kernel_is_not_trusted(path):
    info = path.with_suffix(".info")
    info.write_text(info.read_text().replace("Fused_1", "Fused_2"))
    assert KernelPack.load(path).json_info.args is None


def test_object_is_linked_once(manager, root, path, monkeypatch):
    check(manager.load(KernelPack.load(path)))
    monkeypatch.setenv("CC", "false")
    check(KernelManager("cpu", KernelCache(root)).load(KernelPack.load(path)))
