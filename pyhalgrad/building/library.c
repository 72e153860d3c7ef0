/* A module's C functions: check the arguments, pick a program, and copy what is laid out otherwise. */
#include "library.h"

#include <stdarg.h>
#include <stdio.h>

#define MOST_THREADS 256

static _Thread_local char message[1024];
static int chosen_threads;

const char *phg_last_error(void) { return message; }

void phg_use_threads(int count) { __atomic_store_n(&chosen_threads, count, __ATOMIC_RELAXED); }

static int thread_count(void) {
    int count = __atomic_load_n(&chosen_threads, __ATOMIC_RELAXED);
    if (count < 1) count = phg_cpu_count();
    return phg_min(count, MOST_THREADS);
}

/* Adds to the message. */
static int fail(int status, const char *format, ...) {
    size_t used = strlen(message);
    va_list values;
    va_start(values, format);
    vsnprintf(message + used, sizeof message - used, format, values);
    va_end(values);
    return status;
}

static size_t item_size(const phg_argument *a) { return ((a->type & 255) + 7) / 8; }

static int check(const phg_argument *a, const halide_buffer_t *b) {
    static const char *const kinds[] = {"int", "uint", "float"};
    if (!b) return a->role == PHG_OPTIONAL ? 0 : fail(PYHALGRAD_BAD_ARGUMENT, "'%s' is NULL", a->name);
    if (!a->rank) return 0;
    if (!b->host || (a->role == PHG_READ && b->flags & halide_buffer_flag_device_dirty))
        return fail(PYHALGRAD_BAD_ARGUMENT, "'%s' has no data on the host", a->name);
    if (b->type.code * 256 + b->type.bits != a->type || b->type.lanes != 1)
        return fail(PYHALGRAD_BAD_ARGUMENT, "'%s' must be %s%d", a->name, kinds[a->type >> 8], a->type & 255);
    if (b->dimensions != a->rank || !b->dim)
        return fail(PYHALGRAD_BAD_ARGUMENT, "'%s' must have %d dimensions, not %d", a->name, a->rank, b->dimensions);
    double bytes = item_size(a);
    for (int d = 0; d < a->rank; bytes *= b->dim[d++].extent) {
        if (b->dim[d].extent < 1 || b->dim[d].min)
            return fail(PYHALGRAD_BAD_ARGUMENT, "dimension %d of '%s' must start at 0 and not be empty", d, a->name);
        if (a->role != PHG_READ && !b->dim[d].stride && b->dim[d].extent > 1)
            return fail(PYHALGRAD_BAD_ARGUMENT, "'%s' is written, so its dimension %d needs a stride", a->name, d);
    }
    return bytes > INT32_MAX ? fail(PYHALGRAD_UNSUPPORTED, "'%s' is over 2 GiB", a->name) : 0;
}

static halide_buffer_t *buffer_at(const phg_function *f, const phg_place *p, void *const *given) {
    return p->argument >= 0 && f->arguments[p->argument].rank ? given[p->argument] : NULL;
}

/* Fills in `sizes`. Returns 0 if the extents are those that `v` was compiled for. */
static int bind(const phg_function *f, const phg_variant *v, void *const *given, int64_t *sizes, int explains) {
    memcpy(sizes, v->sizes, v->size_count * sizeof *sizes);
    for (const phg_place *p = v->places; p < v->places + v->place_count; p++) {
        const halide_buffer_t *b = buffer_at(f, p, given);
        for (int i = 0; b && i < b->dimensions; i++) {
            int d = p->axes[i].dimension, n = p->axes[i].extent, have = b->dim[d].extent;
            int64_t wanted = n > 0 ? n : sizes[-n] ? sizes[-n] : (sizes[-n] = have);
            if (have == wanted) continue;
            return !explains ? -1 : fail(PYHALGRAD_BAD_ARGUMENT, "'%s' must have extent %d in its dimension %d, not %d",
                                         f->arguments[p->argument].name, (int)wanted, d, have);
        }
    }
    return 0;
}

static int is_dense(const phg_place *p, const halide_buffer_t *b, size_t item) {
    int64_t stride = 1;
    for (int i = 0; i < b->dimensions; i++) {
        halide_dimension_t dim = b->dim[p->axes[i].dimension];
        if (dim.extent > 1 && dim.stride != stride) return 0;
        stride *= dim.extent;
    }
    return (uintptr_t)b->host % item == 0;
}

/* Of the variants that take these extents, the first among those that need the fewest copies. */
static const phg_variant *choose(const phg_function *f, void *const *given, int64_t *sizes) {
    const phg_variant *best = NULL;
    int fewest = INT32_MAX;
    for (const phg_variant *v = f->variants; v < f->variants + f->variant_count; v++) {
        int copies = 0;
        if (!v->is_supported() || bind(f, v, given, sizes, 0)) continue;
        for (const phg_place *p = v->places; p < v->places + v->place_count; p++) {
            const halide_buffer_t *b = buffer_at(f, p, given);
            copies += b && !is_dense(p, b, item_size(&f->arguments[p->argument]));
        }
        if (copies < fewest) best = v, fewest = copies;
    }
    return best;
}

static void span(const halide_buffer_t *b, size_t item, uintptr_t *first, uintptr_t *end) {
    *first = (uintptr_t)b->host, *end = *first + item;
    for (int d = 0; d < b->dimensions; d++)
        *(b->dim[d].stride < 0 ? first : end) += (int64_t)b->dim[d].stride * (b->dim[d].extent - 1) * item;
}

static int overlaps_another(const phg_function *f, int i, void *const *given) {
    uintptr_t first, end, other_first, other_end;
    span(given[i], item_size(&f->arguments[i]), &first, &end);
    for (int j = 0; j < f->argument_count; j++) {
        if (j == i || !f->arguments[j].rank || !given[j]) continue;
        span(given[j], item_size(&f->arguments[j]), &other_first, &other_end);
        if (first < other_end && other_first < end) return 1;
    }
    return 0;
}

/* Copies the axes up to `axis` between the caller's memory and a dense block. Returns its end. */
static char *copy(const phg_place *p, const halide_buffer_t *b, int axis, char *theirs, char *ours, size_t item, int outward) {
    halide_dimension_t dim = b->dim[p->axes[axis].dimension];
    int64_t step = (int64_t)dim.stride * (int64_t)item, count = dim.extent;
    if (!axis && dim.stride == 1) item *= count, count = 1;
    for (int64_t i = 0; i < count; i++) {
        char *at = theirs + i * step;
        if (axis) {
            ours = copy(p, b, axis - 1, at, ours, item, outward);
        } else {
            memcpy(outward ? at : ours, outward ? ours : at, item);
            ours += item;
        }
    }
    return ours;
}

static int explain(const phg_variant *v, const phg_call *call, int status) {
    if (status > 0) {
        const char *const *parts = v->messages[status - 1];
        fail(0, "%s", parts[0]);
        for (int i = 1; parts[i]; i++) fail(0, "%.10g%s", call->values[i - 1], parts[i]);
        return PYHALGRAD_BAD_ARGUMENT;
    }
    if (status == PHG_NO_MEMORY) return fail(PYHALGRAD_NO_MEMORY, "out of memory");
    if (status == PHG_FAILED) return fail(PYHALGRAD_FAILED, "%s", call->error);
    return fail(PYHALGRAD_UNSUPPORTED, "an intermediate result is over 2 GiB");
}

static int run(const phg_function *f, const phg_variant *v, void *const *given, const int64_t *sizes) {
    void *args[v->place_count], *blocks[v->place_count];
    phg_call call = {.args = args, .sizes = sizes, .threads = thread_count()};
    int status = 0;
    for (int i = 0; i < v->place_count; i++) {
        const phg_place *p = &v->places[i];
        blocks[i] = NULL;
        args[i] = p->argument < 0 ? (void *)p->constant : given[p->argument];
        if (p->argument < 0) continue;
        const phg_argument *a = &f->arguments[p->argument];
        const halide_buffer_t *b = buffer_at(f, p, given);
        size_t item = item_size(a), bytes = item;
        if (!a->rank && a->role == PHG_READ) continue;
        if (b && is_dense(p, b, item) && (a->role == PHG_READ || !overlaps_another(f, p->argument, given))) {
            args[i] = b->host;
            continue;
        }
        for (int d = 0; d < a->rank; d++) bytes *= p->axes[d].extent > 0 ? p->axes[d].extent : sizes[-p->axes[d].extent];
        if (!(args[i] = blocks[i] = phg_take(bytes))) status = PHG_NO_MEMORY;
        else if (a->role == PHG_READ) copy(p, b, a->rank - 1, (char *)b->host, blocks[i], item, 0);
    }
    if (!status) status = v->driver(&call);
    for (int i = 0; i < v->place_count; i++) {
        const phg_place *p = &v->places[i];
        const phg_argument *a = p->argument < 0 ? NULL : &f->arguments[p->argument];
        halide_buffer_t *b = buffer_at(f, p, given);
        if (!status && a && a->role != PHG_READ && given[p->argument]) {
            if (!b) memcpy(given[p->argument], blocks[i], item_size(a));
            else if (blocks[i]) copy(p, b, a->rank - 1, (char *)b->host, blocks[i], item_size(a), 1);
            if (b) b->flags = (b->flags | halide_buffer_flag_host_dirty) & ~halide_buffer_flag_device_dirty;
        }
        phg_give_back(blocks[i]);
    }
    return status ? explain(v, &call, status) : PYHALGRAD_OK;
}

int phg_invoke(const phg_function *f, void *const *given) {
    const phg_variant *general = &f->variants[f->variant_count - 1], *v;
    int status = 0, most = 1;
    message[0] = 0;
    fail(0, "%s: ", f->name);
    for (int i = 0; i < f->argument_count && !status; i++) status = check(&f->arguments[i], given[i]);
    if (status) return status;
    for (v = f->variants; v <= general; v++) most = phg_max(most, v->size_count);
    int64_t sizes[most];
    if (!(v = choose(f, given, sizes))) {
        status = bind(f, general, given, sizes, 1);
        return status ? status : fail(PYHALGRAD_UNSUPPORTED, "this CPU lacks the instructions that the module was built for; add to its LEVELS");
    }
    bind(f, v, given, sizes, 0);
    if (!(status = run(f, v, given, sizes))) message[0] = 0;
    return status;
}
