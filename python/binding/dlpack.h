/* The parts of the DLPack ABI (major version 1) that the binding uses. */
#pragma once

#include <stdint.h>

enum { DL_CPU = 1, DL_CUDA = 2, DL_PINNED = 3 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6, DL_E4M3FN = 10, DL_E5M2 = 12 };
enum { DL_READ_ONLY = 1, DL_COPIED = 2 };

typedef struct {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape;
    int64_t *strides; /* in elements; may be NULL */
    uint64_t byte_offset;
} dl_tensor;

/* DLManagedTensor, which comes in a capsule named "dltensor". */
typedef struct dl_unversioned {
    dl_tensor tensor;
    void *context;
    void (*release)(struct dl_unversioned *self);
} dl_unversioned;

/* DLManagedTensorVersioned, which comes in a capsule named "dltensor_versioned". */
typedef struct dl_versioned {
    uint32_t major, minor;
    void *context;
    void (*release)(struct dl_versioned *self);
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;

/* What a type's __dlpack_c_exchange_api__ points to. Each call returns 0, or sets a Python error. */
typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *share;
    int (*wrap)(dl_versioned *tensor, void **object);
    int (*describe)(void *object, dl_tensor *out); /* valid until control returns to Python */
    int (*current_stream)(int32_t device_type, int32_t device_id, void **stream);
} dl_exchange;
