/* Calls `step` on a stack of the size that the header states, and counts what the calls after the
 * first ask of the C library. The linker's --wrap sends the model's calls of it here. Any system
 * call after the first step ends the process. */
#define _GNU_SOURCE
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include "model.h"

static long requests;
/* Each of these functions takes words and gives one. */
#define COUNTED(name)                                           \
    long __real_##name(long, long, long, long);                 \
    long __wrap_##name(long a, long b, long c, long d) {        \
        requests++;                                             \
        return __real_##name(a, b, c, d);                       \
    }

static float noise[1 << 16];
#include "step.c"

enum { STEPS = 200, GUARD = 1 << 20, OWN_FRAMES = 1024 };

static void forbid_system_calls(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_write, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
        _exit(3);
}

static unsigned char *stack;

static void run(void) {
    model_instance *instance = model_create();
    if (step(instance, 0)) _exit(1);
    long first = requests;
    forbid_system_calls();
    for (int n = 1; n < STEPS; n++)
        if (step(instance, n)) _exit(2);
    long untouched = 0;
    while (!stack[untouched]) untouched++;
    long report[] = {first, requests - first, model_STACK_BYTES + OWN_FRAMES - untouched};
    _exit(write(1, report, sizeof report) != sizeof report);
}

int main(void) {
    for (size_t i = 0; i < sizeof noise / sizeof *noise; i++) noise[i] = (float)drand48() - 0.5f;
    size_t size = model_STACK_BYTES + OWN_FRAMES;
    unsigned char *guard = mmap(NULL, GUARD + size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(stack = guard + GUARD, size, PROT_READ | PROT_WRITE);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = size};
    makecontext(&context, run, 0);
    return setcontext(&context);
}
