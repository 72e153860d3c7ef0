/* Buffers and launches on a GPU. Built with PHG_IN_PLACE it uses the caller's CUDA memory, context
   and stream; without, it copies host arrays to the device that PHG_INTERFACE names. */
#include <stdio.h>
#include <stdlib.h>

#include "runtime.h"

void halide_error(void *user_context, const char *message) {
    phg_call *call = user_context;
    if (call && !call->error[0]) snprintf(call->error, sizeof call->error, "%s", message);
}

int PHG_RUN(void *, void *, const char *, int, int, int, int, int, int, int, size_t *, void **, int8_t *);

/* Kernels have no assertions, so they go on after a failure, and Halide would then abort. And CUDA
   refuses a launch with no blocks, which a scatter over an empty domain asks for. */
int PHG_GUARDED_RUN(phg_call *call, void *module, const char *name, int x, int y, int z, int width,
                    int height, int depth, int shared, size_t *sizes, void **args, int8_t *is_buffer) {
    if (call->error[0] || x <= 0 || y <= 0 || z <= 0) return 0;
    return PHG_RUN(call, module, name, x, y, z, width, height, depth, shared, sizes, args, is_buffer);
}

int phg_run(phg_call *call, int kernel, phg_tile tile, void *frame, int64_t tiles, int64_t tasks, double work) {
    if (!tile(call, frame, 0, 0, true) && !call->error[0]) return PHG_OK;
    return strstr(call->error, "OUT_OF_MEMORY") ? PHG_NO_MEMORY : PHG_FAILED;
}

halide_buffer_t *phg_crop(halide_buffer_t *part, halide_buffer_t *whole, const int64_t *box) { return whole; }

void phg_end_stage(void *context, int stage) {}

void phg_release(phg_call *call, phg_buffer *b) {
    if (b->block) phg_forget(call, b->block);
    b->block = NULL;
}

#ifdef PHG_IN_PLACE
#include <dlfcn.h>

#include "HalideRuntimeCuda.h"

#define OUT_OF_MEMORY 2

static void *driver;

/* Every argument that these take is an integer or a pointer. */
#define CUDA(name, ...) ({ \
    static int (*function)(); \
    if (!function) function = dlsym(driver, #name); \
    function(__VA_ARGS__); \
})

__attribute__((constructor)) static void open_driver(void) {
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    setenv("HL_CUDA_JIT_MAX_REGISTERS", "128", 0); /* Halide's 64 makes fused kernels spill. */
}

/* Halide itself looks for libcuda.so, a name that only the toolkit is sure to install. */
void *halide_cuda_get_symbol(void *user_context, const char *name) {
    return dlsym(driver, name);
}

int halide_cuda_acquire_context(void *user_context, void **context, bool create) {
    *context = user_context ? ((phg_call *)user_context)->context : NULL;
    return user_context && !*context ? CUDA(cuCtxGetCurrent, context) : 0;
}

int halide_cuda_get_stream(void *user_context, void *context, void **stream) {
    *stream = user_context ? ((phg_call *)user_context)->stream : NULL;
    return 0;
}

static void enter(phg_call *call) {
    if (call->context) CUDA(cuCtxPushCurrent_v2, call->context);
}

static int leave(phg_call *call, int result) {
    void *popped;
    const char *name = "an unknown error";
    if (call->context) CUDA(cuCtxPopCurrent_v2, &popped);
    if (!result) return PHG_OK;
    CUDA(cuGetErrorName, result, &name);
    if (result == OUT_OF_MEMORY)
        snprintf(call->error, sizeof call->error, "the GPU has no room for a buffer of %.3g GiB", call->values[0] / (1 << 30));
    else
        snprintf(call->error, sizeof call->error, "the CUDA driver gave %s", name);
    return result == OUT_OF_MEMORY ? PHG_NO_MEMORY : PHG_FAILED;
}

/* The driver's own pool hands out and takes back memory in stream order, with no waiting. */
static int take(phg_call *call, phg_buffer *b) {
    enter(call);
    return leave(call, CUDA(cuMemAllocAsync, &b->block, (size_t)call->values[0] + 4, call->stream));
}

void phg_forget(phg_call *call, void *kept) {
    if (!kept) return;
    enter(call);
    leave(call, CUDA(cuMemFreeAsync, kept, call->stream));
}

static void attach(phg_buffer *b, void *data) {
    b->raw.device = (uint64_t)data;
    b->raw.device_interface = halide_cuda_device_interface();
}

static int copy(phg_call *call, void *to, const void *from, size_t size) {
    enter(call);
    return leave(call, CUDA(cuMemcpyAsync, to, from, size, call->stream));
}

int phg_allocate(phg_call *call, phg_buffer *b, int type, int rank, const int64_t *box, void *kept) {
    int status = phg_describe(call, b, type, rank, box, 1);
    if (!status && !kept) status = take(call, b);
    attach(b, kept ? kept : b->block);
    return status;
}

int phg_borrow(phg_call *call, phg_buffer *b, int type, int rank, const int64_t *box,
               const int64_t *extents, void *data, int role) {
    int64_t both[2 * PHG_MAX_RANK];
    int fits = phg_cover(both, rank, box, extents) && role != PHG_HOST_OUTPUT;
    int status = phg_describe(call, b, type, rank, both, 0);
    if (!status && !fits) status = take(call, b);
    attach(b, fits ? data : b->block);
    if (status || fits) return status;
    b->original = data;
    memcpy(b->extents, extents, rank * sizeof *extents);
    return role == PHG_INPUT ? phg_transfer(call, b, b->block, 0, copy) : PHG_OK;
}

/* A copy to the host's memory returns only when it is done, which a size has to wait for. */
int phg_deliver(phg_call *call, phg_buffer *b) {
    return b->original ? phg_transfer(call, b, b->block, 1, copy) : PHG_OK;
}

#else
const struct halide_device_interface_t *PHG_INTERFACE(void);

/* A block is a record of the device's memory, followed by any host copy. */
static int take(phg_call *call, phg_buffer *b, size_t host_bytes) {
    halide_buffer_t *record = b->block = calloc(1, sizeof *record + host_bytes);
    if (!record) return PHG_NO_MEMORY;
    phg_buffer flat;
    double bytes = call->values[0];
    phg_describe(call, &flat, 256 + 64, 1, (int64_t[]){0, (int64_t)bytes / 8}, 0);
    /* If even a small buffer fails, it is the driver that is missing. */
    if (halide_device_malloc(call, &flat.raw, PHG_INTERFACE())) return call->values[0] < 1e6 ? PHG_FAILED : PHG_NO_MEMORY;
    record->device = b->raw.device = flat.raw.device;
    record->device_interface = b->raw.device_interface = flat.raw.device_interface;
    return PHG_OK;
}

void phg_forget(phg_call *call, void *kept) {
    if (kept) halide_device_free(call, kept);
    free(kept);
}

static int copy(phg_call *call, void *to, const void *from, size_t size) {
    memcpy(to, from, size);
    return PHG_OK;
}

int phg_allocate(phg_call *call, phg_buffer *b, int type, int rank, const int64_t *box, void *kept) {
    int status = phg_describe(call, b, type, rank, box, 1);
    if (status || !kept) return status ? status : take(call, b, 0);
    b->raw.device = ((halide_buffer_t *)kept)->device;
    b->raw.device_interface = ((halide_buffer_t *)kept)->device_interface;
    return PHG_OK;
}

int phg_borrow(phg_call *call, phg_buffer *b, int type, int rank, const int64_t *box,
               const int64_t *extents, void *data, int role) {
    int64_t both[2 * PHG_MAX_RANK];
    phg_cover(both, rank, box, extents);
    int status = phg_describe(call, b, type, rank, both, 0);
    if (status || (status = take(call, b, (size_t)call->values[0]))) return status;
    b->raw.host = (uint8_t *)((halide_buffer_t *)b->block + 1);
    b->original = data;
    memcpy(b->extents, extents, rank * sizeof *extents);
    if (role != PHG_INPUT) return PHG_OK;
    phg_transfer(call, b, b->raw.host, 0, copy);
    b->raw.flags = halide_buffer_flag_host_dirty;
    return halide_copy_to_device(call, &b->raw, b->raw.device_interface) ? PHG_FAILED : PHG_OK;
}

int phg_deliver(phg_call *call, phg_buffer *b) {
    if (halide_copy_to_host(call, &b->raw)) return PHG_FAILED;
    return phg_transfer(call, b, b->raw.host, 1, copy);
}
#endif
