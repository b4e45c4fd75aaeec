// The state of the simulated machine: two GPUs whose streams are queues of work that only takes time.
#pragma once
#include <cuda_runtime_api.h>

#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <vector>

constexpr int GPUS = 2;
constexpr double KERNEL_SECONDS = 2e-6;

struct CUstream_st {
  int gpu;
  double idle_at = 0;  // when the work that is queued on it will be done
  bool capturing = false;
};

struct CUevent_st {
  int gpu;
  double done_at = 0;
  bool captured = false;
};

struct Allocation {
  size_t bytes;
  cudaMemoryType type;
  int gpu;
};

// A copy into pinned memory, whose bytes appear only when its stream gets to it.
struct Transfer {
  double done_at;
  void *target;
  std::string bytes;
};

// A graph capture. One can be in progress at a time.
struct Capture {
  unsigned long long id = 0;
  bool active = false, spoiled = false;
  cudaStreamCaptureMode mode;
  pthread_t thread;
  double seconds = 0;
};

struct Machine {
  std::mutex mutex;
  std::map<std::string, long, std::less<>> counts;
  std::map<char *, Allocation> memory;
  std::list<CUstream_st> streams;  // first the default stream of each GPU
  std::vector<Transfer> transfers;
  std::deque<double> launches;  // when each of the latest will be done
  Capture capture;
  double skipped_seconds = 0, collective_seconds = 1e-4, network_idle_at = 0;
  bool has_context[GPUS] = {}, forked = false, broken = false;
};

extern thread_local int current_gpu;

// Holds the machine's lock for one call of the API, and counts the call under its name.
class Call {
 public:
  explicit Call(const char *name);
  Machine *operator->() { return &machine; }

  void count(const char *name, long amount = 1);
  double now();
  CUstream_st &stream(cudaStream_t handle);
  double enqueue(cudaStream_t handle, double seconds);  // returns when the work will be done
  cudaError_t launch(cudaStream_t handle, double seconds);
  cudaError_t synchronize(double until);
  void finish_transfers();
  bool spoils_capture();

 private:
  void sleep_until(double moment);
  Machine &machine;
  std::unique_lock<std::mutex> lock;
};

extern thread_local cudaStreamCaptureMode thread_capture_mode;
