/* An instance's life, whatever the device. */
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "runtime.h"

struct tkd_model {
    struct instance *instance;
};

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static int instances;

static _Thread_local int last_status;
static _Thread_local char last_details[512];

int fail(int status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(last_details, sizeof last_details, format, values);
    va_end(values);
    last_status = status;
    return status;
}

int out_of_memory(void) { return fail(TKD_NO_MEMORY, "there is not enough memory"); }

const char *model_error(int status) {
    if (status != TKD_OK && status == last_status) return last_details;
    switch (status) {
        case TKD_OK: return "no error";
        case TKD_BAD_ARGUMENT: return "an argument is null or out of range";
        case TKD_NO_MEMORY: return "there is not enough memory";
        case TKD_WRONG_PROCESSOR: return "the processor lacks an instruction that the library was compiled for";
        case TKD_NO_DEVICE: return "there is no GPU, or no driver for it";
        case TKD_DEVICE_FAILED: return "the GPU's driver refused a call";
        default: return "that is not a status of this library";
    }
}

static int retain_shared(void) {
    pthread_mutex_lock(&loading);
    int status = instances == 0 ? backend.load() : TKD_OK;
    if (status == TKD_OK) {
        instances++;
    } else {
        backend.unload();
    }
    pthread_mutex_unlock(&loading);
    return status;
}

static void release_shared(void) {
    pthread_mutex_lock(&loading);
    if (--instances == 0) backend.unload();
    pthread_mutex_unlock(&loading);
}

int model_create(tkd_model **model, int threads) {
    if (model == NULL) return fail(TKD_BAD_ARGUMENT, "the place for the instance is null");
    *model = NULL;
    if (threads < 0) return fail(TKD_BAD_ARGUMENT, "threads is %d; give 0 or more", threads);
    TRY(retain_shared());
    tkd_model *made = calloc(1, sizeof *made);
    if (made == NULL) {
        release_shared();
        return out_of_memory();
    }
    int status = backend.open(&made->instance, threads ? threads : network.threads);
    if (status == TKD_OK) {
        *model = made;
    } else {
        model_destroy(made);
    }
    return status;
}

void model_destroy(tkd_model *model) {
    if (model == NULL) return;
    if (model->instance) backend.close(model->instance);
    free(model);
    release_shared();
}

static int require_buffers(const char *role, const tkd_tensor *tensors, int count, const void *const *buffers) {
    for (int n = 0; n < count; n++) {
        if (buffers == NULL || buffers[n] == NULL) {
            return fail(TKD_BAD_ARGUMENT, "the buffer of %s '%s' is null", role, tensors[n].name);
        }
    }
    return TKD_OK;
}

void mark(double *marks, int number) {
    if (marks == NULL) return;
    struct timespec now = {0, 0};
    clock_gettime(CLOCK_MONOTONIC, &now);
    marks[number] = (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

int model_profile(tkd_model *model, const void *const *inputs, void *const *outputs, double *marks, int calls) {
    if (calls != network.call_count) return fail(TKD_BAD_ARGUMENT, "the network has %d calls", network.call_count);
    mark(marks, 0);
    TRY(backend.run(model->instance, inputs, outputs, marks + 1));
    mark(marks, network.call_count + 2);
    return TKD_OK;
}

int model_run(tkd_model *model, const void *const *inputs, void *const *outputs) {
    if (model == NULL) return fail(TKD_BAD_ARGUMENT, "the instance is null");
    TRY(require_buffers("input", network.inputs, network.input_count, inputs));
    TRY(require_buffers("output", network.outputs, network.output_count, (const void *const *)outputs));
    return backend.run(model->instance, inputs, outputs, NULL);
}

int model_time(tkd_model *model, const void *const *inputs, int repeats, double *seconds) {
    return backend.time(model->instance, inputs, repeats, seconds);
}

void model_rest(tkd_model *model) {
    if (backend.rest) backend.rest(model->instance);
}

int model_describe(struct limits *limits) {
    if (backend.describe == NULL) return fail(TKD_BAD_ARGUMENT, "the library is not for a GPU");
    TRY(retain_shared());
    int status = backend.describe(limits);
    release_shared();
    return status;
}
