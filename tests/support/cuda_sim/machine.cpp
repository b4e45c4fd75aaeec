// The machine's clock and queues, and the controls that tests use.
#include "machine.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

constexpr size_t LAUNCH_QUEUE = 1024;  // a real driver makes the host wait at about this depth

thread_local int current_gpu = 0;
thread_local cudaStreamCaptureMode thread_capture_mode = cudaStreamCaptureModeGlobal;

static Machine &the_machine() {
  static Machine *machine = [] {
    auto *made = new Machine;  // never freed, since torch calls CUDA from its own destructors
    for (int gpu = 0; gpu < GPUS; gpu++) made->streams.push_back({gpu});
    auto in_child = [] {
      Machine &own = the_machine();
      own.forked = std::count(own.has_context, own.has_context + GPUS, true);
      own.mutex.unlock();
    };
    pthread_atfork([] { the_machine().mutex.lock(); }, [] { the_machine().mutex.unlock(); }, in_child);
    return made;
  }();
  return *machine;
}

Call::Call(const char *name) : machine(the_machine()), lock(machine.mutex) { count(name); }

void Call::count(const char *name, long amount) {
  auto known = machine.counts.find(name);
  (known == machine.counts.end() ? machine.counts[name] : known->second) += amount;
}

double Call::now() {
  std::chrono::duration<double> elapsed = std::chrono::steady_clock::now().time_since_epoch();
  return elapsed.count() + machine.skipped_seconds;
}

CUstream_st &Call::stream(cudaStream_t handle) {
  bool is_default = !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  return is_default ? *std::next(machine.streams.begin(), current_gpu) : *handle;
}

double Call::enqueue(cudaStream_t handle, double seconds) {
  CUstream_st &queue = stream(handle);
  if (queue.capturing)
    machine.capture.seconds += seconds;
  else
    queue.idle_at = std::max(queue.idle_at, now()) + seconds;
  return queue.idle_at;
}

cudaError_t Call::launch(cudaStream_t handle, double seconds) {
  count("kernels");
  machine.launches.push_back(enqueue(handle, seconds));
  if (machine.launches.size() > LAUNCH_QUEUE) {
    double oldest = machine.launches.front();
    machine.launches.pop_front();
    sleep_until(oldest);
  }
  return cudaSuccess;
}

void Call::sleep_until(double moment) {
  for (double left; (left = moment - now()) > 0;) {
    lock.unlock();
    // The last stretch is spun, as CUDA does, because a sleep overshoots it.
    if (left > 2e-4) std::this_thread::sleep_for(std::chrono::duration<double>(left - 1e-4));
    lock.lock();
  }
}

cudaError_t Call::synchronize(double until) {
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  count("syncs");
  sleep_until(until);
  finish_transfers();
  return cudaSuccess;
}

void Call::finish_transfers() {
  double moment = now();
  std::erase_if(machine.transfers, [moment](Transfer &transfer) {
    if (transfer.done_at > moment) return false;
    std::memcpy(transfer.target, transfer.bytes.data(), transfer.bytes.size());
    return true;
  });
}

// For a call that CUDA forbids during a capture, by the rules of cudaThreadExchangeStreamCaptureMode.
bool Call::spoils_capture() {
  Capture &capture = machine.capture;
  if (!capture.active || capture.mode == cudaStreamCaptureModeRelaxed) return false;
  if (thread_capture_mode == cudaStreamCaptureModeRelaxed) return false;
  bool both_global = capture.mode == cudaStreamCaptureModeGlobal && thread_capture_mode == cudaStreamCaptureModeGlobal;
  if (!both_global && !pthread_equal(capture.thread, pthread_self())) return false;
  return capture.spoiled = true;
}

extern "C" {

long simCount(const char *name) { return Call(__func__)->counts[name]; }

void simOccupy(cudaStream_t stream, double seconds) { Call(__func__).launch(stream, seconds); }

void simSetCollectiveSeconds(double seconds) { Call(__func__)->collective_seconds = seconds; }

void simSetBroken(int broken) { Call(__func__)->broken = broken; }

void simSkipAhead() {
  Call call(__func__);
  for (CUstream_st &stream : call->streams) call->skipped_seconds += std::max(0.0, stream.idle_at - call.now());
  call.finish_transfers();
}
}
