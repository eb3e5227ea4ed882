/* Runs a library once: emulated LIBRARY PREFIX. It reads the inputs' bytes from standard input. For each output it
 * writes a line with the type, the size and the shape, and then the bytes. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static void *library;
static const char *prefix;

static void stop(const char *cause) {
    fprintf(stderr, "%s\n", cause);
    exit(1);
}

static void *find(const char *function) {
    char name[128];
    snprintf(name, sizeof name, "%s_%s", prefix, function);
    void *found = dlsym(library, name);
    if (found == NULL) stop(dlerror());
    return found;
}

#define CALL(function) ((__typeof__(tkd_##function) *)find(#function))

static void **allocate(const tkd_tensor *tensors, int count) {
    void **buffers = calloc(count + 1, sizeof *buffers);
    for (int n = 0; n < count; n++) {
        if (buffers == NULL || (buffers[n] = malloc(tensors[n].bytes + 1)) == NULL) stop("there is too little memory");
    }
    return buffers;
}

int main(int count, char **arguments) {
    if (count != 3) stop("usage: emulated LIBRARY PREFIX");
    if ((library = dlopen(arguments[1], RTLD_NOW)) == NULL) stop(dlerror());
    prefix = arguments[2];

    int input_count, output_count;
    const tkd_tensor *inputs = CALL(inputs)(&input_count), *outputs = CALL(outputs)(&output_count);
    void **given = allocate(inputs, input_count), **results = allocate(outputs, output_count);
    for (int n = 0; n < input_count; n++) {
        if (fread(given[n], 1, inputs[n].bytes, stdin) != inputs[n].bytes) stop("an input is too short");
    }

    tkd_model *model;
    int status = CALL(create)(&model, 0);
    if (status == TKD_OK) status = CALL(run)(model, (const void *const *)given, results);
    if (status != TKD_OK) stop(CALL(error)(status));
    CALL(destroy)(model);

    for (int n = 0; n < output_count; n++) {
        printf("%s %zu", outputs[n].dtype, outputs[n].bytes);
        for (int axis = 0; axis < outputs[n].rank; axis++) printf(" %lld", (long long)outputs[n].shape[axis]);
        printf("\n");
        if (fwrite(results[n], 1, outputs[n].bytes, stdout) != outputs[n].bytes) stop("an output cannot be written");
    }
    return 0;
}
