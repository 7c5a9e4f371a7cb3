// What the two driver doubles share: a log of calls, injected failures, memory, queues and three kernels.
//
// They are strict where a mistake would show on real hardware. The host cannot read a device address, new
// memory holds junk, and queued work runs only when its stream is waited for.
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEVICE_TAG (1ull << 60)
#define MOST 4096

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void unlock(int *unused) { pthread_mutex_unlock(&lock); }

static char calls[1 << 20], failing[64];
static size_t calls_used;
static int failure;
int live_buffers, live_modules, live_streams, live_contexts, faults;

const char *double_calls(void) { return calls; }
void double_forget(void) { calls[calls_used = 0] = failing[0] = faults = 0; }
void double_fail(const char *name, int code) { strcpy(failing, name), failure = code; }

static void record(const char *format, ...) {
    if (calls_used > sizeof calls / 2) calls_used = 0;
    va_list values;
    va_start(values, format);
    calls_used += vsnprintf(calls + calls_used, sizeof calls / 4, format, values);
    va_end(values);
}

// Starts each function: takes the lock, logs the call, and fails once if a test has asked for that.
#define ENTER(name, ...)                                                        \
    __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&lock);    \
    record("\n" name " " __VA_ARGS__);                                          \
    if (!strcmp(failing, name)) return failing[0] = 0, failure

static struct { char *start; size_t size; } buffers[MOST];

static uint64_t allocate(size_t size) {
    char *start = size <= 1u << 30 && live_buffers < MOST ? aligned_alloc(512, (size + 511) / 512 * 512) : NULL;
    if (!start) return 0;
    buffers[live_buffers].start = memset(start, 0xcd, size);
    buffers[live_buffers++].size = size;
    return (uint64_t)start | DEVICE_TAG;
}

static int release(uint64_t address) {
    for (int i = 0; i < live_buffers; i++)
        if (((uint64_t)buffers[i].start | DEVICE_TAG) == address) {
            free(buffers[i].start);
            buffers[i] = buffers[--live_buffers];
            return 1;
        }
    return 0;
}

// The host's pointer to a range of device memory, or NULL if that is not all inside one live buffer.
static void *reach(uint64_t address, size_t size) {
    static char nothing;
    char *start = (char *)(address ^ DEVICE_TAG);
    for (int i = 0; i < live_buffers; i++)
        if (start >= buffers[i].start && start + size <= buffers[i].start + buffers[i].size) return start;
    return size ? NULL : &nothing;
}

typedef struct {
    char name[32];  // of a kernel, or "fill" or "copy"
    void *stream;
    uint64_t values[8], items[2];
} Work;
static Work queue[MOST];
static int queued;

static int run(Work *work) {
    uint64_t *v = work->values;
    if (!strcmp(work->name, "fill")) {
        char *target = reach(v[0], v[1] * v[2]);
        for (size_t i = 0; target && i < v[1]; i++) memcpy(target + i * v[2], &v[3], v[2]);
        return !!target;
    }
    if (!strcmp(work->name, "copy"))
        return reach(v[0], v[2]) && reach(v[1], v[2]) && memmove(reach(v[0], v[2]), reach(v[1], v[2]), v[2]);
    if (!strcmp(work->name, "add") || !strcmp(work->name, "vector_add_kernel0")) {
        uint64_t n = work->name[0] == 'a' ? v[3] : work->items[0];
        float *a = reach(v[0], 4 * n), *b = reach(v[1], 4 * n), *c = reach(v[2], 4 * n);
        for (uint64_t i = 0; a && b && c && i < n && i < work->items[0]; i++) c[i] = a[i] + b[i];
        return a && b && c;
    }
    if (!strcmp(work->name, "sum")) {
        int32_t *x = reach(v[0], 4 * v[3]), *total = reach(v[1], 4);
        for (uint64_t i = 0; x && total && i < v[3]; i++) *total += i % 256 < work->items[0] ? x[i] : 0;
        return x && total && reach(v[2], 4 * 256);
    }
    if (!strcmp(work->name, "matmul")) {
        uint64_t m = v[3], k = v[4], n = v[5];
        float *a = reach(v[0], 4 * m * k), *b = reach(v[1], 4 * k * n), *c = reach(v[2], 4 * m * n);
        for (uint64_t row = 0; a && b && c && row < m && row < work->items[1]; row++)
            for (uint64_t column = 0; column < n && column < work->items[0]; column++) {
                c[row * n + column] = 0;
                for (uint64_t i = 0; i < k; i++) c[row * n + column] += a[row * k + i] * b[i * n + column];
            }
        return a && b && c;
    }
    return 1;
}

// Runs what is queued on one stream, or on all. Returns whether every access was inside a buffer.
static int drain(void *stream, int all) {
    int kept = 0, before = faults;
    for (int i = 0; i < queued; i++)
        if (all || queue[i].stream == stream) faults += !run(&queue[i]);
        else queue[kept++] = queue[i];
    queued = kept;
    return faults == before;
}

static void enqueue(Work work) {
    if (queued == MOST) drain(NULL, 1);
    queue[queued++] = work;
}

// A loaded binary, and the names of the functions that were asked of it. A function's handle points at its name.
typedef struct Function { char name[512]; struct Function *next; } Function;
typedef struct { const char *data; size_t size; Function *functions; } Module;

static Function *find_function(Module *module, const char *name) {
    if (!memmem(module->data, module->size, name, strlen(name))) return NULL;
    Function *function = calloc(1, sizeof *function);
    strncpy(function->name, name, sizeof function->name - 1);
    function->next = module->functions;
    return module->functions = function;
}

static void unload(Module *module) {
    faults += queued > 0;  // on hardware, the code of a running kernel would be gone
    for (Function *next; module->functions; module->functions = next) next = module->functions->next, free(module->functions);
    free(module);
    live_modules--;
}
