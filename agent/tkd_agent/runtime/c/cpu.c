/* The back end for CPUs. The kernels are TVM's machine code, linked into the library. */
#include <stdlib.h>
#include <string.h>

#include "dlpack.h"
#include "instructions.h"
#include "pool.h"
#include "runtime.h"

struct instance {
    struct pool *pool;
    char *arena;
    void **addresses; /* of each buffer; an input's may be the caller's own */
};

/* The pool for the kernel that this thread is in. It is NULL for a tiny kernel, and inside a parallel loop. */
static _Thread_local struct pool *helpers;

static int launch_loop(loop_body body, void *data, int wanted_pieces) {
    (void)wanted_pieces;
    struct pool *pool = helpers;
    helpers = NULL;
    bool done = pool_share(pool, body, data);
    helpers = pool;
    return done ? 0 : -1;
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
static int call_kernel(struct instance *instance, const struct call *call) {
    int count = call->argument_count, types[count], result_type;
    struct dl_tensor tensors[count];
    struct ffi_value values[count], result = {0, 0, NULL};
    void *pointers[count];
    for (int n = 0; n < count; n++) {
        const struct argument *argument = &call->arguments[n];
        tensors[n] = (struct dl_tensor){
            .data = instance->addresses[argument->buffer],
            .device_type = DLPACK_CPU,
            .rank = argument->rank,
            .shape = argument->shape,
        };
        values[n] = (struct ffi_value){TENSOR_POINTER, 0, &tensors[n]};
        pointers[n] = call->is_copy ? tensors[n].data : &tensors[n];
        types[n] = TENSOR_POINTER;
    }
    helpers = call->tiny ? NULL : instance->pool;
    if (call->is_copy) return ((int (*)(void **))call->function)(pointers);
    if (network.convention == TVM_FFI) return ((ffi_function)call->function)(NULL, values, count, &result);
    return ((packed_function)call->function)(pointers, types, count, &result, &result_type, NULL);
}

static int compute(struct instance *instance, double *marks) {
    mark(marks, 0);
    for (int n = 0; n < network.call_count; n++) {
        if (call_kernel(instance, &network.calls[n]) != 0) {
            return fail(TKD_NO_MEMORY, "there is not enough memory for a kernel's temporary tensors");
        }
        mark(marks, n + 1);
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

static int time_runs(struct instance *instance, const void *const *inputs, int repeats, double *seconds) {
    if (inputs) take_inputs(instance, inputs);
    pool_begin(instance->pool);
    if (network.call_count > 0 && !network.calls[0].tiny) pool_rouse(instance->pool);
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
