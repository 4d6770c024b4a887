/* A stand-in for NVIDIA's driver, with the calls that Triton's launcher makes.
 *
 * It executes nothing. It refuses a launch that a card would refuse for its sizes, and counts the others.
 * SHARED_BYTES is the shared memory of a multiprocessor.
 */
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_THREADS = 1024, MOST_IN_Y_AND_Z = 65535, USUAL_SHARED_BYTES = 48 * 1024 };

struct CUfunc_st {
    unsigned shared_bytes; /* that a launch may ask for */
};

long stand_in_launches;
static char context;

CUresult cuCtxGetCurrent(CUcontext *current) {
    *current = (CUcontext)&context;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
        *value = SHARED_BYTES;
        break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
        *value = SHARED_BYTES - 1024;
        break;
    default:
        *value = 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = (CUmodule)image;
    return memcmp(image, "\177ELF", 4) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = malloc(sizeof **function);
    (*function)->shared_bytes = USUAL_SHARED_BYTES;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MOST_THREADS : 0;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        function->shared_bytes = value;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    *(CUdeviceptr *)value = pointer;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *launch, CUfunction function, void **arguments, void **extra) {
    if (launch->gridDimY > MOST_IN_Y_AND_Z || launch->gridDimZ > MOST_IN_Y_AND_Z ||
        launch->blockDimX > MOST_THREADS || launch->sharedMemBytes > function->shared_bytes)
        return CUDA_ERROR_INVALID_VALUE;
    stand_in_launches++;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = "the stand-in for libcuda refused the call";
    return CUDA_SUCCESS;
}

/* The launcher links to these, and Octavo's kernels never lead it to call them. */
CUresult cuCtxSetCurrent(CUcontext current) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *primary, CUdevice device) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDriverGetVersion(int *version) { return CUDA_ERROR_NOT_SUPPORTED; }
