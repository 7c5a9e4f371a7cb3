/* Written by kcache. Edits will be lost. */
#ifndef KCACHE_TABLE_STEM_H
#define KCACHE_TABLE_STEM_H

#include <stddef.h>
#include <stdint.h>
#ifdef __linux__
#include <dlfcn.h>
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* Tables that other releases wrote share these two types and are arrays of them, so they can never change or grow. */
#ifndef KCACHE_STUB_DEFINED
#define KCACHE_STUB_DEFINED
/* A size: `value`, or if `symbol` is not NULL, an expression in the kernel's arguments such as "n" or "m*n". */
typedef struct kcache_size {
    int64_t value;
    const char *symbol;
} kcache_size;

typedef struct kcache_stub {
    uint32_t id;                /* from 1 */
    const char *name;
    const char *entry;          /* the function's symbol */
    const char *suffix;         /* such as ".cubin" */
    const unsigned char *bytes; /* aligned to 64, and followed by a NUL that `size` leaves out */
    size_t size;
    const char *sha256;
    int32_t block_dim;          /* Ascend's block count; -1 if the caller supplies it */
    uint32_t rank;              /* how many dimensions the sizes have; 0 if none is known */
    kcache_size global_size[3]; /* in work-items; 0 where it is not known */
    kcache_size local_size[3];
} kcache_stub;
#endif

#ifndef KCACHE_DETAILS_DEFINED
#define KCACHE_DETAILS_DEFINED
/* A tensor that the caller must fill before each launch, by repeating a pattern. One zero byte clears it. */
typedef struct kcache_fill {
    size_t index; /* in `args`; without them, among the inputs, outputs and workspaces */
    const char *pattern;
    size_t pattern_size;
} kcache_fill;

/* What must be there for a binary to run. A text that is not known is NULL. */
typedef struct kcache_needs {
    const char *machine;             /* such as "x86-64" */
    const char *const *cpu_features; /* as /proc/cpuinfo names them */
    size_t cpu_feature_count;
    const char *const *gpu_archs;    /* such as "sm_90" */
    size_t gpu_arch_count;
    const char *device;              /* OpenCL's */
} kcache_needs;

/* All else that is known of a stub. */
typedef struct kcache_details {
    const char *pack;              /* the name of its JSON, without ".json" */
    const char *processor;         /* such as "cpu", "cuda" or "aicore" */
    const char *dialect;           /* "akg-cpu" has a calling convention of its own */
    kcache_needs needs;
    int has_args;                  /* 0 if its parameters are not known */
    const char *const *args;       /* such as "in a: float32[n]", in the function's order */
    size_t arg_count;
    kcache_size shared_memory;     /* in bytes */
    const kcache_size *workspaces; /* in bytes; -1 if the caller supplies it */
    size_t workspace_count;
    const kcache_fill *fills;
    size_t fill_count;
    /* The rest is Ascend's. */
    const char *magic;
    const char *core_type;
    int has_tiling_key;
    uint64_t tiling_key;
    uint64_t tiling_size;          /* opParaSize */
    uint64_t overflow_size;
    int intercore_sync;
    int schedule_mode;
} kcache_details;

/* Cast it to the kernel's own type before you call it. */
typedef void (*kcache_function)(void);

/* The functions of <dlfcn.h> that load a kernel. */
typedef struct kcache_dl {
    void *(*open_library)(const char *, int);
    void *(*find_symbol)(void *, const char *);
    char *(*last_error)(void);
} kcache_dl;
#endif

extern const kcache_stub STEM_stubs[];
extern const size_t STEM_stub_count;

/* The stub of this name, or NULL. */
const kcache_stub *STEM_find(const char *name);

/* The details of a stub, or NULL if it is not of this table. */
const kcache_details *STEM_stub_details(const kcache_stub *stub);

#ifdef __linux__
/* 1 if the stub is a CPU kernel that this host can run. Otherwise 0, and `reason` says why, unless its size is 0. */
int STEM_stub_can_run(const kcache_stub *stub, char *reason, size_t reason_size);

kcache_function STEM_stub_load_with(const kcache_dl *dl, const kcache_stub *stub, char *reason, size_t reason_size);

/* Checks and loads a CPU kernel, or returns NULL and a reason. Any thread may call it, and a binary is loaded once.
   It is inline so that only a program that calls it refers to dlopen, which needs -ldl before glibc 2.34. */
__attribute__((unused)) static __inline__ kcache_function STEM_stub_load(const kcache_stub *stub, char *reason,
                                                                         size_t reason_size) {
    const kcache_dl dl = {dlopen, dlsym, dlerror};
    return STEM_stub_load_with(&dl, stub, reason, reason_size);
}
#endif

#ifdef __cplusplus
}
#endif
#endif
