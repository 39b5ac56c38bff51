/* libcudart.so.13 for the simulated GPUs. A launch checks its grid and computes nothing.
 *
 * Every call of the real library that is not defined here succeeds and does nothing.
 */
#include "device.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <limits.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define MAX_GRID_SIDE 65535
#define MAX_BLOCK_THREADS 1024
#define DRY_COPY_BYTES (1 << 24) /* a dry run skips larger copies, whose values nobody reads */

static __thread int current;
static __thread cudaError_t last_error;
static __thread dim3 next_grid, next_block;
static bool capturing; /* a CUDA graph */

/* Errors */

static cudaError_t noted(cudaError_t error) {
  if (error)
    last_error = error;
  return error;
}

static cudaError_t use_current(void) { return noted(use_device(current)); }

cudaError_t cudaPeekAtLastError(void) { return is_dead(current) ? use_current() : last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

#define ERROR(code, text) {code, #code, text}
static const struct error {
  cudaError_t code;
  const char *name, *text;
} errors[] = {
    ERROR(cudaSuccess, "no error"),
    ERROR(cudaErrorInvalidValue, "invalid argument"),
    ERROR(cudaErrorMemoryAllocation, "out of memory"),
    ERROR(cudaErrorInitializationError, "initialization error"),
    ERROR(cudaErrorInvalidConfiguration, "invalid configuration argument"),
    ERROR(cudaErrorInsufficientDriver,
          "CUDA driver version is insufficient for CUDA runtime version"),
    ERROR(cudaErrorNoDevice, "no CUDA-capable device is detected"),
    ERROR(cudaErrorInvalidDevice, "invalid device ordinal"),
    ERROR(cudaErrorOperatingSystem, "OS call failed or operation not supported on this OS"),
    ERROR(cudaErrorIllegalAddress, "an illegal memory access was encountered"),
    ERROR(cudaErrorAssert, "device-side assert triggered"),
    ERROR(cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing"),
    ERROR(cudaErrorUnknown, "unknown error"),
};

static const struct error *described(cudaError_t code) {
  const struct error *error = errors;
  while (error->code != code && error->code != cudaErrorUnknown)
    error++;
  return error;
}

const char *cudaGetErrorName(cudaError_t code) { return described(code)->name; }
const char *cudaGetErrorString(cudaError_t code) { return described(code)->text; }

/* Devices. They have the properties of an A100. */

cudaError_t cudaGetDeviceCount(int *count) {
  cudaError_t error = start_driver();
  *count = error ? 0 : visible_devices();
  return noted(error);
}

cudaError_t cudaGetDevice(int *ordinal) {
  *ordinal = current;
  return noted(start_driver());
}

cudaError_t cudaSetDevice(int ordinal) {
  cudaError_t error = start_driver();
  if (error || ordinal >= visible_devices())
    return noted(error ? error : cudaErrorInvalidDevice);
  use_device(current = ordinal); /* since CUDA 12, this call makes the context */
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
  *version = driver_version();
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int ordinal) {
  *properties = (struct cudaDeviceProp){
      .name = "Simulated GPU",
      .major = 8,
      .totalGlobalMem = total_memory(),
      .l2CacheSize = 40 << 20,
      .multiProcessorCount = 108,
      .warpSize = 32,
      .maxGridSize = {INT_MAX, MAX_GRID_SIDE, MAX_GRID_SIDE},
      .maxThreadsDim = {MAX_BLOCK_THREADS, MAX_BLOCK_THREADS, 64},
      .maxThreadsPerBlock = MAX_BLOCK_THREADS,
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .sharedMemPerBlock = 48 << 10,
      .sharedMemPerBlockOptin = 163 << 10,
      .sharedMemPerMultiprocessor = 164 << 10,
  };
  return noted(start_driver());
}

static int attribute_of(const struct cudaDeviceProp *device, enum cudaDeviceAttr attribute) {
  switch (attribute) {
  case cudaDevAttrComputeCapabilityMajor: return device->major;
  case cudaDevAttrComputeCapabilityMinor: return device->minor;
  case cudaDevAttrMultiProcessorCount: return device->multiProcessorCount;
  case cudaDevAttrWarpSize: return device->warpSize;
  case cudaDevAttrMaxGridDimX: return device->maxGridSize[0];
  case cudaDevAttrMaxSharedMemoryPerBlock: return device->sharedMemPerBlock;
  case cudaDevAttrMaxSharedMemoryPerBlockOptin: return device->sharedMemPerBlockOptin;
  default: return device->maxThreadsPerBlock;
  }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int ordinal) {
  struct cudaDeviceProp device;
  cudaError_t error = cudaGetDeviceProperties(&device, ordinal);
  *value = attribute_of(&device, attribute);
  return error;
}

static int succeed(void) { return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
  void *found = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  *function = found ? found : succeed;
  if (result)
    *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

/* Memory */

cudaError_t cudaMalloc(void **address, size_t size) {
  cudaError_t error = use_current();
  *address = NULL;
  return error || !size ? error : noted(allocate(current, size, address));
}

cudaError_t cudaFree(void *address) {
  release(address);
  return use_current();
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) {
  return posix_memalign(address, 4096, size) ? noted(cudaErrorMemoryAllocation) : use_current();
}

cudaError_t cudaFreeHost(void *address) {
  free(address);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *total = total_memory();
  *available = *total - used_memory(current);
  return use_current();
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *at) {
  *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
  return cudaSuccess;
}

static bool is_skipped(size_t size) { return size > DRY_COPY_BYTES && setting("CUDA_FAKE_DRY", 0); }

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  cudaError_t error = use_current();
  if (!error && !is_skipped(size))
    memmove(to, from, size);
  return error;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  cudaError_t error = cudaDeviceSynchronize();
  return error ? error : cudaMemcpyAsync(to, from, size, kind, NULL);
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t size, cudaStream_t stream) {
  cudaError_t error = use_current();
  if (!error && !is_skipped(size))
    memset(to, byte, size);
  return error;
}

cudaError_t cudaMemset(void *to, int byte, size_t size) {
  return cudaMemsetAsync(to, byte, size, NULL);
}

/* Streams, events and graphs. All work is done at once, but an event says so only after a wait. */

static void *new_handle(void) {
  static _Atomic uintptr_t latest;
  return (void *)(latest += 64);
}

cudaError_t cudaDeviceSynchronize(void) {
  return noted(capturing ? cudaErrorStreamCaptureUnsupported : wait_for_device(current));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return cudaDeviceSynchronize(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return cudaDeviceSynchronize(); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  *stream = new_handle();
  return use_current();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  *event = calloc(1, sizeof(long)); /* the first count of waits at which it has happened */
  return use_current();
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  free(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *(long *)event = waits() + 1;
  return use_current();
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  cudaError_t error = use_current();
  return error || waits() >= *(long *)event ? error : cudaErrorNotReady;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  capturing = true;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  capturing = false;
  *graph = new_handle();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return use_current();
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *count) {
  if (id)
    *id = 1;
  if (graph)
    *graph = (cudaGraph_t)&capturing;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *made, cudaGraph_t graph,
                                 unsigned long long flags) {
  *made = new_handle();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *made, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(made, graph, flags);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  *count = 1;
  return cudaSuccess;
}

/* Kernels. The calls that begin with two underscores are those that nvcc makes of `<<<...>>>`. */

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
  *attributes = (struct cudaFuncAttributes){
      .ptxVersion = 80, .binaryVersion = 80, .numRegs = 32, .maxThreadsPerBlock = MAX_BLOCK_THREADS};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel,
                                                          int threads, size_t shared) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel,
                                                                   int threads, size_t shared,
                                                                   unsigned flags) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared);
}

static cudaError_t launch(dim3 grid, dim3 block) {
  uint64_t threads = (uint64_t)block.x * block.y * block.z;
  bool is_empty = !(grid.x && grid.y && grid.z && threads);
  bool is_too_large = grid.x > INT_MAX || grid.y > MAX_GRID_SIDE || grid.z > MAX_GRID_SIDE ||
                      threads > MAX_BLOCK_THREADS;
  cudaError_t error = use_current();
  return error || !(is_empty || is_too_large) ? error : noted(cudaErrorInvalidConfiguration);
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                             size_t shared, cudaStream_t stream) {
  return launch(grid, block);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel,
                                void **arguments) {
  return launch(config->gridDim, config->blockDim);
}

cudaError_t __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block) {
  return launch(grid, block);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block) {
  next_grid = grid;
  next_block = block;
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
  *grid = next_grid;
  *block = next_block;
  *shared = 0;
  *stream = NULL;
  return cudaSuccess;
}

void **__cudaRegisterFatBinary(void *binary) {
  static void *handle;
  return &handle;
}
