/* A neural network that TKD has compiled. Link with -lmodel; it needs only the C library. */
#ifndef TKD_MODEL_H
#define TKD_MODEL_H

#include <stddef.h>
#include <stdint.h>

#ifndef TKD_STATUSES /* Every library of TKD's has the same ones, so that a program can include several headers. */
#define TKD_STATUSES
enum {
    TKD_OK = 0,
    TKD_BAD_ARGUMENT = 1,
    TKD_NO_MEMORY = 2,       /* or no more threads */
    TKD_WRONG_PROCESSOR = 3, /* it lacks an instruction that the kernels were compiled for */
    TKD_NO_DEVICE = 4,       /* there is no GPU, or no driver for it */
    TKD_DEVICE_FAILED = 5    /* the GPU's driver refused a call */
};
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* One instance of the network. Instances share their weights, and may run at the same time on different threads. */
typedef struct tkd_model tkd_model;

/* An input or an output, in row-major order. `dtype` is NumPy's name for the elements, such as "float32". */
typedef struct {
    const char *name, *dtype;
    int rank;
    const int64_t *shape;
    size_t bytes;
} tkd_tensor;

/* These describe the tensors in the ONNX model's order. `count` may be NULL. */
const tkd_tensor *tkd_inputs(int *count);
const tkd_tensor *tkd_outputs(int *count);

/* Makes an instance, and returns 0 or a status. `threads` counts the caller's own, and 0 means as many as the
 * network was tuned for. It is lowered to the number of cores that the caller may use. */
int tkd_create(tkd_model **model, int threads);

/* Runs the network, and returns 0 or a status. The buffers are the caller's, in host memory and at any alignment,
 * and an output may overlap an input. One instance serves one call at a time. */
int tkd_run(tkd_model *model, const void *const *inputs, void *const *outputs);

/* Ends the instance's threads and frees its memory. `model` may be NULL. */
void tkd_destroy(tkd_model *model);

/* Explains a status. On the thread where it arose, the text has the details, and lasts until the next failure. */
const char *tkd_error(int status);

#ifdef __cplusplus
}
#endif
#endif
