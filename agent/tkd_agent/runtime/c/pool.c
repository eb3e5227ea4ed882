/* A loop is cut into many pieces, and each thread is dealt a run of them. A thread takes its own from the front, and
 * then the others' from the back. So quiet cores keep the data that they had in the last layer, a little core does
 * fewer pieces than a big one, and the pieces of a thread that has no core are done without it.
 *
 * That leaves a worker that loses its core in the middle of a piece, which no other thread can finish. The caller then
 * lends it its own core, and sleeps until the piece is done. Only the workers' affinity is ever set.
 */
#define _GNU_SOURCE
#include "pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "runtime.h"

#define PIECES_EACH 32
#define MOST_THREADS 256     /* so that a piece's number fits half of a word */
#define SPIN_NS 200000       /* an idle worker sleeps after so long: most gaps inside a network are shorter */
#define PATIENCE_NS 15000    /* between two looks at whether a worker that holds a piece still runs */
#define ROUSING_NS 1000000
#define NO_CORE (-1)

struct block {
    struct block *next;
    void *memory;
    uint64_t bytes;
    bool taken;
};

/* The caller is member 0. Each has cache lines of its own. */
struct member {
    _Alignas(ALIGNMENT) atomic_uint pieces; /* that nobody has taken: the first in the low half, the end in the high */
    _Alignas(ALIGNMENT) atomic_bool working;
    atomic_bool awake;
    struct block *scratch;
    struct pool *pool;
    pthread_t thread;
    /* Only the caller uses these. */
    _Alignas(ALIGNMENT) clockid_t clock;
    int64_t last_seen; /* the worker's processor time */
};

struct pool {
    /* The loop in hand. A thread reads it only while it holds a piece, and until then it cannot change. */
    _Alignas(ALIGNMENT) atomic_uint loops; /* counts them; idle workers watch it, and sleep on it */
    loop_body body;
    void *data;
    int count; /* of its pieces */
    atomic_int sleepers;
    atomic_bool resting, closing;

    _Alignas(ALIGNMENT) atomic_uint unfinished; /* pieces; a caller that has lent its core sleeps on it */
    atomic_bool failed, lending;

    _Alignas(ALIGNMENT) int size; /* members */
    int started;                  /* of them, the caller included */
    pid_t process;
    int callers_core;  /* that the workers are kept off */
    cpu_set_t allowed; /* the caller's mask */
    bool mask_is_read; /* in this run */
    struct member members[];
};

static _Thread_local struct member *self;

static int64_t nanoseconds_on(clockid_t clock) {
    struct timespec time = {0, 0};
    clock_gettime(clock, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

int64_t nanoseconds_now(void) { return nanoseconds_on(CLOCK_MONOTONIC); }

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void sleep_while(atomic_uint *word, unsigned value) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
}

static void wake_all(atomic_uint *word) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0); }

/* Returns a piece's number, or -1 if `owner` has none left. */
static int take_piece(struct member *owner, bool from_front) {
    unsigned left = atomic_load_explicit(&owner->pieces, memory_order_relaxed);
    for (;;) {
        unsigned first = left & 0xffff, end = left >> 16;
        if (first == end) return -1;
        unsigned rest = from_front ? left + 1 : left - 0x10000;
        if (atomic_compare_exchange_weak(&owner->pieces, &left, rest)) return (int)(from_front ? first : end - 1);
    }
}

static void do_pieces(struct pool *pool, int number) {
    unsigned done = 0;
    for (int step = 0; step < pool->size; step++) {
        struct member *owner = &pool->members[(number + step) % pool->size];
        for (int piece; (piece = take_piece(owner, step == 0)) >= 0; done++) {
            if (pool->body(piece, &(struct pieces){NULL, pool->count}, pool->data) != 0) atomic_store(&pool->failed, true);
        }
    }
    if (done && atomic_fetch_sub(&pool->unfinished, done) == done && atomic_load(&pool->lending)) {
        wake_all(&pool->unfinished);
    }
}

static void await_loop(struct pool *pool, unsigned last) {
    int64_t end = nanoseconds_now() + SPIN_NS;
    while (atomic_load_explicit(&pool->loops, memory_order_relaxed) == last) {
        if (atomic_load_explicit(&pool->resting, memory_order_relaxed) || nanoseconds_now() > end) {
            atomic_store(&self->awake, false);
            atomic_fetch_add(&pool->sleepers, 1);
            sleep_while(&pool->loops, last);
            atomic_fetch_sub(&pool->sleepers, 1);
        }
        relax();
    }
}

static void *serve(void *member) {
    self = member;
    struct pool *pool = self->pool;
    for (;;) {
        unsigned loop = atomic_load(&pool->loops);
        if (atomic_load(&pool->closing)) return NULL;
        atomic_store_explicit(&self->awake, true, memory_order_relaxed);
        atomic_store_explicit(&self->working, true, memory_order_relaxed);
        do_pieces(pool, (int)(self - pool->members));
        atomic_store_explicit(&self->working, false, memory_order_release);
        await_loop(pool, loop);
    }
}

static void announce(struct pool *pool) {
    atomic_store_explicit(&pool->resting, false, memory_order_relaxed);
    atomic_fetch_add(&pool->loops, 1);
    if (atomic_load(&pool->sleepers)) wake_all(&pool->loops);
}

/* Keeps the workers in the caller's mask and off its core, where they could only take turns with it. Returns false if
 * no worker can help: the mask has one core, or this process is a fork, which has no workers. */
static bool place_workers(struct pool *pool) {
    if (!pool->mask_is_read) {
        cpu_set_t allowed;
        if (getpid() != pool->process) return false;
        if (sched_getaffinity(0, sizeof allowed, &allowed) == 0 && !CPU_EQUAL(&allowed, &pool->allowed)) {
            pool->allowed = allowed;
            pool->callers_core = NO_CORE;
        }
        if (CPU_COUNT(&pool->allowed) == 1) return false;
        pool->mask_is_read = true;
    }
    int core = sched_getcpu();
    if (core >= 0 && core != pool->callers_core) {
        cpu_set_t others = pool->allowed;
        CPU_CLR(core, &others);
        for (int n = 1; n < pool->size; n++) pthread_setaffinity_np(pool->members[n].thread, sizeof others, &others);
        pool->callers_core = core;
    }
    return true;
}

/* Moves to the caller's core each worker that holds a piece and has not run since the last look. */
static bool fetch_stalled_workers(struct pool *pool) {
    bool fetched = false;
    for (int n = 1; n < pool->size; n++) {
        struct member *worker = &pool->members[n];
        if (!atomic_load(&worker->working)) continue;
        int64_t spent = nanoseconds_on(worker->clock);
        int core = sched_getcpu();
        if (spent == worker->last_seen && core >= 0) {
            cpu_set_t here;
            CPU_ZERO(&here);
            CPU_SET(core, &here);
            atomic_store(&pool->resting, true); /* so that it hands the core back when its piece is done */
            fetched |= pthread_setaffinity_np(worker->thread, sizeof here, &here) == 0;
        }
        worker->last_seen = spent;
    }
    return fetched;
}

static void await_pieces(struct pool *pool) {
    for (int64_t next_look = nanoseconds_now() + PATIENCE_NS; atomic_load(&pool->unfinished); relax()) {
        if (nanoseconds_now() < next_look) continue;
        if (fetch_stalled_workers(pool)) {
            atomic_store(&pool->lending, true);
            for (unsigned left; (left = atomic_load(&pool->unfinished));) sleep_while(&pool->unfinished, left);
            atomic_store(&pool->lending, false);
            pool->callers_core = NO_CORE;
            place_workers(pool);
        }
        next_look = nanoseconds_now() + PATIENCE_NS;
    }
}

/* TVM gives each piece the same number of iterations, rounded up. With any more pieces, the last would be empty, and
 * the threads that were dealt those would have to take the others'. */
static int count_pieces(int most, int iterations) {
    int each = (iterations + most - 1) / most;
    return iterations ? (iterations + each - 1) / each : most;
}

bool pool_share(struct pool *pool, loop_body body, void *data, int iterations) {
    if (pool == NULL || pool->size == 1 || !place_workers(pool)) return body(0, &(struct pieces){NULL, 1}, data) == 0;
    pool->body = body;
    pool->data = data;
    atomic_store_explicit(&pool->failed, false, memory_order_relaxed);
    pool->count = count_pieces(pool->size * PIECES_EACH, iterations);
    unsigned count = (unsigned)pool->count, size = (unsigned)pool->size;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    for (unsigned n = 0; n < size; n++) {
        unsigned first = (n * count + size - 1) / size, end = ((n + 1) * count + size - 1) / size;
        atomic_store_explicit(&pool->members[n].pieces, end << 16 | first, memory_order_release);
    }
    announce(pool);
    do_pieces(pool, 0);
    await_pieces(pool);
    return !atomic_load(&pool->failed);
}

void pool_begin(struct pool *pool) {
    self = &pool->members[0];
    pool->mask_is_read = false;
}

void pool_rouse(struct pool *pool) {
    if (pool->size == 1 || !place_workers(pool)) return;
    announce(pool);
    int64_t end = nanoseconds_now() + ROUSING_NS;
    for (int n = 1; n < pool->size; n++) {
        while (!atomic_load(&pool->members[n].awake) && nanoseconds_now() < end) relax();
    }
}

void pool_rest(struct pool *pool) { atomic_store(&pool->resting, true); }

/* The workers take no signals: those are for the program's own threads. */
static void start_workers(struct pool *pool) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pool->started = 1; pool->started < pool->size; pool->started++) {
        struct member *worker = &pool->members[pool->started];
        worker->pool = pool;
        if (pthread_create(&worker->thread, NULL, serve, worker) != 0) break;
        pthread_getcpuclockid(worker->thread, &worker->clock);
        pthread_setname_np(worker->thread, "tkd-worker");
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

struct pool *pool_start(int threads) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) CPU_ZERO(&allowed);
    if (CPU_COUNT(&allowed) > 0 && threads > CPU_COUNT(&allowed)) threads = CPU_COUNT(&allowed);
    if (threads > MOST_THREADS) threads = MOST_THREADS;

    size_t bytes = sizeof(struct pool) + (size_t)threads * sizeof(struct member);
    struct pool *pool = aligned_alloc(ALIGNMENT, bytes);
    if (pool == NULL) return NULL;
    memset(pool, 0, bytes);
    pool->size = threads;
    pool->process = getpid();
    pool->callers_core = NO_CORE;
    pool->allowed = allowed;
    pool_rest(pool);
    start_workers(pool);
    if (pool->started == threads) return pool;
    pool_stop(pool);
    return NULL;
}

void pool_stop(struct pool *pool) {
    if (pool == NULL) return;
    atomic_store(&pool->closing, true);
    announce(pool);
    for (int n = 0; n < pool->started; n++) {
        if (n > 0 && getpid() == pool->process) pthread_join(pool->members[n].thread, NULL);
        for (struct block *block = pool->members[n].scratch, *next; block; block = next) {
            next = block->next;
            free(block->memory);
            free(block);
        }
    }
    free(pool);
}

void *scratch_take(uint64_t bytes) {
    struct block **place = &self->scratch;
    while (*place && (*place)->taken) place = &(*place)->next;
    if (*place == NULL && (*place = calloc(1, sizeof **place)) == NULL) return NULL;
    struct block *block = *place;
    if (block->memory == NULL || block->bytes < bytes) {
        free(block->memory);
        block->bytes = (bytes / ALIGNMENT + 1) * ALIGNMENT;
        block->memory = aligned_alloc(ALIGNMENT, block->bytes);
    }
    block->taken = block->memory != NULL;
    return block->memory;
}

void scratch_return(void *memory) {
    for (struct block *block = self->scratch; block; block = block->next) {
        if (block->memory == memory) block->taken = false;
    }
}
