/* Runs a library that `tkd tune` wrote, and prints the start of each float32 output.
 *
 *     cc examples/native/run.c -Iout -Lout -lmodel -Wl,-rpath,"$PWD/out" -o run
 *     ./run [INPUT.bin...]
 *
 * Each file holds one input's bytes, as NumPy's `tofile` writes them. An input with no file is all zeros.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static void stop(const char *subject, const char *cause) {
    fprintf(stderr, "%s: %s\n", subject, cause);
    exit(1);
}

static void **allocate(const tkd_tensor *tensors, int count) {
    void **buffers = calloc(count + 1, sizeof *buffers);
    for (int n = 0; buffers && n < count; n++) buffers[n] = calloc(tensors[n].bytes + 1, 1);
    if (buffers == NULL) stop("run", "there is not enough memory"); /* tkd_run refuses a buffer that is null */
    return buffers;
}

static void release(void **buffers, int count) {
    for (int n = 0; n < count; n++) free(buffers[n]);
    free(buffers);
}

static void read_input(const char *path, void *buffer, size_t bytes) {
    FILE *file = fopen(path, "rb");
    if (file == NULL || buffer == NULL) stop(path, "it cannot be read");
    if (fread(buffer, 1, bytes + 1, file) != bytes) stop(path, "its size is not the input's; see model.h");
    fclose(file);
}

int main(int count, char **arguments) {
    int input_count, output_count;
    const tkd_tensor *inputs = tkd_inputs(&input_count), *outputs = tkd_outputs(&output_count);
    if (count - 1 > input_count) stop("run", "there are more files than the model has inputs");
    void **given = allocate(inputs, input_count), **results = allocate(outputs, output_count);
    for (int n = 0; n < count - 1; n++) read_input(arguments[n + 1], given[n], inputs[n].bytes);

    tkd_model *model;
    int status = tkd_create(&model, 0);
    if (status == TKD_OK) status = tkd_run(model, (const void *const *)given, results);
    if (status != TKD_OK) stop("run", tkd_error(status));
    tkd_destroy(model);

    for (int n = 0; n < output_count; n++) {
        size_t floats = strcmp(outputs[n].dtype, "float32") == 0 ? outputs[n].bytes / sizeof(float) : 0;
        printf("%s:", outputs[n].name);
        for (size_t at = 0; at < floats && at < 8; at++) printf(" %g", ((float *)results[n])[at]);
        printf("\n");
    }
    release(given, input_count);
    release(results, output_count);
    return 0;
}
