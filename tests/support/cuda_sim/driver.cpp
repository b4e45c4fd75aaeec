// The few calls of the CUDA driver that torch and Triton need an answer from.
#include <cuda.h>

#include "machine.h"

static char handle;  // stands for any context or function, since callers only check that there is one

extern "C" {

CUresult cuDevicePrimaryCtxGetState(CUdevice gpu, unsigned *flags, int *active) {
  *flags = 0, *active = Call(__func__)->has_context[gpu];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = (CUcontext)&handle;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule, const char *) {
  *function = (CUfunction)&handle;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice gpu) {
  return (CUresult)cudaDeviceGetAttribute(value, (cudaDeviceAttr)attribute, gpu);
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *device_pointer, CUpointer_attribute, CUdeviceptr pointer) {
  *(CUdeviceptr *)device_pointer = pointer;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void **, void **) {
  return (CUresult)Call(__func__).launch(stream, KERNEL_SECONDS);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction, void **, void **) {
  return (CUresult)Call(__func__).launch(config->hStream, KERNEL_SECONDS);
}
}
