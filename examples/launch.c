/* Runs one layer from C, with only the CUDA driver. It reads the input and then the weight, and writes the output.

       tilewright compile --target sm90 -o kernels conv2d n=8 c=64 k=64 size=56 taps=3 padding=1 activation=relu
       cc -Ikernels -I/usr/local/cuda/include examples/launch.c kernels/kernels.c -lcuda -o launch
       cat input.bin weight.bin | ./launch > output.bin
*/
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

static void fail(const char *message) {
    fprintf(stderr, "launch: %s\n", message);
    exit(1);
}

/* Our functions pass the driver's codes on, so one check serves both. */
static void check(int code) {
    if (code) fail(tw_error_text(code));
}

static void *on_host(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) fail("the host is out of memory");
    return memory;
}

static void *on_device(size_t bytes) {
    CUdeviceptr address = 0;
    if (bytes) check(cuMemAlloc(&address, bytes));
    return (void *)address;
}

static void *uploaded(size_t bytes) {
    void *values = on_host(bytes), *array = on_device(bytes);
    if (fread(values, 1, bytes, stdin) != bytes) fail("stdin must hold the input and then the weight");
    check(cuMemcpyHtoD((CUdeviceptr)array, values, bytes));
    free(values);
    return array;
}

int main(void) {
    CUdevice device;
    CUcontext context;
    check(cuInit(0));
    check(cuDeviceGet(&device, 0));
    check(cuDevicePrimaryCtxRetain(&context, device));
    check(cuCtxSetCurrent(context));

    tw_kernels *kernels;
    check(tw_load(&kernels));
    void *input = uploaded(TW_CONV2D_1_INPUT_BYTES);
    void *weight = uploaded(TW_CONV2D_1_WEIGHT_BYTES);
    void *output = on_device(TW_CONV2D_1_OUTPUT_BYTES);
    void *workspace = on_device(tw_conv2d_1_workspace_bytes());
    check(tw_conv2d_1(kernels, input, weight, output, workspace, NULL));

    /* The copy waits for the default stream. */
    void *values = on_host(TW_CONV2D_1_OUTPUT_BYTES);
    check(cuMemcpyDtoH(values, (CUdeviceptr)output, TW_CONV2D_1_OUTPUT_BYTES));
    if (fwrite(values, 1, TW_CONV2D_1_OUTPUT_BYTES, stdout) != TW_CONV2D_1_OUTPUT_BYTES) fail("cannot write the output");
    free(values);
    tw_unload(kernels);
    return 0;
}
