/* The part of CUDA's driver API that the runtime uses, all of which CUDA 10.2 has.
 * With TKD_VENDOR_HEADERS, as in the tests, each declaration is checked against NVIDIA's own cuda.h. */
#ifndef TKD_CUDA_API_H
#define TKD_CUDA_API_H

#include <stddef.h>

#include "driver.h"

#ifdef TKD_VENDOR_HEADERS
#include <cuda.h>
#undef cuGraphInstantiate /* to its later version, which CUDA 10.2 lacks. The first has the same arguments */
__typeof__(cuGraphInstantiate_v2) cuGraphInstantiate;
#else
typedef unsigned CUresult, CUdevice_attribute, CUfunction_attribute, CUstreamCaptureMode;
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphNode_st *CUgraphNode;
typedef struct CUgraphExec_st *CUgraphExec;
#endif

CONSTANT(CUDA_ERROR_OUT_OF_MEMORY, 2);
CONSTANT(CUDA_ERROR_INVALID_IMAGE, 200);
CONSTANT(CUDA_ERROR_NO_BINARY_FOR_GPU, 209);
CONSTANT(CUDA_ERROR_INVALID_SOURCE, 300);
CONSTANT(CU_STREAM_NON_BLOCKING, 1);
CONSTANT(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, 1);
CONSTANT(CU_MEMHOSTALLOC_DEVICEMAP, 2);
CONSTANT(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 0);
CONSTANT(CU_FUNC_ATTRIBUTE_NUM_REGS, 4);
CONSTANT(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1);
CONSTANT(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 8);
CONSTANT(CU_DEVICE_ATTRIBUTE_WARP_SIZE, 10);
CONSTANT(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 12);
CONSTANT(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16);
CONSTANT(CU_DEVICE_ATTRIBUTE_INTEGRATED, 18);
CONSTANT(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 39);
CONSTANT(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75);
CONSTANT(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76);
CONSTANT(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 81);
CONSTANT(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 82);

/* By the names that the driver exports. Later headers map the plain names to later versions. */
#define CUDA_FUNCTIONS(F)                                                                                      \
    F(CUresult, cuInit, unsigned)                                                                              \
    F(CUresult, cuGetErrorString, CUresult, const char **)                                                     \
    F(CUresult, cuDeviceGet, CUdevice *, int)                                                                  \
    F(CUresult, cuDeviceGetName, char *, int, CUdevice)                                                        \
    F(CUresult, cuDeviceGetAttribute, int *, CUdevice_attribute, CUdevice)                                     \
    F(CUresult, cuDevicePrimaryCtxRetain, CUcontext *, CUdevice)                                               \
    F(CUresult, cuCtxPushCurrent_v2, CUcontext)                                                                \
    F(CUresult, cuCtxPopCurrent_v2, CUcontext *)                                                               \
    F(CUresult, cuModuleLoadData, CUmodule *, const void *)                                                    \
    F(CUresult, cuModuleGetFunction, CUfunction *, CUmodule, const char *)                                     \
    F(CUresult, cuModuleUnload, CUmodule)                                                                      \
    F(CUresult, cuFuncGetAttribute, int *, CUfunction_attribute, CUfunction)                                   \
    F(CUresult, cuMemAlloc_v2, CUdeviceptr *, size_t)                                                          \
    F(CUresult, cuMemFree_v2, CUdeviceptr)                                                                     \
    F(CUresult, cuMemHostAlloc, void **, size_t, unsigned)                                                     \
    F(CUresult, cuMemHostGetDevicePointer_v2, CUdeviceptr *, void *, unsigned)                                 \
    F(CUresult, cuMemFreeHost, void *)                                                                         \
    F(CUresult, cuMemcpyHtoD_v2, CUdeviceptr, const void *, size_t)                                            \
    F(CUresult, cuMemcpyAsync, CUdeviceptr, CUdeviceptr, size_t, CUstream)                                     \
    F(CUresult, cuStreamCreate, CUstream *, unsigned)                                                          \
    F(CUresult, cuStreamSynchronize, CUstream)                                                                 \
    F(CUresult, cuStreamDestroy_v2, CUstream)                                                                  \
    F(CUresult, cuEventCreate, CUevent *, unsigned)                                                            \
    F(CUresult, cuEventRecord, CUevent, CUstream)                                                              \
    F(CUresult, cuEventElapsedTime, float *, CUevent, CUevent)                                                 \
    F(CUresult, cuEventDestroy_v2, CUevent)                                                                    \
    F(CUresult, cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,        \
      unsigned, CUstream, void **, void **)

/* A library does without these if the driver lacks one. */
#define CUDA_GRAPH_FUNCTIONS(F)                                                                                \
    F(CUresult, cuStreamBeginCapture_v2, CUstream, CUstreamCaptureMode)                                        \
    F(CUresult, cuStreamEndCapture, CUstream, CUgraph *)                                                       \
    F(CUresult, cuGraphInstantiate, CUgraphExec *, CUgraph, CUgraphNode *, char *, size_t)                     \
    F(CUresult, cuGraphDestroy, CUgraph)                                                                       \
    F(CUresult, cuGraphLaunch, CUgraphExec, CUstream)                                                          \
    F(CUresult, cuGraphExecDestroy, CUgraphExec)

#endif
