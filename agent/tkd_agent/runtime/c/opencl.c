/* The back end for OpenCL. The library holds the kernels' text, which the driver compiles when it is loaded. */
#include <stdlib.h>
#include <string.h>

#include "opencl_api.h"
#include "runtime.h"

#define MOST_FOUND 16 /* platforms, and devices of each */
#define REMEDY "install the GPU's OpenCL driver, or pocl-opencl-icd to run on the CPU"

static struct {
    OPENCL_FUNCTIONS(DECLARE)
} api;

/* What instances share. */
static cl_device_id device;
static cl_context context;
static cl_program *programs; /* by module */
static cl_mem *weights;      /* by buffer */

struct instance {
    cl_command_queue queue;
    cl_mem *memory;     /* by buffer: drivers differ on sub-buffers, so the arena's parts are allocated one by one */
    cl_kernel *kernels; /* by call, each with its arguments set */
};

static int check(int32_t code, const char *action) {
    if (code == 0) return TKD_OK;
    bool is_full = code == CL_MEM_OBJECT_ALLOCATION_FAILURE || code == CL_OUT_OF_HOST_MEMORY;
    return fail(is_full ? TKD_NO_MEMORY : TKD_DEVICE_FAILED, "OpenCL could not %s (error %d)", action, (int)code);
}

static int open_driver(void) {
    void *library = dlopen("libOpenCL.so.1", RTLD_NOW);
    if (library == NULL) library = dlopen("libOpenCL.so", RTLD_NOW); /* as Mali's and Adreno's drivers name it */
    if (library == NULL) return fail(TKD_NO_DEVICE, "there is no libOpenCL.so; " REMEDY);
    OPENCL_FUNCTIONS(RESOLVE)
    return TKD_OK;
}

/* The first GPU, or else the first device, among those with TKD_OPENCL_DEVICE in their names. */
static int choose_device(void) {
    const char *wanted = getenv("TKD_OPENCL_DEVICE");
    cl_platform_id platforms[MOST_FOUND];
    cl_device_id devices[MOST_FOUND];
    uint32_t platform_count = 0, count = 0;
    device = NULL;
    if (api.clGetPlatformIDs(MOST_FOUND, platforms, &platform_count) != 0) platform_count = 0;
    for (uint32_t p = 0; p < platform_count && p < MOST_FOUND; p++) {
        if (api.clGetDeviceIDs(platforms[p], ANY_DEVICE_TYPE, MOST_FOUND, devices, &count) != 0) continue;
        for (uint32_t n = 0; n < count && n < MOST_FOUND; n++) {
            char name[256] = "";
            uint64_t type = 0;
            api.clGetDeviceInfo(devices[n], CL_DEVICE_NAME, sizeof name - 1, name, NULL);
            api.clGetDeviceInfo(devices[n], CL_DEVICE_TYPE, sizeof type, &type, NULL);
            if (wanted && strstr(name, wanted) == NULL) continue;
            if (device == NULL || type & CL_DEVICE_TYPE_GPU) device = devices[n];
            if (type & CL_DEVICE_TYPE_GPU) return TKD_OK;
        }
    }
    if (device) return TKD_OK;
    if (wanted) return fail(TKD_NO_DEVICE, "no OpenCL device has '%s' in its name; correct TKD_OPENCL_DEVICE", wanted);
    return fail(TKD_NO_DEVICE, "OpenCL finds no device; " REMEDY);
}

/* A long text about a program or the device, which the caller frees; or NULL. */
static char *read_text(cl_program program, uint32_t what) {
    size_t bytes = 0;
    if (program) api.clGetProgramBuildInfo(program, device, what, 0, NULL, &bytes);
    if (!program) api.clGetDeviceInfo(device, what, 0, NULL, &bytes);
    char *text = calloc(bytes + 1, 1);
    if (text && program) api.clGetProgramBuildInfo(program, device, what, bytes, text, NULL);
    if (text && !program) api.clGetDeviceInfo(device, what, bytes, text, NULL);
    return text;
}

static int build_program(const char *source, cl_program *program) {
    int32_t code;
    *program = api.clCreateProgramWithSource(context, 1, &source, NULL, &code);
    TRY(check(code, "take a kernel's text"));
    code = api.clBuildProgram(*program, 1, &device, "-w", NULL, NULL); /* some drivers print their warnings */
    if (code == 0) return TKD_OK;
    char *log = read_text(*program, CL_PROGRAM_BUILD_LOG);
    const char *cause = log ? log : "";
    fail(TKD_DEVICE_FAILED, "OpenCL could not compile a kernel (error %d): %.*s", (int)code,
         (int)strcspn(cause, "\n"), cause);
    free(log);
    return TKD_DEVICE_FAILED;
}

static int allocate(const struct buffer *buffer, cl_mem *memory) {
    int32_t code;
    uint64_t flags = buffer->weights ? CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR : CL_MEM_READ_WRITE;
    *memory = api.clCreateBuffer(context, flags, buffer->bytes ? buffer->bytes : 1, (void *)buffer->weights, &code);
    return check(code, "allocate a buffer");
}

static int load(void) {
    TRY(open_driver());
    TRY(choose_device());
    int32_t code;
    context = api.clCreateContext(NULL, 1, &device, NULL, NULL, &code);
    TRY(check(code, "make a context"));
    programs = calloc((size_t)network.module_count + 1, sizeof *programs);
    weights = calloc((size_t)network.buffer_count + 1, sizeof *weights);
    if (programs == NULL || weights == NULL) return out_of_memory();
    for (int n = 0; n < network.module_count; n++) TRY(build_program(network.modules[n].code, &programs[n]));
    for (int n = 0; n < network.buffer_count; n++) {
        if (network.buffers[n].weights) TRY(allocate(&network.buffers[n], &weights[n]));
    }
    return TKD_OK;
}

static void release_buffers(cl_mem *memory) {
    for (int n = 0; memory && n < network.buffer_count; n++) {
        if (memory[n]) api.clReleaseMemObject(memory[n]);
    }
    free(memory);
}

static void unload(void) {
    release_buffers(weights);
    for (int n = 0; programs && n < network.module_count; n++) {
        if (programs[n]) api.clReleaseProgram(programs[n]);
    }
    free(programs);
    if (context) api.clReleaseContext(context);
    weights = NULL, programs = NULL, context = NULL;
}

static const cl_mem *memory_of(const struct instance *instance, int buffer) {
    return network.buffers[buffer].weights ? &weights[buffer] : &instance->memory[buffer];
}

static int prepare_call(const struct instance *instance, const struct call *call, cl_kernel *kernel) {
    int32_t code;
    *kernel = api.clCreateKernel(programs[call->module], call->kernel, &code);
    TRY(check(code, "find a kernel"));
    size_t most = 0, threads = (size_t)call->block[0] * call->block[1] * call->block[2];
    TRY(check(api.clGetKernelWorkGroupInfo(*kernel, device, CL_KERNEL_WORK_GROUP_SIZE, sizeof most, &most, NULL),
              "read a kernel's limits"));
    if (threads > most) {
        return fail(TKD_DEVICE_FAILED, "a kernel has %zu threads in a group, too many for the device; tune with "
                    "--target 'opencl -max_num_threads=%zu'", threads, most);
    }
    for (int n = 0; n < call->argument_count; n++) {
        const struct argument *argument = &call->arguments[n];
        bool is_number = argument->buffer < 0;
        const void *value = is_number ? (const void *)&argument->number : memory_of(instance, argument->buffer);
        size_t bytes = is_number ? (size_t)argument->bytes : sizeof(cl_mem);
        TRY(check(api.clSetKernelArg(*kernel, (uint32_t)n, bytes, value), "set a kernel's argument"));
    }
    return TKD_OK;
}

static int open_instance(struct instance **opened, int threads) {
    (void)threads;
    struct instance *instance = *opened = calloc(1, sizeof *instance);
    if (instance == NULL) return out_of_memory();
    instance->memory = calloc((size_t)network.buffer_count + 1, sizeof(cl_mem));
    instance->kernels = calloc((size_t)network.call_count + 1, sizeof(cl_kernel));
    if (instance->memory == NULL || instance->kernels == NULL) return out_of_memory();
    int32_t code;
    instance->queue = api.clCreateCommandQueue(context, device, network.is_trial ? CL_QUEUE_PROFILING_ENABLE : 0, &code);
    TRY(check(code, "make a queue"));
    for (int n = 0; n < network.buffer_count; n++) {
        if (network.buffers[n].weights == NULL) TRY(allocate(&network.buffers[n], &instance->memory[n]));
    }
    for (int n = 0; n < network.call_count; n++) TRY(prepare_call(instance, &network.calls[n], &instance->kernels[n]));
    return TKD_OK;
}

static void close_instance(struct instance *instance) {
    if (instance->queue) {
        api.clFinish(instance->queue);
        api.clReleaseCommandQueue(instance->queue);
    }
    for (int n = 0; instance->kernels && n < network.call_count; n++) {
        if (instance->kernels[n]) api.clReleaseKernel(instance->kernels[n]);
    }
    free(instance->kernels);
    release_buffers(instance->memory);
    free(instance);
}

/* Copies block, so that no failure leaves the driver holding the caller's memory. */
static int write_inputs(struct instance *instance, const void *const *inputs) {
    for (int n = 0; n < network.input_count; n++) {
        cl_mem memory = *memory_of(instance, network.input_buffers[n]);
        size_t bytes = network.inputs[n].bytes;
        if (bytes == 0) continue;
        TRY(check(api.clEnqueueWriteBuffer(instance->queue, memory, true, 0, bytes, inputs[n], 0, NULL, NULL),
                  "copy an input"));
    }
    return TKD_OK;
}

static int launch(struct instance *instance, int number, cl_event *event) {
    const struct call *call = &network.calls[number];
    size_t all[3], group[3];
    for (int axis = 0; axis < 3; axis++) {
        group[axis] = call->block[axis];
        all[axis] = group[axis] * call->grid[axis];
    }
    cl_kernel kernel = instance->kernels[number];
    return check(api.clEnqueueNDRangeKernel(instance->queue, kernel, 3, NULL, all, group, 0, NULL, event),
                 "launch a kernel");
}

static int run(struct instance *instance, const void *const *inputs, void *const *outputs, double *marks) {
    TRY(write_inputs(instance, inputs));
    mark(marks, 0);
    for (int n = 0; n < network.call_count; n++) {
        TRY(launch(instance, n, NULL));
        if (marks) TRY(check(api.clFinish(instance->queue), "run the kernels"));
        mark(marks, n + 1);
    }
    for (int n = 0; n < network.output_count; n++) {
        cl_mem memory = *memory_of(instance, network.output_buffers[n]);
        size_t bytes = network.outputs[n].bytes;
        if (bytes == 0) continue;
        TRY(check(api.clEnqueueReadBuffer(instance->queue, memory, true, 0, bytes, outputs[n], 0, NULL, NULL),
                  "run the kernels"));
    }
    return TKD_OK;
}

/* From the start of the first launch to the end of the last, by the device's clock. One launch has one event. */
static int time_launches(struct instance *instance, int launches, cl_event events[2], double *seconds) {
    for (int n = 0; n < launches; n++) {
        TRY(launch(instance, n % network.call_count, n == 0 ? &events[0] : n == launches - 1 ? &events[1] : NULL));
    }
    TRY(check(api.clFinish(instance->queue), "run the kernels"));
    uint64_t start = 0, end = 0;
    cl_event last = events[launches > 1];
    TRY(check(api.clGetEventProfilingInfo(events[0], CL_PROFILING_COMMAND_START, 8, &start, NULL), "read its clock"));
    TRY(check(api.clGetEventProfilingInfo(last, CL_PROFILING_COMMAND_END, 8, &end, NULL), "read its clock"));
    *seconds = (double)(end - start) * 1e-9;
    return TKD_OK;
}

static int time_runs(struct instance *instance, const void *const *inputs, int repeats, double *seconds) {
    if (inputs) TRY(write_inputs(instance, inputs));
    cl_event events[2] = {NULL, NULL};
    int status = time_launches(instance, repeats * network.call_count, events, seconds);
    for (int n = 0; n < 2; n++) {
        if (events[n]) api.clReleaseEvent(events[n]);
    }
    return status;
}

/* OpenCL tells how many threads run in step only of a kernel, so this builds an empty one. */
static int read_warp(size_t *warp) {
    cl_program program = NULL;
    int32_t code = 0;
    int status = build_program("__kernel void empty(__global int *x) { x[get_global_id(0)] = 0; }", &program);
    cl_kernel kernel = status == TKD_OK ? api.clCreateKernel(program, "empty", &code) : NULL;
    if (kernel) {
        code = api.clGetKernelWorkGroupInfo(kernel, device, CL_KERNEL_PREFERRED_WORK_GROUP_SIZE_MULTIPLE, sizeof *warp,
                                            warp, NULL);
        api.clReleaseKernel(kernel);
    }
    if (program) api.clReleaseProgram(program);
    return status == TKD_OK ? check(code, "read a kernel's limits") : status;
}

static int describe(struct limits *limits) {
    uint32_t units = 0;
    uint64_t shared_bytes = 0;
    size_t threads = 0, warp = 0;
    const char *action = "read the device's limits";
    TRY(check(api.clGetDeviceInfo(device, CL_DEVICE_MAX_COMPUTE_UNITS, sizeof units, &units, NULL), action));
    TRY(check(api.clGetDeviceInfo(device, CL_DEVICE_LOCAL_MEM_SIZE, sizeof shared_bytes, &shared_bytes, NULL), action));
    TRY(check(api.clGetDeviceInfo(device, CL_DEVICE_MAX_WORK_GROUP_SIZE, sizeof threads, &threads, NULL), action));
    TRY(read_warp(&warp));
    char *name = read_text(NULL, CL_DEVICE_NAME), *extensions = read_text(NULL, CL_DEVICE_EXTENSIONS);
    *limits = (struct limits){
        .multiprocessors = units,
        .warp = (int64_t)warp,
        .max_threads = (int64_t)threads,
        .shared_bytes = (int64_t)shared_bytes,
        .has_half = extensions && strstr(extensions, "cl_khr_fp16"),
    };
    if (name) strncat(limits->name, name, sizeof limits->name - 1);
    free(name);
    free(extensions);
    return TKD_OK;
}

const struct backend backend = {
    .load = load,
    .unload = unload,
    .open = open_instance,
    .close = close_instance,
    .run = run,
    .time = time_runs,
    .describe = describe,
};
