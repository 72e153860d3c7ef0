/* Buffers and the tile loop, on the CPU. */
#include <setjmp.h>
#include <stdio.h>

#include "runtime.h"

#define SPARE 48
#define PARALLEL_WORK 250e3 /* below this, waking a thread costs more than it saves */

/* A worker keeps its tiles' storage, which then stays in its core's cache. */
typedef struct {
    phg_call *call;
    struct { void *block; size_t size; int busy; } held[SPARE];
    int count;
    jmp_buf out_of_memory;
} worker;

/* Kernels have no assertions, so they would use a null pointer. They hold nothing but `held`. */
static void *or_abandon(worker *w, void *block) {
    if (!block) longjmp(w->out_of_memory, 1);
    return block;
}

void *halide_malloc(void *user_context, size_t size) {
    worker *w = user_context;
    int slot = w->count;
    for (int i = w->count - 1; i >= 0; i--)
        if (!w->held[i].busy && (slot == w->count || w->held[slot].size < size ||
                                 (w->held[i].size >= size && w->held[i].size < w->held[slot].size)))
            slot = i;
    if (slot == SPARE) return or_abandon(w, phg_take(size));
    if (slot == w->count) w->held[w->count++].block = NULL;
    if (!w->held[slot].block || w->held[slot].size < size) {
        phg_give_back(w->held[slot].block);
        w->held[slot].block = phg_take(w->held[slot].size = size + size / 8);
    }
    w->held[slot].busy = 1;
    return or_abandon(w, w->held[slot].block);
}

void halide_free(void *user_context, void *block) {
    worker *w = user_context;
    for (int i = 0; i < w->count; i++)
        if (w->held[i].block == block) {
            w->held[i].busy = 0;
            return;
        }
    phg_give_back(block);
}

void halide_error(void *user_context, const char *message) {
    worker *w = user_context;
    if (w) snprintf(w->call->error, sizeof w->call->error, "%s", message);
}

typedef struct {
    phg_call *call;
    phg_tile tile;
    void *frame;
    int64_t tiles, tasks, next;
    int is_private, threads, status;
} job;

/* Neighbouring tiles share halos, and the prefetcher runs on from one into the next. So a thread
   takes a run of tasks, and the runs shorten towards the end, where the threads must finish level. */
static int64_t claim(job *j, int64_t *first) {
    int64_t left = j->tasks - __atomic_load_n(&j->next, __ATOMIC_RELAXED);
    int64_t count = phg_max(left / (4 * j->threads), 1);
    *first = __atomic_fetch_add(&j->next, count, __ATOMIC_RELAXED);
    return phg_min(*first + count, j->tasks);
}

static int run_tasks(worker *w, job *j) {
    if (setjmp(w->out_of_memory)) {
        halide_error(w, "cannot allocate a tile's working memory");
        return PHG_NO_MEMORY;
    }
    for (int64_t task, last; (last = claim(j, &task)) > task;)
        for (; task < last; task++) {
            if (j->is_private) j->tile(w, j->frame, -1, task);
            int64_t tile = j->is_private ? task * j->tiles / j->tasks : task;
            int64_t end = j->is_private ? (task + 1) * j->tiles / j->tasks : task + 1;
            for (; tile < end; tile++)
                if (j->tile(w, j->frame, tile, task)) return PHG_FAILED;
        }
    return PHG_OK;
}

static int work(void *user_context, int index, uint8_t *closure) {
    job *j = (job *)closure;
    worker w;
    w.call = j->call;
    w.count = 0;
    int status = run_tasks(&w, j);
    if (status) j->status = status;
    while (w.count) phg_give_back(w.held[--w.count].block);
    return 0;
}

/* With `tasks`, each task gets a fixed run of tiles, after a call for tile -1 to clear its sums. */
int phg_run(phg_call *call, phg_tile tile, void *frame, int64_t tiles, int64_t tasks, double cost) {
    job j = {call, tile, frame, tiles, tasks ? tasks : tiles, 0, tasks > 0};
    int64_t useful = phg_min(j.tasks, 1 + phg_whole(cost / PARALLEL_WORK, 1e6));
    j.threads = (int)phg_max(phg_min(call->threads, useful), 1);
    if (j.threads == 1) {
        work(NULL, 0, (uint8_t *)&j);
    } else {
        if (halide_get_num_threads() < call->threads) halide_set_num_threads(call->threads);
        halide_do_par_for(NULL, work, 0, j.threads, (uint8_t *)&j);
    }
    return j.status;
}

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

halide_buffer_t *phg_crop(phg_buffer *part, const phg_buffer *whole, const int64_t *box) {
    part->raw = whole->raw;
    part->raw.dim = part->dim;
    for (int d = 0; d < whole->raw.dimensions; d++) {
        halide_dimension_t dim = whole->dim[d];
        part->raw.host += (box[2 * d] - dim.min) * dim.stride * ((whole->raw.type.bits + 7) / 8);
        dim.min = (int32_t)box[2 * d];
        dim.extent = (int32_t)phg_max(box[2 * d + 1] - box[2 * d] + 1, 0);
        part->dim[d] = dim;
    }
    return &part->raw;
}

/* Set one slice of the outermost dimension. */
void phg_fill(const phg_buffer *b, int64_t slice, const void *value) {
    size_t bytes = (b->raw.type.bits + 7) / 8, size = b->dim[b->raw.dimensions - 1].stride * bytes;
    uint8_t *start = b->raw.host + (slice - b->dim[b->raw.dimensions - 1].min) * size;
    memset(start, 0, size);
    if (memcmp(start, value, bytes))
        for (size_t i = 0; i < size; i += bytes) memcpy(start + i, value, bytes);
}
