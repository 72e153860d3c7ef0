/* A CUDA driver that runs no kernel. It checks each launch's shape, and fails when told to. */
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2 };

int module_error, launch_error, allocation_error, launches, blocks, depth;
void *last_stream;

int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &depth, 0; }
int cuCtxPushCurrent_v2(void *context) { return depth++, 0; }
int cuCtxPopCurrent_v2(void **context) { return depth--, 0; }
int cuModuleLoadDataEx(void **module, ...) { return *module = &depth, module_error; }
int cuMemFreeAsync(void *block, void *stream) { return blocks--, free(block), 0; }
int cuMemcpyAsync(void *to, void *from, size_t size, void *s) { return memcpy(to, from, size), 0; }

int cuMemAllocAsync(void **block, size_t size, void *stream) {
    return allocation_error ? allocation_error : (blocks++, *block = calloc(size, 1), 0);
}

int cuGetErrorName(int error, const char **name) {
    return *name = error == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_UNKNOWN", 0;
}

int cuLaunchKernel(void *kernel, int x, int y, int z, int width, int height, int layers, int shared,
                   void *stream, void **args, void **extra) {
    if (x < 1 || y < 1 || z < 1 || y > 65535 || z > 65535 || width * height * layers > 1024)
        return INVALID_VALUE;
    return launches++, last_stream = stream, launch_error;
}

#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cuInit) SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDeviceGetDefaultMemPool)
SUCCEEDS(cuMemPoolSetAttribute) SUCCEEDS(cuModuleGetFunction) SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuDeviceGetCount) SUCCEEDS(cuDeviceGetAttribute) SUCCEEDS(cuDeviceGetName)
SUCCEEDS(cuDeviceTotalMem_v2) SUCCEEDS(cuProfilerStop) SUCCEEDS(cuCtxGetApiVersion)
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuModuleLoadData) SUCCEEDS(cuPointerGetAttribute)

/* A call that is in place and asynchronous needs none of these. */
#define FORBIDDEN(name) int name(void) { abort(); }
FORBIDDEN(cuCtxCreate_v2) FORBIDDEN(cuCtxDestroy_v2) FORBIDDEN(cuCtxSynchronize)
FORBIDDEN(cuStreamSynchronize) FORBIDDEN(cuMemAlloc_v2) FORBIDDEN(cuMemFree_v2)
FORBIDDEN(cuMemcpyHtoD_v2) FORBIDDEN(cuMemcpyDtoH_v2) FORBIDDEN(cuMemcpyDtoD_v2)
FORBIDDEN(cuMemcpyHtoDAsync_v2) FORBIDDEN(cuMemcpyDtoHAsync_v2) FORBIDDEN(cuMemcpyDtoDAsync_v2)
FORBIDDEN(cuMemcpy3D_v2)
