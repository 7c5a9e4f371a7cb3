/* Loading a stub's binary from memory, so that the code that runs is the code that was hashed. */

#include <errno.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Strict C hides it, and _GNU_SOURCE would come too late where this file is included in another. */
#if !defined __cplusplus && !defined _DEFAULT_SOURCE && !defined _BSD_SOURCE
long syscall(long number, ...);
#endif

enum { KCACHE_CLOSE_ON_EXEC = 1 };

/* Each stays loaded for good: unloading OpenMP's runtime under its idle threads is a crash. */
static struct {
    char lock;
    void *handle;
} kcache_libraries[KCACHE_BINARY_COUNT];

static kcache_function kcache_function_in(const kcache_dl *dl, void *library, const char *name) {
    void *address = library ? dl->find_symbol(library, name) : NULL;
    kcache_function function;
    memcpy(&function, &address, sizeof function); /* ISO C has no cast for this */
    return function;
}

/* A library linked with -Ofast turns on flush-to-zero as it loads, for all other arithmetic too. */
static void *kcache_open_keeping_modes(const kcache_dl *dl, const char *path, char *reason, size_t size) {
    void *libm = dl->open_library("libm.so.6", RTLD_LAZY); /* looked up, so that no program needs -lm */
    int (*save)(void *) = (int (*)(void *))kcache_function_in(dl, libm, "fegetenv");
    int (*restore)(void *) = (int (*)(void *))kcache_function_in(dl, libm, "fesetenv");
    uint64_t modes[64]; /* larger than any machine's fenv_t */
    int is_saved = save && restore && save(modes) == 0;
    void *library = dl->open_library(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        const char *error = dl->last_error();
        size_t length = strlen(path);
        if (error && strncmp(error, path, length) == 0) error += length + strspn(error + length, ": ");
        kcache_say(reason, size, "the dynamic loader refused it: %s", error ? error : "no reason given");
    }
    if (is_saved) restore(modes);
    return library;
}

/* Fills a file in memory, and gives a path to it. It returns 0 and sets errno if it cannot. */
static int kcache_write_file(int file, const kcache_stub *stub, char path[256]) {
    struct stat status;
    size_t done = 0;
    uint64_t bits;
    while (done < stub->size) {
        ssize_t count = write(file, stub->bytes + done, stub->size - done);
        if (count < 0 && errno != EINTR) return 0;
        if (count > 0) done += (size_t)count;
    }
    if (fstat(file, &status) != 0) return 0;
    /* dlopen returns the old library for a path that it has seen, and descriptor numbers are reused. So the path
       spells the file's inode in steps that lead nowhere. */
    strcpy(path, "/proc/self/fd/./");
    for (bits = status.st_ino; bits; bits >>= 1) strcat(path, bits & 1 ? ".//" : "./");
    snprintf(path + strlen(path), 16, "%d", file);
    return 1;
}

static void *kcache_open_binary(const kcache_dl *dl, const kcache_stub *stub, char *reason, size_t size) {
    char sha256[65], path[256];
    void *library = NULL;
    int file;
    kcache_sha256(stub->bytes, stub->size, sha256);
    if (strcmp(sha256, stub->sha256) != 0) {
        kcache_say(reason, size, "the binary is damaged: sha256 is %.8s, the table says %.8s", sha256, stub->sha256);
        return NULL;
    }
    file = (int)syscall(SYS_memfd_create, "kcache", KCACHE_CLOSE_ON_EXEC);
    if (file < 0 || !kcache_write_file(file, stub, path)) {
        kcache_say(reason, size, "it could not be handed to the dynamic loader: %s", strerror(errno));
    } else if (access("/proc/self/fd", F_OK) != 0) {
        kcache_say(reason, size, "it could not be handed to the dynamic loader: /proc is not mounted");
    } else {
        library = kcache_open_keeping_modes(dl, path, reason, size);
    }
    if (file >= 0) close(file);
    return library;
}

kcache_function STEM_stub_load_with(const kcache_dl *dl, const kcache_stub *stub, char *reason, size_t reason_size) {
    kcache_function function;
    size_t binary;
    void *library;
    if (!STEM_stub_can_run(stub, reason, reason_size)) return NULL;
    binary = kcache_rows[stub->id - 1].binary;
    kcache_lock(&kcache_libraries[binary].lock);
    library = kcache_libraries[binary].handle;
    if (!library) library = kcache_libraries[binary].handle = kcache_open_binary(dl, stub, reason, reason_size);
    kcache_unlock(&kcache_libraries[binary].lock);
    function = kcache_function_in(dl, library, stub->entry);
    if (library && !function) kcache_say(reason, reason_size, "the binary has no function '%s'", stub->entry);
    return function;
}
