/* Strides and sizes of buffers, on any device. */
#include "runtime.h"

/* Leaves the size in bytes in call->values[0]. */
int phg_describe(phg_call *call, phg_buffer *b, int type, int rank, const int64_t *box, int pad) {
    memset(&b->raw, 0, sizeof b->raw);
    b->raw.type.code = type >> 8;
    b->raw.type.bits = type & 255;
    b->raw.type.lanes = 1;
    b->raw.dimensions = rank;
    b->raw.dim = b->dim;
    b->block = b->original = NULL;
    double stride = 1;
    int too_long = 0;
    for (int d = 0; d < rank; d++) {
        int64_t extent = phg_max(box[2 * d + 1] - box[2 * d] + 1, 0);
        too_long |= box[2 * d] < -INT32_MAX || box[2 * d + 1] >= INT32_MAX || extent > INT32_MAX || stride > INT32_MAX;
        b->dim[d] = (halide_dimension_t){(int32_t)box[2 * d], (int32_t)extent, (int32_t)fmin(stride, INT32_MAX), 0};
        /* Rows start on cache lines, and a power of two apart they would evict each other. */
        if (pad && d < rank - 1 && stride <= 4 && extent >= 64) extent = (extent + 15) / 16 * 16 | 16;
        stride *= extent;
    }
    call->values[0] = stride * (((type & 255) + 7) / 8);
    if (too_long || call->values[0] > 1e15) return call->values[0] > 4e9 ? PHG_NO_MEMORY : PHG_TOO_LONG;
    return call->values[0] > INT32_MAX && !call->large ? PHG_NEEDS_LARGE : PHG_OK;
}

/* The box that holds both `box` and an array of `extents`, and whether it is just the array's. */
int phg_cover(int64_t *both, int rank, const int64_t *box, const int64_t *extents) {
    int fits = 1;
    for (int d = 0; d < rank; d++) {
        both[2 * d] = phg_min(box[2 * d], 0);
        both[2 * d + 1] = phg_max(box[2 * d + 1], extents[d] - 1);
        fits &= both[2 * d] == 0 && both[2 * d + 1] == extents[d] - 1;
    }
    return fits;
}

/* Copy between a stand-in's memory and the caller's array, in the longest runs that both have. */
int phg_transfer(phg_call *call, phg_buffer *b, void *stand_in, int outward, phg_copy copy) {
    int64_t bytes = (b->raw.type.bits + 7) / 8, run = 1, runs = 1, start = 0;
    int rank = b->raw.dimensions, first = 0, status = PHG_OK;
    while (first < rank && b->dim[first].stride == run) run *= b->extents[first++];
    for (int d = 0; d < rank; d++) start -= (int64_t)b->dim[d].min * b->dim[d].stride;
    for (int d = first; d < rank; d++) runs *= b->extents[d];
    for (int64_t i = 0; i < runs && !status; i++) {
        int64_t offset = start, rest = i;
        for (int d = first; d < rank; rest /= b->extents[d++]) offset += rest % b->extents[d] * b->dim[d].stride;
        char *ours = (char *)stand_in + offset * bytes, *theirs = (char *)b->original + i * run * bytes;
        status = copy(call, outward ? theirs : ours, outward ? ours : theirs, run * bytes);
    }
    return status;
}
