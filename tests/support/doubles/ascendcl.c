// A double of CANN's ACL library, with one device.
//
// With ACL_HEADER defined as the path of CANN's acl_rt.h, the compiler checks each signature against that.
#define _GNU_SOURCE
#include "device.h"

#ifdef ACL_HEADER
#include ACL_HEADER
#else
typedef int aclError;
typedef unsigned aclrtMemMallocPolicy, aclrtMemcpyKind, aclrtFloatOverflowMode;
typedef void *aclrtContext, *aclrtStream, *aclrtBinHandle, *aclrtFuncHandle;
typedef struct { unsigned id; union { uint32_t dynUBufSize, spare[4]; } value; } aclrtLaunchKernelAttr;
typedef struct { aclrtLaunchKernelAttr *attrs; size_t numAttrs; } aclrtLaunchKernelCfg;
typedef struct { uint32_t addrOffset, dataOffset; } aclrtPlaceHolderInfo;
typedef struct { unsigned type; union { uint32_t magic, spare[4]; } value; } aclrtBinaryLoadOption;
typedef struct { aclrtBinaryLoadOption *options; size_t numOpt; } aclrtBinaryLoadOptions;
#endif

enum { BAD_PARAMETER = 107000, NO_CONTEXT = 107002, NO_MEMORY = 207001, CORE_FAULT = 507015, NO_KERNEL = 507027 };
static __thread aclrtContext current;
static int is_initialised;
int double_overflow_mode;  // 0 saturates

#define IN_CONTEXT(...) ENTER(__VA_ARGS__); if (!current) return NO_CONTEXT

aclError aclInit(const char *settings) { ENTER("aclInit"); return is_initialised++ ? 100002 : 0; }
const char *aclGetRecentErrMsg(void) { return "EE9999: as the\ndouble says"; }
const char *aclrtGetSocName(void) { return "Ascend Double"; }
aclError aclrtGetDeviceCount(uint32_t *count) { return *count = 1, 0; }
aclError aclrtSetDevice(int32_t number) { ENTER("aclrtSetDevice"); return live_contexts++, current = (void *)0x100, 0; }
aclError aclrtResetDevice(int32_t number) { ENTER("aclrtResetDevice"); return live_contexts--, current = NULL, 0; }
aclError aclrtGetCurrentContext(aclrtContext *context) { return (*context = current) ? 0 : NO_CONTEXT; }
aclError aclrtSetCurrentContext(aclrtContext context) { return context ? (current = context, 0) : NO_CONTEXT; }

aclError aclrtCreateStream(aclrtStream *stream) { IN_CONTEXT("aclrtCreateStream"); return live_streams++, *stream = malloc(1), 0; }
aclError aclrtDestroyStream(aclrtStream stream) { IN_CONTEXT("aclrtDestroyStream"); return live_streams--, free(stream), 0; }
aclError aclrtSynchronizeStream(aclrtStream stream) { IN_CONTEXT("aclrtSynchronizeStream"); return drain(stream, 0) ? 0 : CORE_FAULT; }
aclError aclrtSynchronizeDevice(void) { IN_CONTEXT("aclrtSynchronizeDevice"); return drain(NULL, 1) ? 0 : CORE_FAULT; }

aclError aclrtMalloc(void **address, size_t size, aclrtMemMallocPolicy policy) {
    IN_CONTEXT("aclrtMalloc", "size=%zu context=%lu", size, (uintptr_t)current);
    return !size ? BAD_PARAMETER : (*address = (void *)allocate(size)) ? 0 : NO_MEMORY;
}
aclError aclrtFree(void *address) { IN_CONTEXT("aclrtFree"); return release((uint64_t)address) ? 0 : BAD_PARAMETER; }
aclError aclrtMemcpy(void *target, size_t room, const void *source, size_t size, aclrtMemcpyKind kind) {
    IN_CONTEXT("aclrtMemcpy", "size=%zu", size);
    if (kind == 1) target = reach((uint64_t)target, size);
    if (kind == 2) source = reach((uint64_t)source, size);
    return target && source && size <= room && (kind == 1 || kind == 2) ? (memcpy(target, source, size), 0) : BAD_PARAMETER;
}
aclError aclrtMemcpyAsync(void *target, size_t room, const void *source, size_t size, aclrtMemcpyKind kind, aclrtStream stream) {
    IN_CONTEXT("aclrtMemcpyAsync");
    return kind == 3 && size <= room ? (enqueue((Work){"copy", stream, {(uint64_t)target, (uint64_t)source, size}}), 0) : BAD_PARAMETER;
}
aclError aclrtMemsetAsync(void *target, size_t room, int32_t value, size_t size, aclrtStream stream) {
    IN_CONTEXT("aclrtMemsetAsync");
    return size <= room ? (enqueue((Work){"fill", stream, {(uint64_t)target, size, 1, value}}), 0) : BAD_PARAMETER;
}

// It keeps the caller's pointer, as ACL may.
aclError aclrtBinaryLoadFromData(const void *data, size_t size, const aclrtBinaryLoadOptions *options, aclrtBinHandle *handle) {
    IN_CONTEXT("aclrtBinaryLoadFromData", "size=%zu magic=%#x", size, options->options[0].value.magic);
    if (options->numOpt != 1 || options->options[0].type != 2) return BAD_PARAMETER;
    Module *module = *handle = malloc(sizeof *module);
    return *module = (Module){data, size}, live_modules++, 0;
}
aclError aclrtBinaryUnLoad(aclrtBinHandle handle) { IN_CONTEXT("aclrtBinaryUnLoad"); return unload(handle), 0; }
aclError aclrtBinaryGetFunction(const aclrtBinHandle handle, const char *name, aclrtFuncHandle *function) {
    IN_CONTEXT("aclrtBinaryGetFunction", "name=%s", name);
    return !strstr(name, "_mix_ai") && (*function = find_function(handle, name)) ? 0 : NO_KERNEL;
}
aclError aclrtGetHardwareSyncAddr(void **address) { IN_CONTEXT("aclrtGetHardwareSyncAddr"); return *address = (void *)0x5151, 0; }
aclError aclrtCtxGetFloatOverflowAddr(void **address) { IN_CONTEXT("aclrtCtxGetFloatOverflowAddr"); return *address = (void *)0xf10f, 0; }

aclError aclrtGetDeviceSatMode(aclrtFloatOverflowMode *mode) { IN_CONTEXT("aclrtGetDeviceSatMode"); return *mode = double_overflow_mode, 0; }

// What the next kernel reads, as a letter for each 8 bytes: s the sync address, t a tensor, - anything, l a list of
// tensors, w a workspace of this size, T the tiling, o the overflow buffer. A real kernel has that compiled in.
static char expected[256];
static size_t workspace_bytes;
void double_expect(const char *letters, size_t size) { strcpy(expected, letters), workspace_bytes = size; }

static int is_list(const char *data, size_t room) {
    uint64_t addresses = room < 8 ? 0 : *(uint64_t *)data, at = 8, count = 0;
    for (; at < addresses && at + 8 <= room && ((uint32_t *)(data + at))[1] == 1; count++) at += 8 + 8 * *(uint32_t *)(data + at);
    if (!count || at != addresses || at + 8 * count > room) return 0;
    while (count--)
        if (!reach(((uint64_t *)(data + at))[count], 1)) return 0;
    return 1;
}

static int fits(const char *letters, const char *block, size_t size, aclrtPlaceHolderInfo *places, size_t place_count) {
    size_t slots_end = size, placed = 0;
    for (size_t i = 0; i < place_count; i++) slots_end = places[i].dataOffset < slots_end ? places[i].dataOffset : slots_end;
    if (slots_end != 8 * strlen(letters)) return 0;
    for (size_t slot = 0; letters[slot]; slot++) {
        uint64_t value = ((uint64_t *)block)[slot], data = 0;
        for (size_t i = 0; i < place_count; i++) data = places[i].addrOffset == 8 * slot ? placed++, places[i].dataOffset : data;
        int is_right = letters[slot] == 's' ? value == 0x5151
                       : letters[slot] == 't' ? !!reach(value, 1)
                       : letters[slot] == 'w' ? !!reach(value, workspace_bytes)
                       : letters[slot] == 'l' ? data && is_list(block + data, size - data)
                       : letters[slot] == 'o' ? value == (double_overflow_mode ? 0 : 0xf10f)
                       : (letters[slot] == 'T') == !!data;
        if (!is_right) return 0;
    }
    return placed == place_count;
}

aclError aclrtLaunchKernelWithHostArgs(aclrtFuncHandle function, uint32_t blocks, aclrtStream stream, aclrtLaunchKernelCfg *settings,
                                       void *arguments, size_t size, aclrtPlaceHolderInfo *places, size_t place_count) {
    IN_CONTEXT("aclrtLaunchKernelWithHostArgs", "name=%s blocks=%u stream=%lu args=", ((Function *)function)->name, blocks, (uintptr_t)stream);
    for (size_t i = 0; i < size && i < 1024; i++) record("%02x", ((unsigned char *)arguments)[i]);
    for (size_t i = 0; i < place_count; i++) record(" place=%u,%u", places[i].addrOffset, places[i].dataOffset);
    for (size_t i = 0; settings && i < settings->numAttrs; i++) record(" attribute%u=%u", settings->attrs[i].id, settings->attrs[i].value.dynUBufSize);
    const char *name = ((Function *)function)->name;
    const char *letters = *expected ? expected : !strcmp(name, "matmul") ? "-----o" : !strcmp(name, "add") || !strcmp(name, "sum") ? "----o" : NULL;
    int is_wrong = letters && !fits(letters, arguments, size, places, place_count);
    *expected = 0;
    if (is_wrong) return BAD_PARAMETER;
    Work work = {.stream = stream, .items = {-1, -1}};
    strncpy(work.name, ((Function *)function)->name, sizeof work.name - 1);
    memcpy(work.values, arguments, size < sizeof work.values ? size : sizeof work.values);
    for (int i = 0; i < 3 && !strcmp(work.name, "matmul"); i++) work.values[3 + i] = ((int32_t *)arguments)[6 + i];
    return enqueue(work), 0;
}
