// What NVRTC gives a kernel, for a C++ compiler. driver.cpp puts it before the CUDA text.
#include <math.h>
#include <string.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static // blocks run one after another

struct Index {
    unsigned x, y, z;
};
extern "C" {
Index blockIdx, threadIdx;
void (*__syncthreads)();
}

#define ORDERED(T)                                      \
    inline T min(T a, T b) { return b < a ? b : a; }    \
    inline T max(T a, T b) { return a < b ? b : a; }
ORDERED(int) ORDERED(unsigned) ORDERED(long) ORDERED(unsigned long) ORDERED(float) ORDERED(double)
