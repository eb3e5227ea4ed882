/* Loads the library that its argument names. It prints the milliseconds until the network is ready and until its first
 * result, and the most kilobytes that the process has had resident after twenty runs. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "model.h"

#define FIND(name) ((__typeof__(name) *)dlsym(library, #name))

static double milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec * 1e-6;
}

static void **buffers_for(const tkd_tensor *(*describe)(int *)) {
    int count;
    const tkd_tensor *tensors = describe(&count);
    void **buffers = calloc(count, sizeof *buffers);
    for (int n = 0; n < count; n++) buffers[n] = calloc(tensors[n].bytes, 1);
    return buffers;
}

int main(int count, char **arguments) {
    double start = milliseconds(), first = 0;
    void *library = count == 2 ? dlopen(arguments[1], RTLD_NOW) : NULL;
    tkd_model *model;
    if (library == NULL || FIND(tkd_create)(&model, 0) != TKD_OK) return 1;
    double ready = milliseconds() - start;
    void **inputs = buffers_for(FIND(tkd_inputs)), **outputs = buffers_for(FIND(tkd_outputs));
    for (int run = 0; run < 20; run++) {
        if (FIND(tkd_run)(model, (const void *const *)inputs, outputs) != TKD_OK) return 1;
        if (run == 0) first = milliseconds() - start;
    }
    char line[256];
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) {
        if (strncmp(line, "VmHWM:", 6) == 0) printf("%f %f %ld\n", ready, first, atol(line + 6));
    }
    return 0;
}
