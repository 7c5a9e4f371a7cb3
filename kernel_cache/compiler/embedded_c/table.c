/* Written by kcache. Edits will be lost. */
#include "HEADER"

#include <stdlib.h>
#include <string.h>

/* What the table knows of a stub. */
typedef struct kcache_row {
    kcache_details details;
    size_t binary;       /* its number among the distinct binaries */
    const char *refusal; /* why no host can load it as a CPU kernel, or NULL */
} kcache_row;

/* DATA */
const size_t STEM_stub_count = sizeof STEM_stubs / sizeof STEM_stubs[0];

static int kcache_compare(const void *name, const void *stub) {
    return strcmp((const char *)name, ((const kcache_stub *)stub)->name);
}

const kcache_stub *STEM_find(const char *name) {
    return (const kcache_stub *)bsearch(name, STEM_stubs, STEM_stub_count, sizeof(kcache_stub), kcache_compare);
}

const kcache_details *STEM_stub_details(const kcache_stub *stub) {
    /* A copy of a stub counts as that stub. */
    if (!stub || stub->id < 1 || stub->id > STEM_stub_count || stub->bytes != STEM_stubs[stub->id - 1].bytes) {
        return NULL;
    }
    return &kcache_rows[stub->id - 1].details;
}

#ifdef __linux__
/* INCLUDE check.c */
/* INCLUDE sha256.c */
/* INCLUDE load.c */
#endif
