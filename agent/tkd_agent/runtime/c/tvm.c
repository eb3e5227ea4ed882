/* Lets plain TVM run the library. To TVM's executor, the whole network is one call of the function below. */
#include <pthread.h>
#include <stdlib.h>

#include "dlpack.h"
#include "runtime.h"

/* The first is set by a TVM that has Relay, as it loads the library. A later TVM defines the second. */
EXPORTED void (*__TVMAPISetLastError)(const char *message);
EXPORTED extern void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message) __attribute__((weak));

/* TVM gives a function no state of its own, so executors that run at the same time each borrow an instance. */
struct spare {
    tkd_model *model;
    struct spare *next;
};
static struct spare *spares;
static pthread_mutex_t lending = PTHREAD_MUTEX_INITIALIZER;

static int borrow(struct spare **spare) {
    pthread_mutex_lock(&lending);
    *spare = spares;
    if (spares) spares = spares->next;
    pthread_mutex_unlock(&lending);
    if (*spare) return TKD_OK;
    if ((*spare = calloc(1, sizeof **spare)) == NULL) return out_of_memory();
    const char *threads = getenv("TVM_NUM_THREADS");
    int status = model_create(&(*spare)->model, threads ? atoi(threads) : 0);
    if (status != TKD_OK) free(*spare);
    return status;
}

static void give_back(struct spare *spare) {
    pthread_mutex_lock(&lending);
    spare->next = spares;
    spares = spare;
    pthread_mutex_unlock(&lending);
}

/* TVM unloads the library with no notice, and the workers must not outlive their code. A GPU's instance has no such
 * threads, and at the program's exit its driver may be gone already, so it is left. */
__attribute__((destructor)) static void destroy_spares(void) {
    pthread_mutex_lock(&lending);
    for (struct spare *spare; backend.rest && (spare = spares); free(spare)) {
        spares = spare->next;
        model_destroy(spare->model);
    }
    pthread_mutex_unlock(&lending);
}

/* `tensors` are the inputs, and then the outputs. */
static int run_on(struct dl_tensor *const *tensors, int count) {
    if (count != network.input_count + network.output_count) return fail(TKD_BAD_ARGUMENT, "a tensor is missing");
    void *data[count];
    for (int n = 0; n < count; n++) {
        if (tensors[n]->device_type != DLPACK_CPU && tensors[n]->device_type != backend.dlpack_device) {
            return fail(TKD_BAD_ARGUMENT, "this library takes its tensors on tvm.cpu()");
        }
        data[n] = (char *)tensors[n]->data + tensors[n]->byte_offset;
    }
    struct spare *spare;
    TRY(borrow(&spare));
    int status = model_run(spare->model, (const void *const *)data, data + network.input_count);
    give_back(spare);
    return status;
}

EXPORTED int tkd_network(struct dl_tensor **tensors, int *types, int count, void *result, int *result_type) {
    (void)types, (void)result, (void)result_type;
    int status = run_on(tensors, count);
    if (status != TKD_OK && __TVMAPISetLastError) __TVMAPISetLastError(model_error(status));
    return status == TKD_OK ? 0 : -1;
}

EXPORTED int __tvm_ffi_tkd_network(void *context, struct ffi_value *values, int count, struct ffi_value *result) {
    (void)context, (void)result;
    struct dl_tensor *tensors[count];
    for (int n = 0; n < count; n++) {
        struct ffi_tensor_object *object = values[n].pointer;
        tensors[n] = values[n].type == TENSOR_OBJECT ? &object->tensor : values[n].pointer;
    }
    int status = run_on(tensors, count);
    if (status != TKD_OK && TVMFFIErrorSetRaisedFromCStr) {
        TVMFFIErrorSetRaisedFromCStr("RuntimeError", model_error(status));
    }
    return status == TKD_OK ? 0 : -1;
}
