/* The few types in which TVM's code passes tensors. */
#ifndef TKD_DLPACK_H
#define TKD_DLPACK_H

#include <stdint.h>

enum { DLPACK_CPU = 1, DLPACK_CUDA = 2 };

struct dl_tensor {
    void *data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
};

/* The type codes of a pointer to a `dl_tensor`, in both conventions, and of TVM_FFI's object that holds one. */
enum { TENSOR_POINTER = 7, TENSOR_OBJECT = 70 };

struct ffi_value {
    int32_t type, padding;
    void *pointer;
};

struct ffi_tensor_object {
    uint64_t header[3];
    struct dl_tensor tensor;
};

typedef int (*packed_function)(void **values, int *types, int count, void *result, int *result_type, void *context);
typedef int (*ffi_function)(void *context, struct ffi_value *values, int count, struct ffi_value *result);

#endif
