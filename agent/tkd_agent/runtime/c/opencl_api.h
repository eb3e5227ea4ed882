/* The part of OpenCL 1.2 that the runtime uses, so that a board needs a driver and no headers.
 * With TKD_VENDOR_HEADERS, as in the tests, each declaration is checked against Khronos's own. */
#ifndef TKD_OPENCL_API_H
#define TKD_OPENCL_API_H

#include <stddef.h>
#include <stdint.h>

#include "driver.h"

#ifdef TKD_VENDOR_HEADERS
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#else
typedef struct _cl_platform_id *cl_platform_id;
typedef struct _cl_device_id *cl_device_id;
typedef struct _cl_context *cl_context;
typedef struct _cl_command_queue *cl_command_queue;
typedef struct _cl_mem *cl_mem;
typedef struct _cl_program *cl_program;
typedef struct _cl_kernel *cl_kernel;
typedef struct _cl_event *cl_event;
#endif

CONSTANT(CL_MEM_OBJECT_ALLOCATION_FAILURE, -4);
CONSTANT(CL_OUT_OF_HOST_MEMORY, -6);
CONSTANT(CL_DEVICE_TYPE_GPU, 1 << 2);
CONSTANT(CL_QUEUE_PROFILING_ENABLE, 1 << 1);
CONSTANT(CL_MEM_READ_WRITE, 1 << 0);
CONSTANT(CL_MEM_READ_ONLY, 1 << 2);
CONSTANT(CL_MEM_COPY_HOST_PTR, 1 << 5);
CONSTANT(CL_DEVICE_TYPE, 0x1000);
CONSTANT(CL_DEVICE_MAX_COMPUTE_UNITS, 0x1002);
CONSTANT(CL_DEVICE_MAX_WORK_GROUP_SIZE, 0x1004);
CONSTANT(CL_DEVICE_LOCAL_MEM_SIZE, 0x1023);
CONSTANT(CL_DEVICE_NAME, 0x102B);
CONSTANT(CL_DEVICE_EXTENSIONS, 0x1030);
CONSTANT(CL_PROGRAM_BUILD_LOG, 0x1183);
CONSTANT(CL_KERNEL_WORK_GROUP_SIZE, 0x11B0);
CONSTANT(CL_KERNEL_PREFERRED_WORK_GROUP_SIZE_MULTIPLE, 0x11B3);
CONSTANT(CL_PROFILING_COMMAND_START, 0x1282);
CONSTANT(CL_PROFILING_COMMAND_END, 0x1283);
#define ANY_DEVICE_TYPE 0xFFFFFFFF

#define OPENCL_FUNCTIONS(F)                                                                                        \
    F(int32_t, clGetPlatformIDs, uint32_t, cl_platform_id *, uint32_t *)                                           \
    F(int32_t, clGetDeviceIDs, cl_platform_id, uint64_t, uint32_t, cl_device_id *, uint32_t *)                     \
    F(int32_t, clGetDeviceInfo, cl_device_id, uint32_t, size_t, void *, size_t *)                                  \
    F(cl_context, clCreateContext, const intptr_t *, uint32_t, const cl_device_id *,                               \
      void (*)(const char *, const void *, size_t, void *), void *, int32_t *)                                     \
    F(cl_command_queue, clCreateCommandQueue, cl_context, cl_device_id, uint64_t, int32_t *)                       \
    F(cl_mem, clCreateBuffer, cl_context, uint64_t, size_t, void *, int32_t *)                                     \
    F(cl_program, clCreateProgramWithSource, cl_context, uint32_t, const char **, const size_t *, int32_t *)       \
    F(int32_t, clBuildProgram, cl_program, uint32_t, const cl_device_id *, const char *,                           \
      void (*)(cl_program, void *), void *)                                                                        \
    F(int32_t, clGetProgramBuildInfo, cl_program, cl_device_id, uint32_t, size_t, void *, size_t *)                \
    F(cl_kernel, clCreateKernel, cl_program, const char *, int32_t *)                                              \
    F(int32_t, clSetKernelArg, cl_kernel, uint32_t, size_t, const void *)                                          \
    F(int32_t, clGetKernelWorkGroupInfo, cl_kernel, cl_device_id, uint32_t, size_t, void *, size_t *)              \
    F(int32_t, clEnqueueWriteBuffer, cl_command_queue, cl_mem, uint32_t, size_t, size_t, const void *, uint32_t,   \
      const cl_event *, cl_event *)                                                                                \
    F(int32_t, clEnqueueReadBuffer, cl_command_queue, cl_mem, uint32_t, size_t, size_t, void *, uint32_t,          \
      const cl_event *, cl_event *)                                                                                \
    F(int32_t, clEnqueueNDRangeKernel, cl_command_queue, cl_kernel, uint32_t, const size_t *, const size_t *,      \
      const size_t *, uint32_t, const cl_event *, cl_event *)                                                      \
    F(int32_t, clGetEventProfilingInfo, cl_event, uint32_t, size_t, void *, size_t *)                              \
    F(int32_t, clFinish, cl_command_queue)                                                                         \
    F(int32_t, clReleaseEvent, cl_event)                                                                           \
    F(int32_t, clReleaseKernel, cl_kernel)                                                                         \
    F(int32_t, clReleaseProgram, cl_program)                                                                       \
    F(int32_t, clReleaseMemObject, cl_mem)                                                                         \
    F(int32_t, clReleaseCommandQueue, cl_command_queue)                                                            \
    F(int32_t, clReleaseContext, cl_context)

#endif
