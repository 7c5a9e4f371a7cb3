/* Preloaded into the guest's kernel, so that it also runs on processors with AMX.
 *
 * User-Mode Linux 6.1 keeps a process's vector registers in a block of a fixed size. The host lets it read the start
 * of a larger block, but refuses to write anything less than the whole, and the guest then panics. So each write is
 * completed here with what the process already holds.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <linux/ptrace.h>
#include <string.h>
#include <sys/types.h>
#include <sys/uio.h>

static long (*real_ptrace)(int request, pid_t process, void *address, void *data);

/* The guest's stacks are too small for this block. One is enough, since the guest has one processor. */
static char registers[64 * 1024];

__attribute__((constructor)) static void find_real_ptrace(void) {
    real_ptrace = dlsym(RTLD_NEXT, "ptrace");
}

long ptrace(int request, pid_t process, void *address, void *data) {
    if (request != PTRACE_SETREGSET || address != (void *)NT_X86_XSTATE)
        return real_ptrace(request, process, address, data);

    /* The read also sets the length to the size that the host wants. */
    struct iovec whole = {registers, sizeof registers};
    if (real_ptrace(PTRACE_GETREGSET, process, address, &whole) < 0)
        return -1;
    const struct iovec *start = data;
    memcpy(registers, start->iov_base, start->iov_len);
    return real_ptrace(request, process, address, &whole);
}
