// A fiber for each GPU thread. It runs until it must wait for its 32 lanes or for its group. The
// lanes go as far as they can before the next get a turn, and every other group takes its turns
// backwards, so a missing barrier changes the result.
#include <setjmp.h>
#include <stdbool.h>
#include <ucontext.h>

enum { MOST_THREADS = 256, STACK_BYTES = 64 << 10 };
enum State { AT_EXCHANGE, AT_BARRIER, DONE };

static struct {
    jmp_buf place;
    enum State state;
    unsigned sent, mask, received, shares;
} fibers[MOST_THREADS];
static _Alignas(16) char stacks[MOST_THREADS][STACK_BYTES];
static jmp_buf scheduler;
static unsigned started, group, current;
static void (*entry)(const void*);
static const void* arguments;

// swapcontext makes a system call, so it only starts a fiber, and jumps do the rest.
static __attribute__((noinline)) void wait_at(enum State state) {
    fibers[current].state = state;
    if (!_setjmp(fibers[current].place)) _longjmp(scheduler, 1);
}

static __attribute__((noinline)) void resume(unsigned fiber) {
    current = fiber;
    if (!_setjmp(scheduler)) _longjmp(fibers[current].place, 1);
}

static void serve(void) {
    for (;;) {
        wait_at(DONE);
        entry(arguments);
    }
}

static __attribute__((noinline)) void start(unsigned fiber) {
    static ucontext_t context;
    current = fiber;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[fiber];
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, serve, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

static unsigned count_at(enum State state, unsigned first, unsigned count) {
    unsigned found = 0;
    for (unsigned i = first; i < first + count; i++) found += fibers[i].state == state;
    return found;
}

static bool run_lanes(unsigned first, bool backwards) {
    for (;;) {
        for (unsigned i = 0; i < 32; i++) resume(first + (backwards ? 31 - i : i));
        unsigned waiting = count_at(AT_EXCHANGE, first, 32);
        if (waiting < 32) return waiting == 0;
        for (unsigned i = first; i < first + 32; i++) fibers[i].received = fibers[i ^ fibers[i].mask].sent;
    }
}

unsigned host_group(void) { return group; }
unsigned host_thread(void) { return current; }
void host_barrier(void) { wait_at(AT_BARRIER); }

unsigned host_exchange(unsigned value, unsigned mask) {
    fibers[current].sent = value;
    fibers[current].mask = mask % 32;
    wait_at(AT_EXCHANGE);
    return fibers[current].received;
}

// A lane can be one call ahead of the others, so two tables take turns.
const unsigned* host_share(unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    static unsigned tables[2][MOST_THREADS][6];
    unsigned(*table)[6] = tables[fibers[current].shares++ % 2], *own = table[current];
    own[0] = a0, own[1] = a1, own[2] = a2, own[3] = a3, own[4] = b0, own[5] = b1;
    host_exchange(0, 0);
    return table[current / 32 * 32];
}

// Returns false if only some threads reached a barrier or an exchange.
bool host_dispatch(void (*kernel)(const void*), const void* args, unsigned groups, unsigned threads) {
    entry = kernel, arguments = args;
    while (started < threads) start(started++);
    for (group = 0; group < groups; group++) {
        bool in_step = true, backwards = group % 2;
        unsigned waiting;
        do {
            for (unsigned i = 0; i < threads; i += 32) in_step &= run_lanes(backwards ? threads - 32 - i : i, backwards);
            waiting = count_at(AT_BARRIER, 0, threads);
        } while (in_step && waiting == threads);
        if (!in_step || waiting > 0) {
            started = 0;
            return false;
        }
    }
    return true;
}
