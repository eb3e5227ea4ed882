/* The back end for CPUs. The kernels are TVM's machine code, linked into the library. */
#include <stdlib.h>
#include <string.h>

#include "instructions.h"
#include "kernels.h"

struct instance {
    struct pool *pool;
    char *arena;
    void **addresses; /* of each buffer; an input's may be the caller's own */
};

/* A chain's kernels take turns, so its time is divided among them as its threads' time was. */
static void mark_chain(double *marks, int length, const double *shares) {
    mark(marks, length);
    double seconds = marks[length] - marks[0];
    for (int n = 1; n < length; n++) marks[n] = marks[n - 1] + seconds * shares[n - 1];
}

static int compute(struct instance *instance, double *marks) {
    mark(marks, 0);
    for (int n = 0; n < network.call_count;) {
        const struct call *call = &network.calls[n];
        int length = call->chain ? call->chain->length : 1;
        double shares[length];
        bool done = call->chain ? run_chain(instance->pool, call, instance->addresses, marks ? shares : NULL)
                                : run_kernel(instance->pool, call, instance->addresses);
        if (!done) return fail(TKD_NO_MEMORY, "there is not enough memory for a kernel's temporary tensors");
        if (marks) mark_chain(marks + n, length, shares);
        n += length;
    }
    return TKD_OK;
}

/* No kernel writes to an input, so one that is aligned enough is read where it lies. */
static void take_inputs(struct instance *instance, const void *const *inputs) {
    for (int n = 0; n < network.input_count; n++) {
        int buffer = network.input_buffers[n];
        bool is_output = false; /* then copying one output out could overwrite another */
        for (int m = 0; m < network.output_count; m++) is_output |= network.output_buffers[m] == buffer;
        bool is_aligned = (uintptr_t)inputs[n] % ALIGNMENT == 0 || !network.buffers[buffer].needs_alignment;
        if (is_aligned && !is_output) {
            instance->addresses[buffer] = (void *)inputs[n];
        } else {
            char *own = instance->arena + network.buffers[buffer].offset;
            instance->addresses[buffer] = memcpy(own, inputs[n], network.inputs[n].bytes);
        }
    }
}

static int run(struct instance *instance, const void *const *inputs, void *const *outputs, double *marks) {
    take_inputs(instance, inputs);
    pool_begin(instance->pool);
    TRY(compute(instance, marks));
    for (int n = 0; n < network.output_count; n++) {
        memcpy(outputs[n], instance->addresses[network.output_buffers[n]], network.outputs[n].bytes);
    }
    return TKD_OK;
}

/* In a network, each core has just written its own rows of a kernel's input, and the others must fetch them from it. */
static int rewrite_activations(int piece, struct pieces *pieces, void *addresses) {
    for (int n = 0; n < network.input_count; n++) {
        int buffer = network.input_buffers[n];
        volatile char *memory = ((char **)addresses)[buffer];
        size_t lines = network.buffers[buffer].is_constant ? 0 : network.inputs[n].bytes / ALIGNMENT;
        size_t end = lines * (size_t)(piece + 1) / (size_t)pieces->count;
        for (size_t line = lines * (size_t)piece / (size_t)pieces->count; line < end; line++) {
            memory[line * ALIGNMENT] = memory[line * ALIGNMENT];
        }
    }
    return 0;
}

static int time_runs(struct instance *instance, const void *const *inputs, int repeats, double *seconds) {
    if (inputs) take_inputs(instance, inputs);
    pool_begin(instance->pool);
    if (network.call_count > 0 && !network.calls[0].tiny) {
        pool_rouse(instance->pool);
        pool_share(instance->pool, rewrite_activations, instance->addresses, 0);
    }
    int64_t start = nanoseconds_now();
    for (int n = 0; n < repeats; n++) TRY(compute(instance, NULL));
    *seconds = (double)(nanoseconds_now() - start) * 1e-9;
    return TKD_OK;
}

static void rest(struct instance *instance) { pool_rest(instance->pool); }

static int open_instance(struct instance **opened, int threads) {
    struct instance *instance = *opened = calloc(1, sizeof *instance);
    if (instance == NULL) return out_of_memory();
    instance->arena = aligned_alloc(ALIGNMENT, network.arena_bytes + ALIGNMENT);
    instance->addresses = calloc((size_t)network.buffer_count + 1, sizeof(void *));
    if (instance->arena == NULL || instance->addresses == NULL) {
        return fail(TKD_NO_MEMORY, "there is not enough memory for %zu bytes of activations", network.arena_bytes);
    }
    for (int n = 0; n < network.buffer_count; n++) {
        const struct buffer *buffer = &network.buffers[n];
        instance->addresses[n] = buffer->weights ? (void *)buffer->weights : instance->arena + buffer->offset;
    }
    instance->pool = pool_start(threads);
    return instance->pool ? TKD_OK : fail(TKD_NO_MEMORY, "%d threads cannot be started; ask for fewer", threads);
}

static void close_instance(struct instance *instance) {
    pool_stop(instance->pool);
    free(instance->addresses);
    free(instance->arena);
    free(instance);
}

static int load(void) {
    const char *missing = missing_instruction(network.instructions);
    if (missing) return fail(TKD_WRONG_PROCESSOR, "this processor lacks %s, which the library may use", missing);
    return TKD_OK;
}

static void unload(void) {}

const struct backend backend = {
    .load = load,
    .unload = unload,
    .open = open_instance,
    .close = close_instance,
    .run = run,
    .time = time_runs,
    .rest = rest,
};
