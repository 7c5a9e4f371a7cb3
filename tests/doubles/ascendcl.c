// A double of CANN's ACL library, with one device.
//
// With ACL_HEADER defined as the path of CANN's acl_rt.h, the compiler checks each signature against that.
#define _GNU_SOURCE
#include "device.h"

#ifdef ACL_HEADER
#include ACL_HEADER
#else
typedef int aclError;
typedef unsigned aclrtMemMallocPolicy, aclrtMemcpyKind;
typedef void *aclrtContext, *aclrtStream, *aclrtBinHandle, *aclrtFuncHandle, aclrtLaunchKernelCfg;
typedef struct { uint32_t addrOffset, dataOffset; } aclrtPlaceHolderInfo;
typedef struct { unsigned type; union { uint32_t magic, spare[4]; } value; } aclrtBinaryLoadOption;
typedef struct { aclrtBinaryLoadOption *options; size_t numOpt; } aclrtBinaryLoadOptions;
#endif

enum { BAD_PARAMETER = 107000, NO_CONTEXT = 107002, NO_MEMORY = 207001, CORE_FAULT = 507015, NO_KERNEL = 507027 };
static __thread aclrtContext current;
static int is_initialised;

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

aclError aclrtLaunchKernelWithHostArgs(aclrtFuncHandle function, uint32_t blocks, aclrtStream stream, aclrtLaunchKernelCfg *settings,
                                       void *arguments, size_t size, aclrtPlaceHolderInfo *places, size_t place_count) {
    IN_CONTEXT("aclrtLaunchKernelWithHostArgs", "name=%s blocks=%u stream=%lu args=", ((Function *)function)->name, blocks, (uintptr_t)stream);
    for (size_t i = 0; i < size && i < 1024; i++) record("%02x", ((unsigned char *)arguments)[i]);
    for (size_t i = 0; i < place_count; i++) record(" place=%u,%u", places[i].addrOffset, places[i].dataOffset);
    Work work = {.stream = stream, .items = {-1, -1}};
    strncpy(work.name, ((Function *)function)->name, sizeof work.name - 1);
    memcpy(work.values, arguments, size < sizeof work.values ? size : sizeof work.values);
    for (int i = 0; i < 3 && !strcmp(work.name, "matmul"); i++) work.values[3 + i] = ((int32_t *)arguments)[6 + i];
    return enqueue(work), 0;
}
