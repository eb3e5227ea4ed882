/* For the kernels that only move elements, which TKD writes in C. Each defines ELEMENT before it includes this. */
#include <stddef.h>
#include <stdint.h>

#include "pool.h"

/* These kernels read the caller's inputs where they lie, at any alignment. */
typedef ELEMENT __attribute__((aligned(1))) element;

extern int (*__TVMBackendParallelLaunch)(loop_body, void *, int);

#define TENSOR(position) (((element *const *)tensors)[position])

/* Goes through this piece's share of so many rows. */
#define FOR_ROWS(rows)                                                                                             \
    for (size_t row = (size_t)(rows) * (size_t)number / (size_t)pieces->count,                                     \
                end = (size_t)(rows) * (size_t)(number + 1) / (size_t)pieces->count;                               \
         row < end; row++)

/* The length and the stride are constants, so the compiler makes vectors of a short run, and calls nothing. */
static inline __attribute__((always_inline)) void copy_run(element *restrict to, const element *restrict from,
                                                           ptrdiff_t length, ptrdiff_t stride) {
    for (ptrdiff_t n = 0; n < length; n++) to[n] = from[n * stride];
}
