/* Calls of a CPU's kernels, alone or in a chain. `addresses` are those of the network's buffers. */
#ifndef TKD_KERNELS_H
#define TKD_KERNELS_H

#include "pool.h"
#include "runtime.h"

/* Both return false if there was no memory for a temporary tensor. */
bool run_kernel(struct pool *pool, const struct call *call, void *const *addresses);

/* With `shares`, it also gives the share of the threads' time that each of the chain's kernels took. */
bool run_chain(struct pool *pool, const struct call *first, void *const *addresses, double *shares);

#endif
