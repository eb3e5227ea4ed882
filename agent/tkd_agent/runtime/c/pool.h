/* The threads of one instance, for a product that shares its cores with other work. */
#ifndef TKD_POOL_H
#define TKD_POOL_H

#include <stdbool.h>
#include <stdint.h>

/* TVM's description of a parallel loop: the function does one of `count` equal pieces. */
struct pieces {
    void *barrier; /* no schedule of TKD's has one */
    int32_t count;
};
typedef int (*loop_body)(int piece, struct pieces *pieces, void *data);

struct pool;

/* `threads` counts the caller's. It returns NULL if there is no memory, or no thread can be started. */
struct pool *pool_start(int threads);
void pool_stop(struct pool *pool);

/* Begins a run on the calling thread, which then makes all of that run's calls to `pool_share`. */
void pool_begin(struct pool *pool);

/* Runs a whole loop on the caller and on whichever workers have a core. `iterations` is 0 if they are not known.
 * It returns false if a piece failed. */
bool pool_share(struct pool *pool, loop_body body, void *data, int iterations);

/* For timing one kernel: the first waits briefly until the workers are awake, as they are inside a network. */
void pool_rouse(struct pool *pool);
void pool_rest(struct pool *pool);

/* Memory for a kernel's temporary tensors. It belongs to the calling thread, and is kept for the next kernel. */
void *scratch_take(uint64_t bytes);
void scratch_return(void *memory);

int64_t nanoseconds_now(void);

#endif
