// The CUDA runtime: devices, memory, streams, events, graphs and launches.
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>

#include "machine.h"

constexpr size_t GPU_BYTES = 80ull << 30;
constexpr size_t LARGEST_MOVE = 16 << 20;  // larger blocks are weights, whose values mean nothing here
constexpr double BUS_BYTES_PER_SECOND = 25e9, MEMORY_BYTES_PER_SECOND = 2e12;
constexpr int NOT_YET_ARRIVED = 0x5a;

struct CUgraph_st {
  double seconds;
};

static cudaDeviceProp h100(int gpu) {
  cudaDeviceProp card = {};
  std::strcpy(card.name, "NVIDIA H100 80GB HBM3");
  std::memset(card.uuid.bytes, 0xc0 + gpu, sizeof card.uuid.bytes);
  card.major = 9, card.multiProcessorCount = 132, card.warpSize = 32;
  card.totalGlobalMem = GPU_BYTES, card.l2CacheSize = 50 << 20;
  card.maxThreadsPerBlock = 1024, card.maxThreadsPerMultiProcessor = 2048, card.maxBlocksPerMultiProcessor = 32;
  card.regsPerBlock = card.regsPerMultiprocessor = 64 << 10;
  card.sharedMemPerBlock = 48 << 10, card.sharedMemPerBlockOptin = 227 << 10;
  card.sharedMemPerMultiprocessor = 228 << 10;
  std::ranges::copy(std::array{1024, 1024, 64}, card.maxThreadsDim);
  std::ranges::copy(std::array{INT_MAX, 65535, 65535}, card.maxGridSize);
  return card;
}

static const Allocation *allocation_at(Call &call, const void *address) {
  auto after = call->memory.upper_bound((char *)address);
  if (after == call->memory.begin()) return nullptr;
  auto &[start, allocation] = *std::prev(after);
  return address < start + allocation.bytes ? &allocation : nullptr;
}

static size_t free_bytes(Call &call) {
  size_t used = 0;
  for (auto &[start, allocation] : call->memory)
    if (allocation.type == cudaMemoryTypeDevice && allocation.gpu == current_gpu) used += allocation.bytes;
  return GPU_BYTES - used;
}

static cudaError_t allocate(Call &call, void **address, size_t bytes, cudaMemoryType type) {
  bytes = std::max<size_t>(bytes, 1);
  if (type == cudaMemoryTypeDevice && bytes > free_bytes(call)) return cudaErrorMemoryAllocation;
  *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return cudaErrorMemoryAllocation;
  call->memory[(char *)*address] = {bytes, type, current_gpu};
  call->has_context[current_gpu] = true;
  return cudaSuccess;
}

static cudaStreamCaptureStatus capture_status(Call &call, cudaStream_t stream) {
  if (!call.stream(stream).capturing) return cudaStreamCaptureStatusNone;
  return call->capture.spoiled ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

template <typename T, typename V>
static cudaError_t answer(T *place, V value) {
  if (place) *place = value;
  return cudaSuccess;
}

// Opens a call that fails in a forked child, as real ones do once the parent has a context.
#define ENTER          \
  Call call(__func__); \
  if (call->forked) return cudaErrorInitializationError

extern "C" {

// Devices

cudaError_t cudaDriverGetVersion(int *version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int *version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int *count) { return answer(count, GPUS); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *card, int gpu) { return answer(card, h100(gpu)); }
cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) { return answer(can, 0); }
const char *cudaGetErrorName(cudaError_t) { return "cudaErrorSimulated"; }

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorInitializationError: return "CUDA was used in a forked child";
    case cudaErrorIllegalAddress: return "the device is broken";
    case cudaErrorStreamCaptureUnsupported: return "this call is not allowed during a graph capture";
    case cudaErrorStreamCaptureInvalidated: return "a call that is not allowed spoiled the graph capture";
    default: return "an error of the simulated device";
  }
}

cudaError_t cudaGetDevice(int *gpu) {
  ENTER;
  return answer(gpu, current_gpu);
}

cudaError_t cudaSetDevice(int gpu) {
  ENTER;
  call->has_context[current_gpu = gpu] = true;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int gpu) {
  cudaDeviceProp card = h100(gpu);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return answer(value, card.major);
    case cudaDevAttrComputeCapabilityMinor: return answer(value, card.minor);
    case cudaDevAttrMultiProcessorCount: return answer(value, card.multiProcessorCount);
    case cudaDevAttrWarpSize: return answer(value, card.warpSize);
    case cudaDevAttrMaxThreadsPerMultiProcessor: return answer(value, card.maxThreadsPerMultiProcessor);
    case cudaDevAttrMaxGridDimX: return answer(value, card.maxGridSize[0]);
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return answer(value, card.maxGridSize[1]);
    case cudaDevAttrMaxSharedMemoryPerBlock: return answer(value, card.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return answer(value, card.sharedMemPerBlockOptin);
    default: return answer(value, card.maxThreadsPerBlock);
  }
}

cudaError_t cudaDeviceSynchronize() {
  ENTER;
  double last = 0;
  for (CUstream_st &stream : call->streams)
    if (stream.gpu == current_gpu) last = std::max(last, stream.idle_at);
  return call.synchronize(last);
}

// Memory. The device's is the host's own, so copies are real.

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  ENTER;
  *total = GPU_BYTES;
  return answer(free, free_bytes(call));
}

cudaError_t cudaMalloc(void **address, size_t bytes) {
  ENTER;
  return allocate(call, address, bytes, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned) {
  ENTER;
  if (call.spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  call.count("pinned bytes", bytes);
  return allocate(call, address, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void *address) {
  ENTER;
  if (auto freed = call->memory.extract((char *)address)) munmap(address, freed.mapped().bytes);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *address) {
  ENTER;
  const Allocation *allocation = allocation_at(call, address);
  attributes->device = allocation ? allocation->gpu : 0;
  return answer(&attributes->type, allocation ? allocation->type : cudaMemoryTypeUnregistered);
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  ENTER;
  double rate = kind == cudaMemcpyDeviceToDevice ? MEMORY_BYTES_PER_SECOND : BUS_BYTES_PER_SECOND;
  double done_at = call.enqueue(stream, KERNEL_SECONDS + bytes / rate);
  if (kind == cudaMemcpyDeviceToHost && allocation_at(call, target)) {
    call->transfers.push_back({done_at, target, std::string((const char *)source, bytes)});
    std::memset(target, NOT_YET_ARRIVED, bytes);
    return cudaSuccess;
  }
  if (bytes <= LARGEST_MOVE) std::memmove(target, source, bytes);
  return kind == cudaMemcpyDeviceToHost ? call.synchronize(done_at) : cudaSuccess;  // memory that is not pinned
}

cudaError_t cudaMemcpyPeerAsync(void *target, int, const void *source, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t bytes, cudaStream_t stream) {
  ENTER;
  if (bytes <= LARGEST_MOVE) std::memset(target, value, bytes);
  return call.launch(stream, KERNEL_SECONDS);
}

// Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  answer(least, 0);
  return answer(greatest, -5);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
  ENTER;
  return answer(stream, &call->streams.emplace_back(CUstream_st{current_gpu}));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ENTER;
  return call.synchronize(call.stream(stream).idle_at);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  ENTER;
  if (call.spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  bool idle = call.stream(stream).idle_at <= call.now();
  call.finish_transfers();
  return idle ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  ENTER;
  CUstream_st &stream = call.stream(handle);
  stream.capturing |= event->captured && call->capture.active;
  stream.idle_at = std::max(stream.idle_at, event->done_at);
  return cudaSuccess;
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
  ENTER;
  return answer(event, new CUevent_st{current_gpu});
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  ENTER;
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  ENTER;
  CUstream_st &stream = call.stream(handle);
  if (stream.gpu != event->gpu) return cudaErrorInvalidResourceHandle;
  *event = {event->gpu, std::max(stream.idle_at, call.now()), stream.capturing};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  ENTER;
  if (call.spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  if (call->broken) return cudaErrorIllegalAddress;
  if (event->captured) return cudaErrorCapturedEvent;
  bool done = event->done_at <= call.now();
  call.finish_transfers();
  return done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  ENTER;
  return call.synchronize(event->done_at);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  ENTER;
  if (start->gpu != end->gpu) return cudaErrorInvalidResourceHandle;
  if (std::max(start->done_at, end->done_at) > call.now()) return cudaErrorNotReady;
  return answer(milliseconds, 1e3 * (end->done_at - start->done_at));
}

// Graphs. A graph is only the time that its work takes.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  std::swap(*mode, thread_capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  ENTER;
  call->capture = {.id = call->capture.id + 1, .active = true, .mode = mode, .thread = pthread_self()};
  call.stream(stream).capturing = true;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *graph) {
  ENTER;
  for (CUstream_st &stream : call->streams) stream.capturing = false;
  call->capture.active = false;
  return call->capture.spoiled ? cudaErrorStreamCaptureInvalidated : answer(graph, new CUgraph_st{call->capture.seconds});
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  ENTER;
  return answer(status, capture_status(call, stream));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *, const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *dependencies) {
  ENTER;
  answer(id, call->capture.id);
  answer(dependencies, 0);
  return answer(status, capture_status(call, stream));
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t *, size_t *count) { return answer(count, 1); }

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph, unsigned long long) {
  return answer(runnable, (cudaGraphExec_t)graph);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  ENTER;
  return call.launch(stream, ((cudaGraph_t)runnable)->seconds);
}

// Kernels. They compute nothing.

static thread_local cudaStream_t configured_stream;  // of the <<<...>>> that is being launched

cudaError_t cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t stream) {
  ENTER;
  return call.launch(stream, KERNEL_SECONDS);
}

cudaError_t __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, 0, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, arguments, 0, config->stream);
}

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  return answer(&configured_stream, stream);
}

cudaError_t __cudaPopCallConfiguration(dim3 *, dim3 *, size_t *, cudaStream_t *stream) {
  return answer(stream, configured_stream);
}

void **__cudaRegisterFatBinary(void *) {
  static void *binary;
  return &binary;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *kernel, const void *) {
  kernel->sharedSizeBytes = kernel->constSizeBytes = kernel->localSizeBytes = 0;
  kernel->maxThreadsPerBlock = 1024, kernel->numRegs = 32, kernel->ptxVersion = kernel->binaryVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *, int, size_t) {
  return answer(blocks, 2);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int, size_t, unsigned) {
  return answer(blocks, 2);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult *result) {
  static auto succeed = +[] { return 0; };
  void *own = dlsym(RTLD_DEFAULT, name);
  *function = own ? own : (void *)succeed;
  return answer(result, cudaDriverEntryPointSuccess);
}
}
