/* Buffers, on the CPU. */
#include "runtime.h"

int phg_allocate(phg_call *call, phg_buffer *b, int type, int rank, const int64_t *box, void *kept) {
    int status = phg_describe(call, b, type, rank, box, 1);
    if (status) return status;
    b->block = kept ? NULL : phg_take((size_t)call->values[0]);
    b->raw.host = kept ? kept : b->block;
    return b->raw.host ? PHG_OK : PHG_NO_MEMORY;
}

static int copy(phg_call *call, void *to, const void *from, size_t size) {
    memcpy(to, from, size);
    return PHG_OK;
}

/* Kernels work in whole vectors. An array too small for `box` gets a larger stand-in. */
int phg_borrow(phg_call *call, phg_buffer *b, int type, int rank, const int64_t *box,
               const int64_t *extents, void *data, int role) {
    int64_t both[2 * PHG_MAX_RANK];
    int fits = phg_cover(both, rank, box, extents);
    int status = phg_describe(call, b, type, rank, both, 0);
    if (status) return status;
    b->raw.host = fits ? data : (b->block = phg_take((size_t)call->values[0]));
    if (fits || !b->block) return fits ? PHG_OK : PHG_NO_MEMORY;
    b->original = data;
    memcpy(b->extents, extents, rank * sizeof *extents);
    if (role == PHG_INPUT) {
        memset(b->block, 0, (size_t)call->values[0]);
        phg_transfer(call, b, b->block, 0, copy);
    }
    return PHG_OK;
}

int phg_deliver(phg_call *call, phg_buffer *b) {
    return b->original ? phg_transfer(call, b, b->block, 1, copy) : PHG_OK;
}

void phg_release(phg_call *call, phg_buffer *b) {
    phg_give_back(b->block);
    b->block = NULL;
}

void phg_forget(phg_call *call, void *kept) { phg_give_back(kept); }

halide_buffer_t *phg_crop(halide_buffer_t *part, halide_buffer_t *whole, const int64_t *box) {
    *part = *whole;
    part->dim = (halide_dimension_t *)(part + 1);
    for (int d = 0; d < whole->dimensions; d++) {
        halide_dimension_t dim = whole->dim[d];
        part->host += (box[2 * d] - dim.min) * dim.stride * ((whole->type.bits + 7) / 8);
        dim.min = (int32_t)box[2 * d];
        dim.extent = (int32_t)phg_max(box[2 * d + 1] - box[2 * d] + 1, 0);
        part->dim[d] = dim;
    }
    return part;
}

void phg_fill(const phg_buffer *b, const void *value) {
    halide_dimension_t last = b->dim[b->raw.dimensions - 1];
    size_t bytes = (b->raw.type.bits + 7) / 8, size = (size_t)last.stride * last.extent * bytes;
    memset(b->raw.host, 0, size);
    if (size && memcmp(b->raw.host, value, bytes))
        for (size_t i = 0; i < size; i += bytes) memcpy(b->raw.host + i, value, bytes);
}

/* Dense, but for `row` elements of room along one dimension, if that is not 0. It gives the bytes. */
double phg_lay_out(halide_buffer_t *b, int type, int rank, const int64_t *box, int row_dimension, int64_t row) {
    *b = (halide_buffer_t){.type = {type >> 8, type & 255, 1}, .dimensions = rank, .dim = (halide_dimension_t *)(b + 1)};
    double stride = 1;
    for (int d = 0; d < rank; d++) {
        int64_t extent = phg_max(box[2 * d + 1] - box[2 * d] + 1, 0);
        b->dim[d] = (halide_dimension_t){(int32_t)box[2 * d], (int32_t)extent, stride > INT32_MAX ? 0 : (int32_t)stride, 0};
        if (stride > INT32_MAX || extent > INT32_MAX) return INFINITY;
        stride *= d == row_dimension && row ? row : extent;
    }
    return stride * (((type & 255) + 7) / 8);
}

void phg_take_storage(void *context, halide_buffer_t *b, int type, int rank, const int64_t *box,
                      int row_dimension, int64_t row) {
    double bytes = phg_lay_out(b, type, rank, box, row_dimension, row);
    b->host = phg_tile_memory(context, bytes);
}
