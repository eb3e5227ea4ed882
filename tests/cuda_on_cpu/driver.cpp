// An EMULATION of a Jetson TX2's CUDA 10.2, as libcuda.so.1 and libnvrtc.so. It compiles the CUDA text with g++ and
// runs it on the CPU, each thread as a fibre. So it checks the text's numbers and the calls to the driver, which it
// defines against NVIDIA's own cuda.h. It says nothing of speed, nor of the PTX for half precision.
#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <fstream>
#include <functional>
#include <iterator>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

struct Index {
    unsigned x, y, z;
};
struct CUctx_st {};
struct CUgraph_st {
    std::vector<std::function<void()>> launches;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st {
    CUgraph captured = nullptr;
};
struct CUevent_st {
    std::chrono::steady_clock::time_point time;
};
struct CUfunc_st {
    CUmod_st *module;
    void *code;
};
struct CUmod_st {
    int file;
    void *library;
    std::map<std::string, CUfunc_st> functions;
};
struct CUlinkState_st {
    std::string text, image;
};

namespace {
constexpr size_t MOST_ARGUMENTS = 24, STACK_BYTES = 1 << 20;
constexpr int BLOCK_REGISTERS = 32768;

CUctx_st primary;
thread_local std::vector<CUcontext> contexts;
#define NEEDS_CONTEXT \
    if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT

struct Fibre {
    ucontext_t context;
    bool done;
};
std::mutex launching;
ucontext_t scheduler;
Fibre *running;
void *kernel;
uint64_t arguments[MOST_ARGUMENTS];

// Every argument is a pointer or a whole number, and a function ignores those beyond its own.
template <size_t... N> void call(std::index_sequence<N...>) {
    reinterpret_cast<void (*)(decltype(N)...)>(kernel)(arguments[N]...);
}

void run_thread() {
    call(std::make_index_sequence<MOST_ARGUMENTS>());
    running->done = true;
}

void barrier() { swapcontext(&running->context, &scheduler); }

void run_block(Index block, Index *thread, bool has_barriers) {
    if (!has_barriers) { // it then needs no fibres, which are slow
        for (unsigned n = 0; n < block.x * block.y * block.z; n++) {
            *thread = {n % block.x, n / block.x % block.y, n / block.x / block.y};
            call(std::make_index_sequence<MOST_ARGUMENTS>());
        }
        return;
    }
    static char *stacks = static_cast<char *>(
        mmap(nullptr, 1024 * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    std::vector<Fibre> fibres(block.x * block.y * block.z);
    for (size_t n = 0; n < fibres.size(); n++) {
        getcontext(&fibres[n].context);
        fibres[n].context.uc_stack = {stacks + n * STACK_BYTES, 0, STACK_BYTES};
        fibres[n].context.uc_link = &scheduler;
        makecontext(&fibres[n].context, run_thread, 0);
    }
    for (size_t left = fibres.size(); left;) {
        for (unsigned n = 0; n < fibres.size(); n++) {
            if (fibres[n].done) continue;
            running = &fibres[n];
            *thread = {n % block.x, n / block.x % block.y, n / block.x / block.y};
            swapcontext(&scheduler, &running->context);
            left -= running->done;
        }
    }
}

// The tests read what was asked of the driver from this file.
void note(const char *call) {
    if (getenv("EMULATED_CALLS")) std::ofstream(getenv("EMULATED_CALLS"), std::ios::app) << call << '\n';
}

int registers() { return getenv("EMULATED_REGISTERS") ? atoi(getenv("EMULATED_REGISTERS")) : 32; }
} // namespace

extern "C" {
// NVRTC's "PTX" is the text itself.
int nvrtcVersion(int *major, int *minor) { return *major = 10, *minor = 2, 0; }
const char *nvrtcGetErrorString(int) { return "failed"; }
int nvrtcCreateProgram(std::string **program, const char *text, ...) { return *program = new std::string(text), 0; }
int nvrtcCompileProgram(std::string *, int, const char **options) { return !strstr(options[0], "compute_62"); }
int nvrtcGetProgramLogSize(std::string *, size_t *bytes) { return *bytes = 1, 0; }
int nvrtcGetProgramLog(std::string *, char *log) { return *log = 0, 0; }
int nvrtcGetPTXSize(std::string *program, size_t *bytes) { return *bytes = program->size() + 1, 0; }
int nvrtcGetPTX(std::string *program, char *text) { return strcpy(text, program->c_str()), 0; }
int nvrtcDestroyProgram(std::string **program) { return delete *program, 0; }
}

CUresult cuLinkCreate(unsigned, CUjit_option *, void **, CUlinkState *linker) {
    NEEDS_CONTEXT;
    return *linker = new CUlinkState_st, CUDA_SUCCESS;
}

CUresult cuLinkAddData(CUlinkState linker, CUjitInputType type, void *text, size_t, const char *, unsigned,
                       CUjit_option *, void **) {
    linker->text = static_cast<char *>(text);
    return type == CU_JIT_INPUT_PTX ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// An image is its size, and then a shared library. A vector that is not aligned traps, as it would on a GPU.
CUresult cuLinkComplete(CUlinkState linker, void **image, size_t *bytes) {
    int file = memfd_create("kernels", 0);
    std::string path = "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file);
    FILE *compiler = popen(("g++ -xc++ -std=c++17 -O1 -march=native -ffp-contract=off -w -shared -fPIC -fno-strict-aliasing -fno-gnu-unique "
                            "-fsanitize=alignment -fsanitize-undefined-trap-on-error -Wl,-Bsymbolic "
                            "-include " DEVICE_HEADER " - -o " + path).c_str(), "w");
    fputs(linker->text.c_str(), compiler);
    if (linker->text.find("barrier(CLK") != std::string::npos) fputs("\nint has_barriers;", compiler);
    int status = pclose(compiler);
    std::ifstream built(path, std::ios::binary);
    std::string library(std::istreambuf_iterator<char>(built), {});
    close(file);
    size_t size = library.size();
    linker->image = std::string(reinterpret_cast<char *>(&size), sizeof size) + library;
    *image = linker->image.data();
    *bytes = linker->image.size();
    return status == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_PTX;
}

CUresult cuLinkDestroy(CUlinkState linker) { return delete linker, CUDA_SUCCESS; }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    NEEDS_CONTEXT;
    if (memcmp(static_cast<const char *>(image) + sizeof(size_t), "\177ELF", 4)) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    size_t size = *static_cast<const size_t *>(image);
    int file = memfd_create("kernels", 0);
    if (write(file, static_cast<const char *>(image) + sizeof size, size) < 0) return CUDA_ERROR_OUT_OF_MEMORY;
    *module = new CUmod_st{file, dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW), {}};
    return (*module)->library ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = &(module->functions[name] = {module, dlsym(module->library, name)});
    return (*function)->code ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuModuleUnload(CUmodule module) {
    NEEDS_CONTEXT;
    dlclose(module->library);
    close(module->file);
    return delete module, CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction) {
    *value = which == CU_FUNC_ATTRIBUTE_NUM_REGS ? registers() : BLOCK_REGISTERS / registers();
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
                        unsigned threads_z, unsigned, CUstream stream, void **given, void **) {
    NEEDS_CONTEXT;
    if (threads_x * threads_y * threads_z > 1024 || threads_z > 64 || y > 65535) return CUDA_ERROR_INVALID_VALUE;
    // The driver would know the count from the kernel. TKD's values lie side by side, so the places end with them.
    std::vector<uint64_t> values;
    for (size_t n = 0; n < MOST_ARGUMENTS && given[n] == static_cast<uint64_t *>(given[0]) + n; n++) {
        values.push_back(*static_cast<uint64_t *>(given[n]));
    }
    auto run = [=] {
        std::lock_guard<std::mutex> lock(launching);
        void *library = function->module->library;
        kernel = function->code;
        std::copy(values.begin(), values.end(), arguments);
        *static_cast<void (**)()>(dlsym(library, "__syncthreads")) = barrier;
        auto *block = static_cast<Index *>(dlsym(library, "blockIdx"));
        auto *thread = static_cast<Index *>(dlsym(library, "threadIdx"));
        for (unsigned n = 0; n < x * y * z; n++) {
            *block = {n % x, n / x % y, n / x / y};
            run_block({threads_x, threads_y, threads_z}, thread, dlsym(library, "has_barriers"));
        }
    };
    if (stream->captured) return stream->captured->launches.push_back(run), CUDA_SUCCESS;
    return note("kernel"), run(), CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    if (getenv("EMULATED_NO_GRAPHS")) return CUDA_ERROR_NOT_SUPPORTED;
    return stream->captured = new CUgraph_st, CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    return *graph = std::exchange(stream->captured, nullptr), CUDA_SUCCESS;
}

#undef cuGraphInstantiate // to a version that CUDA 10.2 lacks
extern "C" CUresult cuGraphInstantiate(CUgraphExec *made, CUgraph graph, CUgraphNode *, char *, size_t) {
    NEEDS_CONTEXT;
    return *made = new CUgraphExec_st{*graph}, CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream) {
    NEEDS_CONTEXT;
    for (auto &run : graph->launches) run();
    return note("graph"), CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return delete graph, CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int *version) { return *version = 10020, CUDA_SUCCESS; }
CUresult cuInit(unsigned) { return getenv("EMULATED_NO_DEVICE") ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char **text) { return *text = "an emulated error", CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int) { return *device = 0, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int, CUdevice) { return strcpy(name, "an emulated TX2"), CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
    static const std::map<CUdevice_attribute, int> tx2 = {
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 6},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 2},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 2},
        {CU_DEVICE_ATTRIBUTE_INTEGRATED, 1},
        {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
        {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10},
        {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, BLOCK_REGISTERS},
        {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 64 << 10},
        {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 64 << 10},
    };
    return *value = tx2.at(which), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) { return *context = &primary, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return contexts = {context}, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back(context), CUDA_SUCCESS; }

CUresult cuCtxPopCurrent(CUcontext *context) {
    NEEDS_CONTEXT;
    return *context = contexts.back(), contexts.pop_back(), CUDA_SUCCESS;
}

// Fresh memory is full of NaNs, so that a kernel which reads what nothing wrote shows.
CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    NEEDS_CONTEXT;
    if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
    *address = reinterpret_cast<CUdeviceptr>(memset(aligned_alloc(256, (bytes + 255) / 256 * 256), 0xff, bytes));
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    NEEDS_CONTEXT;
    return free(reinterpret_cast<void *>(address)), CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned flags) {
    if (!(flags & CU_MEMHOSTALLOC_DEVICEMAP)) return CUDA_ERROR_INVALID_VALUE;
    return note("mapped"), cuMemAlloc(reinterpret_cast<CUdeviceptr *>(address), bytes);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *host, unsigned) {
    return *address = reinterpret_cast<CUdeviceptr>(host), CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address) { return cuMemFree(reinterpret_cast<CUdeviceptr>(address)); }

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
    NEEDS_CONTEXT;
    return memcpy(reinterpret_cast<void *>(to), from, bytes), CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
    return cuMemcpyHtoD(to, reinterpret_cast<void *>(from), bytes);
}

CUresult cuStreamCreate(CUstream *stream, unsigned) {
    NEEDS_CONTEXT;
    return *stream = new CUstream_st, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamDestroy(CUstream stream) { return delete stream, CUDA_SUCCESS; }
CUresult cuEventCreate(CUevent *event, unsigned) { return *event = new CUevent_st, CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream) { return event->time = std::chrono::steady_clock::now(), CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }

CUresult cuEventElapsedTime(float *ms, CUevent start, CUevent end) {
    return *ms = std::chrono::duration<float, std::milli>(end->time - start->time).count(), CUDA_SUCCESS;
}
