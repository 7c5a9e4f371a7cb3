// A double of the CUDA driver, with two GPUs: an sm_90 and an sm_75. The toolkit's cuda.h checks each signature.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>

#include "device.h"

static __thread CUcontext stack[16];
static __thread int depth;
static int shared_limit = 48 << 10;
int double_last_device;  // of the last launch
int double_context_depth(void) { return depth; }

#define IN_CONTEXT(...) ENTER(__VA_ARGS__); if (!depth) return CUDA_ERROR_INVALID_CONTEXT
#define FINISH(stream, all) (drain(stream, all) ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_ADDRESS)

CUresult cuInit(unsigned flags) { ENTER("cuInit"); return 0; }
CUresult cuDriverGetVersion(int *version) { return *version = 13000, 0; }
CUresult cuDeviceGetCount(int *count) { return *count = 2, 0; }
CUresult cuDeviceGet(CUdevice *device, int number) { return *device = number, 0; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { return snprintf(name, size, "Double %d", device), 0; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return *value = device ? 7 : 9, 0;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return *value = device ? 5 : 0, 0;
    return CUDA_ERROR_INVALID_VALUE;
}

// A context's handle ends in its device's number.
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER("cuDevicePrimaryCtxRetain", "device=%d", device);
    return live_contexts++, *context = (CUcontext)(0x100ul + device), 0;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { ENTER("cuDevicePrimaryCtxRelease"); return live_contexts--, 0; }
CUresult cuCtxPushCurrent(CUcontext context) { return context ? (stack[depth++] = context, 0) : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuCtxPopCurrent(CUcontext *context) { return *context = stack[--depth], 0; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = (uintptr_t)stack[depth - 1] & 1, 0; }
CUresult cuCtxSynchronize(void) { IN_CONTEXT("cuCtxSynchronize"); return FINISH(NULL, 1); }

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT("cuStreamCreate");
    return live_streams++, *stream = malloc(1), 0;
}
CUresult cuStreamDestroy(CUstream stream) { IN_CONTEXT("cuStreamDestroy"); return live_streams--, free(stream), 0; }
CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT("cuStreamSynchronize", "stream=%lu", (uintptr_t)stream);
    return FINISH(stream, 0);
}

// An event is the stream that it was recorded on. It has happened once nothing is queued there.
CUresult cuEventCreate(CUevent *event, unsigned flags) { IN_CONTEXT("cuEventCreate"); return *event = malloc(sizeof(CUstream)), 0; }
CUresult cuEventDestroy(CUevent event) { IN_CONTEXT("cuEventDestroy"); return free(event), 0; }
CUresult cuEventRecord(CUevent event, CUstream stream) { IN_CONTEXT("cuEventRecord"); return *(CUstream *)event = stream, 0; }
CUresult cuEventQuery(CUevent event) {
    IN_CONTEXT("cuEventQuery");
    for (int i = 0; i < queued; i++)
        if (queue[i].stream == *(CUstream *)event) return CUDA_ERROR_NOT_READY;
    return 0;
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    IN_CONTEXT("cuStreamWaitEvent", "stream=%lu after=%lu", (uintptr_t)stream, *(uintptr_t *)event);
    return FINISH(*(CUstream *)event, 0);
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return *status = CU_STREAM_CAPTURE_STATUS_NONE, 0; }

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    IN_CONTEXT("cuMemAlloc", "size=%zu context=%lu", size, (uintptr_t)stack[depth ? depth - 1 : 0]);
    return !size ? CUDA_ERROR_INVALID_VALUE : (*address = allocate(size)) ? 0 : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemFree(CUdeviceptr address) {
    IN_CONTEXT("cuMemFree");
    return drain(NULL, 1), release(address) ? 0 : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    IN_CONTEXT("cuPointerGetAttribute");
    return attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL && reach(address, 1) ? (*(int *)value = 0) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t size, CUstream stream) {
    IN_CONTEXT("cuMemcpyHtoDAsync", "size=%zu", size);
    return reach(target, size) ? (drain(stream, 0), memcpy(reach(target, size), source, size), 0) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t size, CUstream stream) {
    IN_CONTEXT("cuMemcpyDtoHAsync", "size=%zu", size);
    return reach(source, size) ? (drain(stream, 0), memcpy(target, reach(source, size), size), 0) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    IN_CONTEXT("cuMemcpyDtoDAsync");
    return enqueue((Work){"copy", stream, {target, source, size}}), 0;
}
#define MEMSET(name, Type)                                                                \
    CUresult name(CUdeviceptr target, Type value, size_t count, CUstream stream) {        \
        IN_CONTEXT(#name);                                                                \
        return enqueue((Work){"fill", stream, {target, count, sizeof value, value}}), 0;  \
    }
MEMSET(cuMemsetD8Async, unsigned char)
MEMSET(cuMemsetD16Async, unsigned short)
MEMSET(cuMemsetD32Async, unsigned)

// Like the real one, it is told no length, and finds that in the image.
static size_t image_size(const char *image) {
    const Elf64_Ehdr *elf = (const void *)image;
    if (!memcmp(image, ELFMAG, SELFMAG)) return elf->e_shoff + elf->e_shnum * sizeof(Elf64_Shdr);
    return *(uint32_t *)image == 0xba55ed50 ? 16 + *(uint64_t *)(image + 8) : strlen(image);
}

CUresult cuModuleLoadDataEx(CUmodule *handle, const void *image, unsigned count, CUjit_option *options, void **values) {
    IN_CONTEXT("cuModuleLoadDataEx", "size=%zu", image_size(image));
    size_t size = image_size(image);
    if (memmem(image, size, "nonsense", 8)) {
        if (count == 2 && options[0] == CU_JIT_ERROR_LOG_BUFFER && options[1] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
            snprintf(values[0], (unsigned)(uintptr_t)values[1], "ptxas fatal : Parsing error\nnear 'nonsense'");
        return CUDA_ERROR_INVALID_PTX;
    }
    Module *module = calloc(1, sizeof *module + size);
    *module = (Module){memcpy(module + 1, image, size), size};
    return live_modules++, *handle = (CUmodule)module, 0;
}
CUresult cuModuleUnload(CUmodule module) { IN_CONTEXT("cuModuleUnload"); return unload((Module *)module), 0; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    IN_CONTEXT("cuModuleGetFunction", "name=%s", name);
    return (*function = (CUfunction)find_function((Module *)module, name)) ? 0 : CUDA_ERROR_NOT_FOUND;
}

// The bytes of each parameter of the kernels that the tests load.
static const char *parameters(CUfunction function) {
    const char *name = ((Function *)function)->name;
    return !strcmp(name, "matmul") ? "888444" : strstr(name, "_kernel0") ? "888" : "8888";
}
CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *size) {
    IN_CONTEXT("cuFuncGetParamInfo");
    return index < strlen(parameters(function)) ? (*offset = 0, *size = parameters(function)[index] - '0', 0) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) { return *value = shared_limit, 0; }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    IN_CONTEXT("cuFuncSetAttribute", "value=%d", value);
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > 227 << 10) return CUDA_ERROR_INVALID_VALUE;
    return shared_limit = value, 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream stream, void **values, void **extra) {
    IN_CONTEXT("cuLaunchKernel", "grid=%u,%u,%u block=%u,%u,%u shared=%u stream=%lu", gx, gy, gz, bx, by, bz, shared, (uintptr_t)stream);
    if (!gx || !gy || !gz || bx * by * bz - 1 >= 1024 || shared > shared_limit || extra) return CUDA_ERROR_INVALID_VALUE;
    Work work = {.stream = stream, .items = {(uint64_t)gx * bx, (uint64_t)gy * by}};
    strncpy(work.name, ((Function *)function)->name, sizeof work.name - 1);
    for (int i = 0; parameters(function)[i]; i++) memcpy(&work.values[i], values[i], parameters(function)[i] - '0');
    record(" first=%lu", work.values[0]);
    double_last_device = (uintptr_t)stack[depth - 1] & 1;
    return enqueue(work), 0;
}

// cuda-bindings asks for each function by its plain name, and by the version of CUDA that gave it its signature.
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *found) {
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    char second[128];
    snprintf(second, sizeof second, "%s_v2", name);
    *function = dlsym(self, second) ?: dlsym(self, name);
    if (found) *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return 0;
}
