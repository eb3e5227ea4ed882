/* A kernel has no threads of its own: it hands its parallel loop back to this file. A kernel alone has that loop shared
 * out. In a chain, the bands are shared out instead, and a thread runs just the slices of the loop that its band needs.
 */
#include "kernels.h"

#include <stdatomic.h>
#include <string.h>

#include "dlpack.h"

/* What to do with the loops of the kernel that this thread is in. */
static _Thread_local struct loops {
    struct pool *helpers;  /* NULL for a tiny kernel, in a chain, and inside a parallel loop */
    const int *iterations; /* of the loops that are still to come */
    int slices;            /* in a chain; then only those in `wanted` are run */
    struct window wanted;
} loops;

static int launch_loop(loop_body body, void *data, int wanted_pieces) {
    (void)wanted_pieces;
    struct loops outer = loops;
    loops = (struct loops){0};
    int failed = 0, iterations = outer.iterations && *outer.iterations ? *outer.iterations++ : 0;
    for (int n = outer.wanted.first; n < outer.wanted.end; n++) failed |= body(n, &(struct pieces){NULL, outer.slices}, data);
    if (!outer.slices) failed = !pool_share(outer.helpers, body, data, iterations);
    loops = outer;
    return failed ? -1 : 0;
}

static void *take_workspace(int device_type, int device_id, uint64_t bytes, int code, int bits) {
    (void)device_type, (void)device_id, (void)code, (void)bits;
    return scratch_take(bytes);
}

static int return_workspace(int device_type, int device_id, void *memory) {
    (void)device_type, (void)device_id;
    scratch_return(memory);
    return 0;
}

/* The kernels call out through these three pointers, and through nothing else of TVM's. */
int (*__TVMBackendParallelLaunch)(loop_body, void *, int) = launch_loop;
void *(*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = take_workspace;
int (*__TVMBackendFreeWorkspace)(int, int, void *) = return_workspace;

/* Kernels are compiled with no checks, so none asks for a tensor's element type. */
static bool call_kernel(const struct call *call, void *const *addresses, void *const *windows, struct loops how) {
    int count = call->argument_count, types[count], result_type, status;
    struct dl_tensor tensors[count];
    struct ffi_value values[count], result = {0, 0, NULL};
    void *pointers[count];
    for (int n = 0; n < count; n++) {
        const struct argument *argument = &call->arguments[n];
        tensors[n] = (struct dl_tensor){
            .data = argument->buffer < 0 ? windows[argument->link] : addresses[argument->buffer],
            .device_type = DLPACK_CPU,
            .rank = argument->rank,
            .shape = argument->shape,
        };
        values[n] = (struct ffi_value){TENSOR_POINTER, 0, &tensors[n]};
        pointers[n] = call->is_copy ? tensors[n].data : &tensors[n];
        types[n] = TENSOR_POINTER;
    }
    loops = how;
    if (call->is_copy) {
        status = ((int (*)(void **))call->function)(pointers);
    } else if (network.convention == TVM_FFI) {
        status = ((ffi_function)call->function)(NULL, values, count, &result);
    } else {
        status = ((packed_function)call->function)(pointers, types, count, &result, &result_type, NULL);
    }
    loops = (struct loops){0};
    return status == 0;
}

bool run_kernel(struct pool *pool, const struct call *call, void *const *addresses) {
    return call_kernel(call, addresses, NULL, (struct loops){.helpers = call->tiny ? NULL : pool, .iterations = call->loops});
}

/* One run of a chain. */
struct run {
    const struct call *calls;
    void *const *addresses;
    uint64_t first_band;       /* the bands of all runs are numbered through, with a gap after each run */
    _Atomic int64_t *spent;    /* nanoseconds in each link, or NULL */
};

static bool run_band(const struct run *run, int band, char *scratch) {
    static _Thread_local uint64_t last_band; /* whose windows are still in this thread's scratch memory */
    const struct chain *chain = run->calls->chain;
    bool follows = last_band + 1 == run->first_band + (uint64_t)band, done = true;
    void *windows[chain->length];
    for (int n = 0; n < chain->length; n++) {
        const struct link *link = &chain->links[n];
        struct window wanted = link->windows[band];
        int64_t start = run->spent ? nanoseconds_now() : 0;
        char *window = scratch + link->offset;
        /* The kernels address the whole tensor, so they are told where that would begin. */
        windows[n] = (void *)((uintptr_t)window - (size_t)wanted.first * link->slice_bytes);
        if (follows && link->windows[band - 1].end > wanted.first) {
            struct window held = link->windows[band - 1];
            size_t dropped = (size_t)(wanted.first - held.first), kept = (size_t)(held.end - wanted.first);
            memmove(window, window + dropped * link->slice_bytes, kept * link->slice_bytes);
            wanted.first = held.end;
        }
        done &= call_kernel(&run->calls[n], run->addresses, windows, (struct loops){.slices = link->slices, .wanted = wanted});
        if (run->spent) run->spent[n] += nanoseconds_now() - start;
    }
    last_band = run->first_band + (uint64_t)band;
    return done;
}

static int run_bands(int piece, struct pieces *pieces, void *data) {
    const struct run *run = data;
    const struct chain *chain = run->calls->chain;
    char *scratch = scratch_take(chain->links[chain->length - 1].offset); /* the same memory for each piece */
    bool done = scratch != NULL;
    int end = chain->bands * (piece + 1) / pieces->count;
    for (int band = chain->bands * piece / pieces->count; done && band < end; band++) done = run_band(run, band, scratch);
    scratch_return(scratch);
    return done ? 0 : -1;
}

bool run_chain(struct pool *pool, const struct call *first, void *const *addresses, double *shares) {
    static _Atomic uint64_t numbered = 2;
    const struct chain *chain = first->chain;
    _Atomic int64_t spent[chain->length];
    for (int n = 0; n < chain->length; n++) atomic_init(&spent[n], 0);
    struct run run = {first, addresses, atomic_fetch_add(&numbered, (uint64_t)chain->bands + 1), shares ? spent : NULL};
    bool done = pool_share(pool, run_bands, &run, chain->bands);
    double total = 1;
    for (int n = 0; shares && n < chain->length; n++) total += (double)spent[n];
    for (int n = 0; shares && n < chain->length; n++) shares[n] = (double)spent[n] / total;
    return done;
}
