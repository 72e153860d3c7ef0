/* What the headers of all pyhalgrad modules share. Arrays are Halide's own `halide_buffer_t`. */
#ifndef PYHALGRAD_H
#define PYHALGRAD_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "HalideRuntime.h"

enum {
    PYHALGRAD_OK = 0,
    PYHALGRAD_BAD_ARGUMENT = -1,
    PYHALGRAD_NO_MEMORY = -2,
    PYHALGRAD_UNSUPPORTED = -3, /* this CPU, or a buffer over 2 GiB */
    PYHALGRAD_FAILED = -4
};

#define PYHALGRAD_MAX_RANK 24

/* Room for a buffer's description. It points into itself, so pass it on but do not copy it. */
typedef struct {
    halide_buffer_t buffer;
    halide_dimension_t dim[PYHALGRAD_MAX_RANK];
} pyhalgrad_array;

/* Describes `data` as a dense array whose first dimension varies fastest. NULL for a bad `rank`. */
static inline halide_buffer_t *pyhalgrad_dense(pyhalgrad_array *array, const void *data,
                                               halide_type_code_t code, int bits, int rank,
                                               const int *extents) {
    int64_t stride = 1;
    if (rank < 0 || rank > PYHALGRAD_MAX_RANK) return NULL;
    memset((void *)array, 0, sizeof *array);
    array->buffer.host = (uint8_t *)data;
    array->buffer.type.code = code;
    array->buffer.type.bits = (uint8_t)bits;
    array->buffer.type.lanes = 1;
    array->buffer.dimensions = rank;
    array->buffer.dim = array->dim;
    for (int d = 0; d < rank; d++) {
        if (stride > INT32_MAX || stride < 0) return NULL;
        array->dim[d].extent = extents[d];
        array->dim[d].stride = (int32_t)stride;
        stride *= extents[d];
    }
    return &array->buffer;
}

/* Describes a float image `[x, y, c]` whose channels are interleaved, as in RGBRGB. */
static inline halide_buffer_t *pyhalgrad_image(pyhalgrad_array *array, const float *data, int width,
                                               int height, int channels) {
    const int extents[3] = {channels, width, height};
    halide_dimension_t c;
    if (!pyhalgrad_dense(array, data, halide_type_float, 32, 3, extents)) return NULL;
    c = array->dim[0];
    array->dim[0] = array->dim[1];
    array->dim[1] = array->dim[2];
    array->dim[2] = c;
    return &array->buffer;
}

#endif
