/* The back end for CUDA, through the driver alone. The library holds the compiled kernels. */
#include <stdlib.h>

#include "cuda_api.h"
#include "dlpack.h"
#include "runtime.h"

static struct {
    CUDA_FUNCTIONS(DECLARE)
    CUDA_GRAPH_FUNCTIONS(DECLARE)
} api;

/* What instances share. The context is the one that the program's other CUDA code has, and it lasts as long. */
static CUdevice device;
static bool has_graphs;
static CUcontext context;
static CUmodule *modules;
static CUfunction *functions; /* by call */
static CUdeviceptr weights;   /* all of them, each at its buffer's offset */

struct instance {
    CUstream stream;
    CUevent start, end;
    CUdeviceptr arena;
    CUgraphExec graph;         /* all the launches as one, or NULL */
    void *mapped;              /* the host's memory in which a Jetson's kernels read the streamed inputs, or NULL */
    CUdeviceptr mapped_inputs; /* the same memory, as those kernels address it */
};

static const char *explain(CUresult code) {
    const char *text = NULL;
    api.cuGetErrorString(code, &text);
    return text ? text : "an unknown error";
}

static int check(CUresult code, const char *action) {
    if (code == 0) return TKD_OK;
    if (code == CUDA_ERROR_NO_BINARY_FOR_GPU || code == CUDA_ERROR_INVALID_IMAGE || code == CUDA_ERROR_INVALID_SOURCE) {
        return fail(TKD_WRONG_PROCESSOR, "the kernels are for another GPU or a later driver: %s", explain(code));
    }
    int status = code == CUDA_ERROR_OUT_OF_MEMORY ? TKD_NO_MEMORY : TKD_DEVICE_FAILED;
    return fail(status, "CUDA could not %s: %s (error %d)", action, explain(code), (int)code);
}

static int64_t attribute(CUdevice_attribute which) {
    int value = 0;
    api.cuDeviceGetAttribute(&value, which, device);
    return value;
}

/* The context is current only inside a call of ours, so the calling thread keeps whichever it had. */
static int enter(void) { return check(api.cuCtxPushCurrent_v2(context), "enter its context"); }

static int leave(int status) {
    CUcontext ours;
    api.cuCtxPopCurrent_v2(&ours);
    return status;
}

static int open_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (library == NULL) return fail(TKD_NO_DEVICE, "there is no libcuda.so.1; install NVIDIA's driver, or JetPack");
    CUDA_FUNCTIONS(RESOLVE)
    bool has_all = true;
    CUDA_GRAPH_FUNCTIONS(RESOLVE_IF_THERE)
    has_graphs = has_all;
    CUresult code = api.cuInit(0);
    if (code == 0) code = api.cuDeviceGet(&device, 0);
    if (code != 0) {
        return fail(TKD_NO_DEVICE, "CUDA finds no device (%s); install NVIDIA's driver, and join the group video",
                    explain(code));
    }
    return check(api.cuDevicePrimaryCtxRetain(&context, device), "make a context");
}

/* The driver works out a kernel's largest block from the registers that the compiler gave it. */
static int find_function(const struct call *call, CUfunction *function) {
    int most = 0, registers = 0, threads = (int)(call->block[0] * call->block[1] * call->block[2]);
    const char *action = "read a kernel's limits";
    TRY(check(api.cuModuleGetFunction(function, modules[call->module], call->kernel), "find a kernel"));
    TRY(check(api.cuFuncGetAttribute(&most, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, *function), action));
    TRY(check(api.cuFuncGetAttribute(&registers, CU_FUNC_ATTRIBUTE_NUM_REGS, *function), action));
    if (threads <= most) return TKD_OK;
    return fail(TKD_DEVICE_FAILED, "a kernel has %d threads of %d registers in a block, and the GPU has room for %d",
                threads, registers, most);
}

static int upload(void) {
    for (int n = 0; n < network.module_count; n++) {
        TRY(check(api.cuModuleLoadData(&modules[n], network.modules[n].code), "load the kernels"));
    }
    for (int n = 0; n < network.call_count; n++) TRY(find_function(&network.calls[n], &functions[n]));
    TRY(check(api.cuMemAlloc_v2(&weights, network.weight_bytes + 1), "allocate the weights"));
    for (int n = 0; n < network.buffer_count; n++) {
        const struct buffer *buffer = &network.buffers[n];
        if (buffer->weights == NULL) continue;
        TRY(check(api.cuMemcpyHtoD_v2(weights + buffer->offset, buffer->weights, buffer->bytes), "copy the weights"));
    }
    return TKD_OK;
}

static int load(void) {
    if (context == NULL) TRY(open_driver());
    modules = calloc((size_t)network.module_count + 1, sizeof *modules);
    functions = calloc((size_t)network.call_count + 1, sizeof *functions);
    if (modules == NULL || functions == NULL) return out_of_memory();
    TRY(enter());
    return leave(upload());
}

static void unload(void) {
    if (modules && api.cuCtxPushCurrent_v2(context) == 0) {
        if (weights) api.cuMemFree_v2(weights);
        for (int n = 0; n < network.module_count; n++) {
            if (modules[n]) api.cuModuleUnload(modules[n]);
        }
        leave(TKD_OK);
    }
    free(modules);
    free(functions);
    modules = NULL, functions = NULL, weights = 0;
}

static CUdeviceptr address_of(const struct instance *instance, int number) {
    const struct buffer *buffer = &network.buffers[number];
    if (buffer->is_streamed && instance->mapped) return instance->mapped_inputs + buffer->offset;
    return (buffer->weights ? weights : instance->arena) + buffer->offset;
}

static int launch(const struct instance *instance, int number, CUstream stream) {
    const struct call *call = &network.calls[number];
    uint64_t values[call->argument_count]; /* a narrower number is the first bytes of its value */
    void *places[call->argument_count];
    for (int n = 0; n < call->argument_count; n++) {
        const struct argument *argument = &call->arguments[n];
        values[n] = argument->buffer < 0 ? (uint64_t)argument->number : address_of(instance, argument->buffer);
        places[n] = &values[n];
    }
    const unsigned *grid = call->grid, *block = call->block;
    return check(api.cuLaunchKernel(functions[number], grid[0], grid[1], grid[2], block[0], block[1], block[2], 0,
                                    stream, places, NULL),
                 "launch a kernel");
}

/* A Jetson's GPU shares the host's memory, so an input needs no second copy. That memory is not cached, which costs
 * nothing only where a kernel reads each element once. The inputs lie at the start of the arena. */
static int map_inputs(struct instance *instance) {
    size_t bytes = 0;
    for (int n = 0; n < network.buffer_count; n++) {
        if (network.buffers[n].is_streamed) bytes = network.buffers[n].offset + network.buffers[n].bytes;
    }
    if (bytes == 0 || !attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)) return TKD_OK;
    TRY(check(api.cuMemHostAlloc(&instance->mapped, bytes, CU_MEMHOSTALLOC_DEVICEMAP), "allocate the inputs"));
    return check(api.cuMemHostGetDevicePointer_v2(&instance->mapped_inputs, instance->mapped, 0), "map the inputs");
}

/* It captures on a stream that waits for no other, so the program's other threads may go on using CUDA. If that
 * fails, the instance launches its kernels one by one. */
static void record_graph(struct instance *instance) {
    CUstream stream;
    CUgraph graph = NULL;
    if (api.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) != 0) return;
    if (api.cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL) == 0) {
        int status = TKD_OK;
        for (int n = 0; n < network.call_count && status == TKD_OK; n++) status = launch(instance, n, stream);
        bool is_whole = api.cuStreamEndCapture(stream, &graph) == 0 && status == TKD_OK;
        if (!is_whole || api.cuGraphInstantiate(&instance->graph, graph, NULL, NULL, 0) != 0) instance->graph = NULL;
        if (graph) api.cuGraphDestroy(graph);
    }
    api.cuStreamDestroy_v2(stream);
}

static int prepare(struct instance *instance) {
    TRY(check(api.cuStreamCreate(&instance->stream, 0), "make a stream"));
    TRY(check(api.cuEventCreate(&instance->start, 0), "make an event"));
    TRY(check(api.cuEventCreate(&instance->end, 0), "make an event"));
    TRY(check(api.cuMemAlloc_v2(&instance->arena, network.arena_bytes + 1), "allocate the activations"));
    if (network.is_trial) return TKD_OK;
    TRY(map_inputs(instance));
    if (has_graphs && network.call_count > 1) record_graph(instance);
    return TKD_OK;
}

static int open_instance(struct instance **opened, int threads) {
    (void)threads;
    if ((*opened = calloc(1, sizeof **opened)) == NULL) return out_of_memory();
    TRY(enter());
    return leave(prepare(*opened));
}

static void close_instance(struct instance *instance) {
    if (api.cuCtxPushCurrent_v2(context) == 0) {
        if (instance->graph) api.cuGraphExecDestroy(instance->graph);
        if (instance->mapped) api.cuMemFreeHost(instance->mapped);
        if (instance->arena) api.cuMemFree_v2(instance->arena);
        if (instance->start) api.cuEventDestroy_v2(instance->start);
        if (instance->end) api.cuEventDestroy_v2(instance->end);
        if (instance->stream) api.cuStreamDestroy_v2(instance->stream);
        leave(TKD_OK);
    }
    free(instance);
}

/* The driver tells the host's addresses from the device's, so a TVM that has CUDA may pass its own tensors. */
static int write_inputs(struct instance *instance, const void *const *inputs) {
    for (int n = 0; n < network.input_count; n++) {
        CUdeviceptr to = address_of(instance, network.input_buffers[n]), from = (uintptr_t)inputs[n];
        TRY(check(api.cuMemcpyAsync(to, from, network.inputs[n].bytes, instance->stream), "copy an input"));
    }
    return TKD_OK;
}

static int mark_when_idle(struct instance *instance, double *marks, int number) {
    if (marks) TRY(check(api.cuStreamSynchronize(instance->stream), "run the kernels"));
    mark(marks, number);
    return TKD_OK;
}

static int launch_all(struct instance *instance, double *marks) {
    if (instance->graph && !marks) return check(api.cuGraphLaunch(instance->graph, instance->stream), "run the kernels");
    TRY(mark_when_idle(instance, marks, 0));
    for (int number = 0; number < network.call_count; number++) {
        TRY(launch(instance, number, instance->stream));
        TRY(mark_when_idle(instance, marks, number + 1));
    }
    return TKD_OK;
}

static int enqueue_run(struct instance *instance, const void *const *inputs, void *const *outputs, double *marks) {
    TRY(write_inputs(instance, inputs));
    TRY(launch_all(instance, marks));
    for (int n = 0; n < network.output_count; n++) {
        CUdeviceptr to = (uintptr_t)outputs[n], from = address_of(instance, network.output_buffers[n]);
        TRY(check(api.cuMemcpyAsync(to, from, network.outputs[n].bytes, instance->stream), "run the kernels"));
    }
    return TKD_OK;
}

/* It waits after a failure too, so that the driver is not left holding the caller's memory. */
static int finish(struct instance *instance, int status) {
    CUresult code = api.cuStreamSynchronize(instance->stream);
    return status == TKD_OK ? check(code, "run the kernels") : status;
}

static int run(struct instance *instance, const void *const *inputs, void *const *outputs, double *marks) {
    TRY(enter());
    return leave(finish(instance, enqueue_run(instance, inputs, outputs, marks)));
}

static int enqueue_timed(struct instance *instance, const void *const *inputs, int repeats) {
    if (inputs) TRY(write_inputs(instance, inputs));
    TRY(check(api.cuEventRecord(instance->start, instance->stream), "read its clock"));
    for (int n = 0; n < repeats; n++) TRY(launch_all(instance, NULL));
    return check(api.cuEventRecord(instance->end, instance->stream), "read its clock");
}

static int time_runs(struct instance *instance, const void *const *inputs, int repeats, double *seconds) {
    float ms = 0;
    TRY(enter());
    int status = finish(instance, enqueue_timed(instance, inputs, repeats));
    if (status == TKD_OK) status = check(api.cuEventElapsedTime(&ms, instance->start, instance->end), "read its clock");
    *seconds = ms * 1e-3;
    return leave(status);
}

static int describe(struct limits *limits) {
    int64_t architecture = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                           attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    *limits = (struct limits){
        .architecture = architecture,
        .multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
        .warp = attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE),
        .max_threads = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
        .shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK),
        .block_registers = attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK),
        .resident_threads = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
        .resident_shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
        .resident_registers = attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR),
        .has_half = architecture >= 53,
    };
    return check(api.cuDeviceGetName(limits->name, sizeof limits->name - 1, device), "read the device's name");
}

const struct backend backend = {
    .load = load,
    .unload = unload,
    .open = open_instance,
    .close = close_instance,
    .run = run,
    .time = time_runs,
    .describe = describe,
    .dlpack_device = DLPACK_CUDA,
};
