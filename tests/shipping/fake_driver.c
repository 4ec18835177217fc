/* Stands in for libcuda.so.1, as an H100 that runs nothing. It prints each launch to stderr, with all its arguments.
   It is compiled against NVIDIA's own header, so it reads every record as the real driver would. */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    unsigned long long hash;
    char name[64];
    int shared_limit, count, sizes[256];
} Function;

static unsigned long long hashed(unsigned long long hash, const void *bytes, size_t count) {
    for (size_t index = 0; index < count; index++) hash = (hash ^ ((const unsigned char *)bytes)[index]) * 1099511628211u;
    return hash;
}

static int setting(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *found) {
    char later[128];
    void *self = dlopen("libcuda.so.1", RTLD_NOW);
    snprintf(later, sizeof later, "%s_v2", name);
    *function = dlsym(self, later) ? dlsym(self, later) : dlsym(self, name);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult code, const char **text) { return *text = "the fake driver refuses", CUDA_SUCCESS; }
CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
/* NVRTC asks for one if it finds a driver. */
CUresult cuGetExportTable(const void **table, const CUuuid *name) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDriverGetVersion(int *version) { return *version = setting("FAKE_CUDA", 99) * 1000, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { return strcpy(name, "Fake H100"), CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = (CUcontext)16, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { return CUDA_SUCCESS; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return *status = 0, CUDA_SUCCESS; }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) { return CUDA_SUCCESS; }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) { return memset(to, 0, bytes), CUDA_SUCCESS; }

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    static CUdeviceptr count;
    return *address = ++count << 40, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) {
    *value = name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR            ? 9
             : name == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT              ? setting("FAKE_SMS", 132)
             : name == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 227 * 1024
                                                                             : 0;
    return CUDA_SUCCESS;
}

/* A cubin has a record for each argument, with its place in the list and its size. */
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    const Elf64_Ehdr *header = image;
    const unsigned char *code = image;
    if (memcmp(image, ELFMAG, SELFMAG) || setting("FAKE_REFUSES", 0)) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    Function *function = calloc(1, sizeof *function);
    function->hash = hashed(1, image, header->e_shoff);
    for (size_t at = 0; at + 16 <= header->e_shoff; at++) {
        int is_wide = !memcmp(code + at, "\x04\x45\x0c\0\0\0\0\0", 8), place = code[at + 8];
        if (!is_wide && memcmp(code + at, "\x04\x17\x0c\0\0\0\0\0", 8)) continue;
        function->sizes[place] = is_wide ? code[at + 12] | code[at + 13] << 8 : (code[at + 14] | code[at + 15] << 8) >> 2;
        if (place >= function->count) function->count = place + 1;
    }
    return *module = (CUmodule)function, CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) { return free(module), CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    strncpy(((Function *)module)->name, name, 63);
    return *function = (CUfunction)module, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) {
    if (name == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) ((Function *)function)->shared_limit = value;
    return CUDA_SUCCESS;
}

/* A map holds its address, and a hash of all else. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *shape,
                                const cuuint64_t *strides, const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    int modes[] = {type, rank, interleave, swizzle, promotion, fill};
    unsigned long long hash = hashed(hashed(hashed(1, modes, sizeof modes), shape, 8 * rank), strides, 8 * (rank - 1));
    memset(map, 0, sizeof *map);
    map->opaque[0] = (size_t)address, map->opaque[1] = hashed(hashed(hash, box, 4 * rank), steps, 4 * rank);
    return (size_t)address % 16 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *shape,
                                 const cuuint64_t *strides, const int *lower, const int *upper, cuuint32_t channels,
                                 cuuint32_t pixels, const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                 CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    cuuint32_t box[5] = {channels, pixels};
    CUresult code = cuTensorMapEncodeTiled(map, type, rank, address, shape, strides, box, steps, interleave, swizzle, promotion, fill);
    map->opaque[2] = hashed(hashed(1, lower, 4 * (rank - 2)), upper, 4 * (rank - 2));
    return code;
}

CUresult cuTensorMapReplaceAddress(CUtensorMap *map, void *address) { return map->opaque[0] = (size_t)address, CUDA_SUCCESS; }

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction loaded, void **arguments, void **extra) {
    const Function *function = (const Function *)loaded;
    static char line[1 << 16];
    if ((int)config->sharedMemBytes > function->shared_limit) return CUDA_ERROR_INVALID_VALUE;
    char *end = line + sprintf(line, "launch %s %llx %u,%u,%u %u,%u,%u %u %p", function->name, function->hash, config->gridDimX,
                               config->gridDimY, config->gridDimZ, config->blockDimX, config->blockDimY, config->blockDimZ,
                               config->sharedMemBytes, (void *)config->hStream);
    for (unsigned index = 0; index < config->numAttrs; index++)
        end += sprintf(end, " %d=%d", config->attrs[index].id, config->attrs[index].value.programmaticStreamSerializationAllowed);
    for (int index = 0; index < function->count; index++)
        for (int at = 0; at < function->sizes[index]; at++)
            end += sprintf(end, at ? "%02x" : " %02x", ((const unsigned char *)arguments[index])[at]);
    fprintf(stderr, "%s\n", line);
    return CUDA_SUCCESS;
}
