/* What generated drivers call: buffers, a memory pool and a loop over tiles. */
#ifndef PYHALGRAD_RUNTIME_H
#define PYHALGRAD_RUNTIME_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "HalideRuntime.h"

#define PHG_MAX_RANK 24

/* A driver returns one of these, or 1 + the number of a requirement that failed. */
enum { PHG_OK = 0, PHG_NO_MEMORY = -1, PHG_NEEDS_LARGE = -2, PHG_TOO_LONG = -3, PHG_FAILED = -4, PHG_INTERRUPTED = -5 };
enum { PHG_SPREAD = -6 }; /* only from phg_run: a scatter's patches need more room than they have */

enum { PHG_INPUT, PHG_OUTPUT, PHG_HOST_OUTPUT };

typedef struct phg_call {
    void **args;          /* the inputs, then the outputs; a scalar is a pointer to its value */
    const int64_t *sizes;
    void **tape;          /* the blocks that phase 0 keeps for phase 1 */
    int phase, threads, large;
    void *context, *stream; /* on a GPU */
    double values[8];     /* for the message of a failure */
    char error[400];
    int (*poll)(struct phg_call *); /* if set, a long call asks it now and then whether to stop */
    void *caller;                   /* for `poll` */
    int64_t polled;                 /* when it was last asked, in milliseconds */
    struct phg_timing *timings;     /* if set, one for each kernel */
} phg_call;

#define PHG_TIMED_STAGES 256
#define PHG_TIMED_TASKS 1024 /* Further tasks count with their neighbours. */

/* What a profile records of a kernel. Times are nanoseconds, and each run adds to them. */
typedef struct phg_timing {
    int64_t runs, wall, bytes, stages[PHG_TIMED_STAGES], tasks[PHG_TIMED_TASKS];
} phg_timing;

/* Room for a descriptor, which the functions below take as a pointer to `raw`. */
#define PHG_VIEW(rank) struct { halide_buffer_t raw; halide_dimension_t dim[rank + 1]; }

typedef struct {
    halide_buffer_t raw;
    halide_dimension_t dim[PHG_MAX_RANK];
    void *block;    /* its memory, if that is ours */
    void *original; /* the caller's array, if `block` stands in for it */
    int64_t extents[PHG_MAX_RANK]; /* of `original` */
} phg_buffer;

typedef int (*phg_tile)(void *user_context, void *frame, int64_t tile, int64_t task, bool is_tasks_last);

/* `box` is the first and the last coordinate of each dimension. Types are code * 256 + bits. */
int phg_allocate(phg_call *, phg_buffer *, int type, int rank, const int64_t *box, void *kept);
int phg_borrow(phg_call *, phg_buffer *, int type, int rank, const int64_t *box,
               const int64_t *extents, void *data, int role);
int phg_deliver(phg_call *, phg_buffer *);
void phg_release(phg_call *, phg_buffer *);
void phg_forget(phg_call *, void *kept);
halide_buffer_t *phg_crop(halide_buffer_t *part, halide_buffer_t *whole, const int64_t *box);
void phg_fill(const phg_buffer *, const void *value);
int phg_run(phg_call *, int kernel, phg_tile, void *frame, int64_t tiles, int64_t tasks, double work);

/* In a tile. On failure these do not return, and phg_run gives the status. */
void phg_take_storage(void *context, halide_buffer_t *, int type, int rank, const int64_t *box,
                      int row_dimension, int64_t row);
void phg_end_stage(void *context, int stage);
void phg_abandon(void *context, int status);
double phg_lay_out(halide_buffer_t *, int type, int rank, const int64_t *box, int row_dimension, int64_t row);
void *phg_tile_memory(void *context, double bytes);

/* A scatter's patches; see schedule/patches.py. Each has a slot, which fixes their order. */
#define PHG_ENOUGH_COPIES 16
int phg_open_patches(phg_call *, phg_buffer *, int type, int rank, const int64_t *box, int64_t tiles, int64_t copies);
void phg_clear_patches(phg_buffer *);
void phg_open_window(void *context, halide_buffer_t *, int type, int rank, const int64_t *box,
                     phg_buffer *patches, int64_t slot, const int64_t *patch_box);
halide_buffer_t *phg_patch(halide_buffer_t *, phg_buffer *patches, int64_t slot);
void phg_close_window(void *context, phg_buffer *patches, int64_t slot);
void phg_index_patches(phg_buffer *);
int64_t phg_next_patch(halide_buffer_t *, phg_buffer *patches, int64_t slot, const int64_t *box, int64_t *overlap);

int phg_describe(phg_call *, phg_buffer *, int type, int rank, const int64_t *box, int pad);
int phg_cover(int64_t *both, int rank, const int64_t *box, const int64_t *extents);
typedef int (*phg_copy)(phg_call *, void *to, const void *from, size_t size);
int phg_transfer(phg_call *, phg_buffer *, void *stand_in, int outward, phg_copy);

void *phg_take(size_t size);
void phg_give_back(void *block);
int64_t phg_bytes_in_use(void); /* in blocks that are not small */
#define PHG_POOL_PRIORITY 200 /* of the pool's constructor */

/* Under AddressSanitizer no block has spare bytes or is reused, so that every overrun is seen. */
void __asan_init(void) __attribute__((weak));
static inline int phg_is_sanitized(void) { return __asan_init != NULL; }

/* The machine's, or a container's. Only the room, INT64_MAX outside a container, is read anew. */
int phg_cpu_count(void);
int64_t phg_memory_limit(void);
int64_t phg_memory_room(void);
void phg_take_limits_from(const char *process); /* a folder like /proc/self; the text must last */

static inline int64_t phg_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t phg_max(int64_t a, int64_t b) { return a < b ? b : a; }
static inline int64_t phg_mod(int64_t a, int64_t b) {
    int64_t r = b == 0 || b == -1 ? 0 : a % b;
    return r >= 0 ? r : b < 0 ? r - b : r + b;
}
static inline int64_t phg_div(int64_t a, int64_t b) { return b ? (a - phg_mod(a, b)) / b : 0; }
static inline int64_t phg_whole(double v, double limit) {
    return v >= limit ? (int64_t)limit : v > -limit ? (int64_t)v : (int64_t)-limit;
}

#endif
