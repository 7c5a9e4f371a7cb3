/* Whether this host can run a stub. The rules, their order and their words are those of kcache's Python loader. */

#include <poll.h>
#include <stdarg.h>
#include <stdio.h>

enum { KCACHE_ELF_START = 20, KCACHE_LONGEST_LINE = 16384 };

/* It is made of the compiler's atomics, since pthread's mutexes may need a link flag. */
static void kcache_lock(char *lock) {
    while (__atomic_test_and_set(lock, __ATOMIC_ACQUIRE)) poll(NULL, 0, 1);
}

static void kcache_unlock(char *lock) {
    __atomic_clear(lock, __ATOMIC_RELEASE);
}

/* Adds to the reason as much as fits, and returns 0. */
__attribute__((format(printf, 3, 4))) static int kcache_say(char *reason, size_t size, const char *format, ...) {
    if (size) {
        size_t used = strlen(reason);
        va_list values;
        va_start(values, format);
        vsnprintf(reason + used, size - used, format, values);
        va_end(values);
    }
    return 0;
}

/* The ELF machine of a file that starts with these bytes, or 0 if it is not ELF. */
static unsigned kcache_machine(const unsigned char *start, size_t size) {
    if (size < KCACHE_ELF_START || memcmp(start, "\177ELF", 4) != 0) return 0;
    return start[5] == 2 ? start[18] * 256u + start[19] : start[19] * 256u + start[18];
}

static void kcache_say_machine(char *reason, size_t size, const char *before, unsigned machine) {
    const char *name = kcache_machine_name(machine);
    if (name) {
        kcache_say(reason, size, "%s%s", before, name);
    } else {
        kcache_say(reason, size, "%sELF machine %#x", before, machine);
    }
}

/* What could be read of this host. Whatever could not is tried again by the next check. */
static struct {
    char lock;
    unsigned char program[KCACHE_ELF_START]; /* its own header says what it can load, even under an emulator */
    int has_read_cpuinfo;
    char line[KCACHE_LONGEST_LINE];
    const char *features; /* in `line`; NULL if Linux does not say */
} kcache_host;

static void kcache_read_host(void) {
    FILE *file;
    if (!kcache_host.program[0] && (file = fopen("/proc/self/exe", "re")) != NULL) {
        if (fread(kcache_host.program, KCACHE_ELF_START, 1, file) != 1) kcache_host.program[0] = 0;
        fclose(file);
    }
    if (!kcache_host.has_read_cpuinfo && (file = fopen("/proc/cpuinfo", "re")) != NULL) {
        char *line = kcache_host.line;
        /* The first processor's block ends at an empty line. */
        while (!kcache_host.features && fgets(line, KCACHE_LONGEST_LINE, file) && line[0] != '\n') {
            char name[16];
            int end = 0;
            if (sscanf(line, "%15[^ \t:] : %n", name, &end) == 1 && end && line[end] &&
                (strcmp(name, "flags") == 0 || strcmp(name, "Features") == 0)) {
                kcache_host.features = line + end;
            }
        }
        kcache_host.has_read_cpuinfo = !ferror(file);
        fclose(file);
    }
}

static int kcache_has_word(const char *words, const char *word) {
    while (*words) {
        size_t length = strcspn(words, " \t\n");
        if (length == strlen(word) && memcmp(words, word, length) == 0) return 1;
        words += length ? length : 1;
    }
    return 0;
}

static int kcache_fits_host(const kcache_stub *stub, const kcache_row *row, char *reason, size_t size) {
    const kcache_needs *needs = &row->details.needs;
    unsigned machine = kcache_machine(stub->bytes, stub->size);
    unsigned host = kcache_machine(kcache_host.program, KCACHE_ELF_START);
    size_t i, missing = 0;
    if (machine && host && machine != host) {
        kcache_say_machine(reason, size, "the binary is for ", machine);
        kcache_say_machine(reason, size, ", and this host is ", host);
        return 0;
    }
    if (row->refusal) return kcache_say(reason, size, "%s", row->refusal);
    if (machine && host && memcmp(stub->bytes + 4, kcache_host.program + 4, 2) != 0) {
        return kcache_say(reason, size, "the binary's word size or byte order is not this host's");
    }
    for (i = 0; kcache_host.features && i < needs->cpu_feature_count; i++) {
        if (!kcache_has_word(kcache_host.features, needs->cpu_features[i])) {
            kcache_say(reason, size, "%s%s", missing++ ? ", " : "the binary needs ", needs->cpu_features[i]);
        }
    }
    return missing ? kcache_say(reason, size, ", which this processor lacks") : 1;
}

int STEM_stub_can_run(const kcache_stub *stub, char *reason, size_t reason_size) {
    int fits;
    if (reason_size) reason[0] = '\0';
    if (!STEM_stub_details(stub)) return kcache_say(reason, reason_size, "the table STEM has no such kernel");
    kcache_lock(&kcache_host.lock);
    kcache_read_host();
    fits = kcache_fits_host(&STEM_stubs[stub->id - 1], &kcache_rows[stub->id - 1], reason, reason_size);
    kcache_unlock(&kcache_host.lock);
    return fits;
}
