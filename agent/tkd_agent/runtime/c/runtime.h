/* What the runtime's files share with each other, and with the tables that TKD generates for a network. */
#ifndef TKD_RUNTIME_H
#define TKD_RUNTIME_H

#include <stdbool.h>

#include "model.h"

#define EXPORTED __attribute__((visibility("default")))
#define ALIGNMENT 64 /* bytes; TVM's kernels assume it of every buffer */

/* Returns the status of a call that fails. */
#define TRY(call)                              \
    do {                                       \
        int status_ = (call);                  \
        if (status_ != TKD_OK) return status_; \
    } while (0)

/* The memory of one or more tensors. It lies at `offset` among the weights, or else in an instance's arena. */
struct buffer {
    const void *weights; /* its content inside the library, or NULL */
    size_t offset, bytes;
    bool needs_alignment; /* one of TVM's kernels uses it */
    bool is_constant;     /* an input of a trial that stands for weights */
    bool is_streamed;     /* an input of which one GPU kernel reads each element about once */
};

/* A kernel's argument is a tensor in a buffer. If `buffer` is negative, then on a CPU it is the result of one link of
 * the kernel's chain, and on a GPU a number of so many bytes. */
struct argument {
    int buffer, rank;
    const int64_t *shape;
    int link, bytes;
    int64_t number;
};

/* GPU kernels as the driver takes them: OpenCL C, or a CUDA binary. A zero byte follows the code. */
struct module {
    const char *code;
};

/* One kernel of a chain. Its loop falls into slices, each of which writes the next `slice_bytes` of its result. */
struct link {
    int slices;
    size_t slice_bytes;
    size_t offset; /* of its window in a thread's scratch memory; the last link's is that memory's size */
    const struct window { int first, end; } *windows; /* the slices that each band needs */
};

/* Some neighbouring calls that run a band of rows at a time. */
struct chain {
    int length, bands;
    const struct link *links;
};

struct call {
    int argument_count;
    const struct argument *arguments;
    /* On a CPU: */
    void (*function)(void);
    bool tiny;    /* it ends before a second thread could help */
    bool is_copy; /* TKD wrote it, and not TVM: it takes its tensors' plain addresses, at any alignment */
    const int *loops;          /* the iterations of each of its parallel loops, as far as they are known, and then 0 */
    const struct chain *chain; /* that begins with it, or NULL */
    /* On a GPU: */
    int module;
    const char *kernel;
    unsigned grid[3], block[3];
};

/* How TVM's own code passes tensors to a function. It changed when Relax replaced Relay. */
enum convention { PACKED_FUNC, TVM_FFI };

struct network {
    int input_count, output_count, buffer_count, module_count, call_count;
    const tkd_tensor *inputs, *outputs;
    const int *input_buffers, *output_buffers;
    const struct buffer *buffers;
    const struct module *modules;
    const struct call *calls;
    size_t arena_bytes, weight_bytes;
    int threads; /* that it was tuned for */
    enum convention convention;
    const char *instructions; /* LLVM's names for the processor's extensions, each between commas */
    bool is_trial;            /* its kernels will be timed by the device's clock */
};

/* A GPU's limits, as its driver gives them. One that the driver does not know is 0. */
struct limits {
    char name[128];
    int64_t architecture, multiprocessors, warp, max_threads, shared_bytes, block_registers;
    int64_t resident_threads, resident_shared_bytes, resident_registers, has_half;
};

/* One kind of device. A library links one back end, which defines `struct instance`. */
struct instance;
struct backend {
    /* Prepares what instances share, before the first is opened. `unload` follows the last, or a failed `load`. */
    int (*load)(void);
    void (*unload)(void);
    /* `close` also follows a failed `open` that has set `*instance`. */
    int (*open)(struct instance **instance, int threads);
    void (*close)(struct instance *instance);
    /* With `marks`, it notes the time there once the inputs are in, and once each call has ended. */
    int (*run)(struct instance *instance, const void *const *inputs, void *const *outputs, double *marks);
    /* Gives the seconds of `repeats` runs with no copies. With no `inputs`, it takes the last ones again. */
    int (*time)(struct instance *instance, const void *const *inputs, int repeats, double *seconds);
    /* Sends an instance's threads to sleep at once, so that they disturb no other timing. It may be NULL. */
    void (*rest)(struct instance *instance);
    /* It follows `load`, and is NULL for a CPU. */
    int (*describe)(struct limits *limits);
    int dlpack_device; /* besides the host, whose memory `run` accepts; or 0 */
};

extern const struct network network;
extern const struct backend backend;

/* model.c. The generated file exports these under the library's own names. */
int model_create(tkd_model **model, int threads);
int model_run(tkd_model *model, const void *const *inputs, void *const *outputs);
void model_destroy(tkd_model *model);
const char *model_error(int status);
/* Does a run, and notes in `marks` when it began, the back end's own marks, and when it ended. */
int model_profile(tkd_model *model, const void *const *inputs, void *const *outputs, double *marks, int calls);
int model_time(tkd_model *model, const void *const *inputs, int repeats, double *seconds);
void model_rest(tkd_model *model);
int model_describe(struct limits *limits);

/* Keeps the details for `model_error`, and returns `status`. */
int fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
int out_of_memory(void);

/* Notes the time in seconds as `marks[number]`, unless `marks` is NULL. */
void mark(double *marks, int number);

#endif
