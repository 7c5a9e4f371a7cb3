"""What kcache hands to ACL, as its double records it. None of this has run on an Ascend device."""

import ctypes
import struct

import pytest

from kernel_cache import (
    Address,
    ArgumentError,
    DeviceError,
    KernelManager,
    KernelPack,
    LaunchKernel,
    LoadError,
    get_device,
)

from support.drivers import ascend_binary
from support.samples import ascendc, compile_c, tbe

SINGLE = ascend_binary("op__kernel0")
LISTED = ascend_binary("op_7_mix_aic", "op_7_mix_aiv", "op_x")
FIRST, SECOND, THIRD = (Address(number, 64) for number in (0x1000, 0x2000, 0x3000))


@pytest.fixture
def acl(ascend_double):
    ascend_double.forget()
    return ascend_double


def single(binary=SINGLE, **more):
    return KernelPack.create("op", binary, metadata=tbe("op", **{"parameters": []} | more))


def listed(**more):
    return KernelPack.create("op", LISTED, metadata=ascendc("op") | {"parameters": []} | more)


def launched(acl):
    (call,) = acl.calls("aclrtLaunchKernelWithHostArgs")
    return call | {"args": bytes.fromhex(call["args"])}


@pytest.mark.parametrize(
    ("magic", "value"),
    [
        ("RT_DEV_BINARY_MAGIC_ELF", "0x43554245"),
        ("RT_DEV_BINARY_MAGIC_ELF_AIVEC", "0x41415246"),
        ("RT_DEV_BINARY_MAGIC_ELF_AICUBE", "0x41494343"),
        ("FFTS_BINARY_MAGIC_ELF_MIX_AIC", "0x41415246"),
    ],
)
def test_magic_values(acl, magic, value):
    KernelManager("ascend").register(single(magic=magic), force_reload=True)
    assert acl.calls("aclrtBinaryLoadFromData") == [{"size": str(len(SINGLE)), "magic": value}]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: single(magic="RT_DEV_BINARY_MAGIC_PLAIN"), "its magic is RT_DEV_BINARY_MAGIC_PLAIN, and ACL loads"),
        (lambda: single(magic="RT_DEV_BINARY_MAGIC_ELF_AICPU"), "is a kernel for aicpu"),
        (lambda: single(compile_c("int x;", "-c")), "the binary is for x86-64|AArch64"),
        (lambda: single(SINGLE[:-100]), "matches its sha256, but it is cut short"),
    ],
)
def test_what_acl_cannot_load_never_reaches_it(acl, make, message):
    with pytest.raises(LoadError, match=message):
        KernelManager("ascend").load(make())
    assert not acl.calls("aclrtBinaryLoadFromData")


def test_addresses_go_as_inputs_outputs_workspaces(acl):
    mod = KernelManager("ascend").load(single(workspace={"num": 1, "size": [64]}))
    mod.launch([FIRST, Address(0, 0)], [THIRD], [SECOND])
    expected = struct.pack("5Q", 0x1000, 0, 0x2000, 0x3000, 0xF10F)
    assert launched(acl) == {"name": "op__kernel0", "blocks": "32", "stream": "0", "args": expected}
    with pytest.raises(ArgumentError, match="workspace 0 has 8 bytes, and needs 64"):
        mod.launch([FIRST], [Address(0x3000, 8)], [SECOND])
    with pytest.raises(ArgumentError, match="has 1 workspace, but 0 were given"):
        mod.launch([FIRST], [], [SECOND])


def test_sync_address_comes_first_then_tiling_and_overflow_last(acl):
    pack = listed(opParaSize=12, globalworkspace_spec_workspace={"size": 32, "type": 0})
    mod = KernelManager("ascend").load(pack, 7)
    mod.launch([FIRST], [THIRD], [SECOND], 0x77, block_dim=65535, tiling=b"tile")
    expected = struct.pack("6Q16s", 0x5151, 0x1000, 0x2000, 0x3000, 0, 0xF10F, b"tile")
    assert launched(acl) == {"name": "op_7", "blocks": "65535", "stream": "119", "args": expected, "place": "32,48"}


def test_chip_with_no_sync_address_gets_no_slot_for_it(acl):
    acl.fail("aclrtGetHardwareSyncAddr", 207000)
    KernelManager("ascend").load(listed(opParaSize=0), 7).launch([FIRST], [THIRD], [SECOND], block_dim=1)
    assert launched(acl)["args"] == struct.pack("4Q", 0x1000, 0x2000, 0x3000, 0xF10F)


def test_tiling_keys_keep_all_64_bits(acl):
    manager = KernelManager("ascend")
    assert manager.load(listed(), 2**64 - 1).name == "op_x"
    with pytest.raises(ArgumentError, match=f"has no tiling key {2**64 - 2}; it has 7, {2**64 - 1}"):
        manager.load(listed(), 2**64 - 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workspace_sizes": None}, "leaves its workspace size to the caller"),
        ({"block_dim": None}, "leaves its block count to the caller; pass a block_dim from 1 to 65,535"),
        ({"block_dim": 65536}, "has 65,536 blocks"),
        ({"tiling": None}, "takes up to 104 bytes of tiling data; pass tiling"),
        ({"tiling": bytes(105)}, "takes 104 bytes of tiling data, and is given 105"),
    ],
)
def test_caller_must_supply_what_the_json_leaves_open(acl, options, message):
    mod = KernelManager("ascend").load(listed(), 7)
    given = {"output_sizes": [4], "workspace_sizes": [4], "block_dim": 8, "tiling": b""} | options
    before = acl.live()
    with pytest.raises(ArgumentError, match=message):
        LaunchKernel(mod).launch([FIRST], **{name: value for name, value in given.items() if value is not None})
    assert not acl.calls("aclrtLaunchKernelWithHostArgs")
    assert acl.live() == before


def test_parameters_fill_outputs_and_allocation_adds_32_bytes(acl):
    flags = [1, 1, {"dtype": "bfloat16", "init_value": 1.5}, 0]
    with LaunchKernel(KernelManager("ascend").load(single(parameters=flags))) as launcher:
        outputs = launcher.launch([FIRST], output_sizes=[480, 482, 2])
        contents = list(map(get_device("ascend").copy_to_host, outputs))
    assert contents == [bytes(480), b"\xc0\x3f" * 241, b"\xcd\xcd"]
    assert [call["size"] for call in acl.calls("aclrtMalloc")] == ["512", "1024", "512"]


@pytest.mark.parametrize("function", ["aclrtMalloc", "aclrtLaunchKernelWithHostArgs", "aclrtSynchronizeStream"])
def test_failed_call_has_the_drivers_name_and_words_and_frees_everything(acl, function):
    mod = KernelManager("ascend").load(single())
    before = acl.live()
    acl.fail(function, 507015)
    message = rf"{function} failed: ACL_ERROR_RT_AICORE_EXCEPTION \(507015\); EE9999: as the double says$"
    with pytest.raises(DeviceError, match=message):
        LaunchKernel(mod).launch([FIRST], output_sizes=[4, 4])
    assert acl.live() == before


def test_runtimes_own_context_and_stream_are_used_and_left_alone(acl):
    get_device("ascend")
    acl.forget()
    with get_device("ascend", context=0x900, stream=ctypes.c_void_p(0x55)) as device:
        device.allocate(1)
        KernelManager(device).load(single()).launch([FIRST], [], [SECOND])
    assert (acl.calls("aclrtMalloc")[0]["context"], launched(acl)["stream"]) == (str(0x900), str(0x55))
    assert not acl.calls("aclrtSetDevice") + acl.calls("aclrtResetDevice") + acl.calls("aclrtDestroyStream")
    current = ctypes.c_void_p()
    acl.library.aclrtGetCurrentContext(ctypes.byref(current))
    assert current.value == 0x100


def tensor(name, kind="required"):
    return {"name": name, "dtype": "float16", "format": "ND", "paramType": kind, "shape": [8]}


def supporting(inputs, **more):
    return {"supportInfo": {"inputs": inputs, "outputs": [tensor("y")], **more}, "intercoreSync": 0}


def test_overflow_slot_is_null_where_the_device_does_not_saturate(acl):
    mode = ctypes.c_int.in_dll(acl.library, "double_overflow_mode")
    mode.value = 1
    try:
        KernelManager("ascend").load(single()).launch([FIRST], [], [SECOND])
    finally:
        mode.value = 0
    assert launched(acl)["args"] == struct.pack("3Q", 0x1000, 0x2000, 0)


def test_static_kernel_has_no_slot_for_tiling_or_an_absent_input_but_one_for_a_workspace(acl):
    settings = {"blockDim": 4, "opParaSize": 8, "workspace": {"num": 0, "size": []}}
    pack = listed(**supporting([tensor("x"), None], opMode="static"), **settings)
    mod = KernelManager("ascend").load(pack, 7)
    mod.launch([FIRST, Address(0, 0)], [], [SECOND])
    assert launched(acl)["args"] == struct.pack("4Q", 0x1000, 0x2000, 0, 0xF10F) and "place" not in launched(acl)
    with pytest.raises(ArgumentError, match="its tiling is compiled in"):
        mod.launch([FIRST, Address(0, 0)], [], [SECOND], tiling=b"tile")


def test_list_of_tensors_is_one_descriptor(acl):
    pack = listed(**supporting([[tensor("x", "dynamic")]], dynamicParamMode="folded_with_desc"), opParaSize=8)
    mod = KernelManager("ascend").load(pack, 7).with_options(block_dim=1, tiling=b"tile")
    mod.launch([[(FIRST, (2, 3)), (SECOND, ())]], [THIRD], [SECOND])
    slots = struct.pack("5Q8s", 0, 0x2000, 0x3000, 0, 0xF10F, b"tile")
    assert launched(acl)["args"] == slots + struct.pack("QIIqqIIQQ", 40, 2, 1, 2, 3, 0, 1, 0x1000, 0x2000)
    assert "place=24,40 place=0,48" in acl.library.double_calls().decode()
    with pytest.raises(ArgumentError, match=r"'x' is a list of tensors \(folded_with_desc\)"):
        mod.launch([FIRST], [THIRD], [SECOND])
    with pytest.raises(ArgumentError, match=r"the inputs are \[x\], but 2 were given"):
        mod.launch([FIRST, SECOND], [THIRD], [SECOND])


def test_debug_buffer_is_added_to_the_workspace(acl):
    mod = KernelManager("ascend").load(listed(debugOptions="printf", debugBufSize=4096), 7)
    mod = mod.with_options(block_dim=1, tiling=b"")
    acl.expect("s-twTo", 4096 + 1000)
    with LaunchKernel(mod) as launcher:
        assert len(launcher.launch([FIRST], output_sizes=[4], workspace_sizes=[1000])) == 1
    with pytest.raises(ArgumentError, match="needs 4,096, of which 4,096 are its debugBufSize"):
        mod.launch([FIRST], [THIRD], [SECOND])


def test_schedule_mode_and_local_memory_go_in_the_config(acl):
    mod = KernelManager("ascend").load(single(schedule_mode=1, localMemorySize=2048))
    mod.launch([FIRST], [], [SECOND])
    mod.launch([FIRST], [], [SECOND], schedule_mode=0, shared_memory=64)
    attributes = [(each.get("attribute1"), each["attribute2"]) for each in acl.calls("aclrtLaunchKernelWithHostArgs")]
    assert attributes == [("1", "2048"), (None, "64")]


@pytest.mark.parametrize(
    ("more", "name"),
    [({"coreType": "MIX_AICORE"}, "MIX_AICORE"), (supporting([tensor("x")], op_debug_config="oom"), "oom")],
)
def test_what_cannot_be_laid_out_is_refused_by_name(acl, more, name):
    with pytest.raises(ArgumentError, match=f"cannot be launched: .*{name}"):
        KernelManager("ascend").load(listed(**more), 7).launch([FIRST], [THIRD], [SECOND], block_dim=1, tiling=b"")


@pytest.mark.parametrize(("letters", "workspace_bytes"), [("s--wTo", 5000), ("s--wT", 8), ("s---wTo", 8)])
def test_double_refuses_a_small_workspace_and_a_list_of_the_wrong_length(acl, letters, workspace_bytes):
    launcher = LaunchKernel(KernelManager("ascend").load(listed(), 7).with_options(block_dim=1, tiling=b""))
    acl.expect(letters, workspace_bytes)
    with pytest.raises(DeviceError, match="PARAM_INVALID"):
        launcher.launch([FIRST], output_sizes=[4], workspace_sizes=[8])
