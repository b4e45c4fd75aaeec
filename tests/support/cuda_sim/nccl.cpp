// NCCL for one real rank. The others hold the same data as it does, and are only a delay.
#include <algorithm>
#include <cstring>

#include "machine.h"

constexpr int VERSION = 22907;
constexpr size_t LARGEST_GATHER = 1 << 16;  // larger ones are of weights, whose values mean nothing here
constexpr size_t BYTES_OF_TYPE[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // in the order of ncclDataType_t

struct Communicator {
  int ranks;
};

using Buffer = char *;

static thread_local std::string own_broadcast;  // what this rank has sent in the group so far

// The network carries one collective at a time, whichever streams they are on.
static int communicate(cudaStream_t stream) {
  Call call("collectives");
  CUstream_st &queue = call.stream(stream);
  queue.idle_at = std::max(queue.idle_at, call->network_idle_at);
  call->network_idle_at = std::max(queue.idle_at, call.now()) + call->collective_seconds;
  return call.launch(stream, call->collective_seconds);
}

template <typename T>
static int answer(T *place, T value) {
  *place = value;
  return 0;
}

extern "C" {

int ncclGetVersion(int *version) { return answer(version, VERSION); }
int ncclCommInitRank(Communicator **made, int ranks) { return answer(made, new Communicator{ranks}); }
int ncclCommInitRankConfig(Communicator **made, int ranks) { return ncclCommInitRank(made, ranks); }
int ncclCommSplit(Communicator *whole, int, int, Communicator **made) { return ncclCommInitRank(made, whole->ranks); }
int ncclCommCount(Communicator *communicator, int *ranks) { return answer(ranks, communicator->ranks); }
int ncclCommGetAsyncError(Communicator *, int *error) { return answer(error, 0); }

int ncclAllReduce(Buffer, Buffer, size_t, int, int, Communicator *, cudaStream_t stream) { return communicate(stream); }
int ncclBcast(Buffer, size_t, int, int, Communicator *, cudaStream_t stream) { return communicate(stream); }

int ncclSend(Buffer, size_t, int, int, Communicator *, cudaStream_t stream) { return communicate(stream); }
int ncclRecv(Buffer, size_t, int, int, Communicator *, cudaStream_t stream) { return communicate(stream); }
int ncclAlltoAll(Buffer, Buffer, size_t, int, Communicator *, cudaStream_t stream) { return communicate(stream); }
int ncclGather(Buffer, Buffer, size_t, int, int, Communicator *, cudaStream_t stream) { return communicate(stream); }

int ncclReduce(Buffer, Buffer, size_t, int, int, int, Communicator *, cudaStream_t stream) {
  return communicate(stream);
}

int ncclReduceScatter(Buffer, Buffer, size_t, int, int, Communicator *, cudaStream_t stream) {
  return communicate(stream);
}

// The backend nccl2 gathers into a list with a group of broadcasts, one from each rank.
int ncclBroadcast(Buffer sent, Buffer received, size_t count, int type, int root, Communicator *, cudaStream_t stream) {
  size_t bytes = count * BYTES_OF_TYPE[type];
  if (root == 0 && bytes <= LARGEST_GATHER) own_broadcast.assign(sent, bytes);
  if (own_broadcast.size() == bytes) std::memcpy(received, own_broadcast.data(), bytes);
  return communicate(stream);
}

int ncclGroupEnd() {
  own_broadcast.clear();
  return 0;
}

int ncclAllGather(Buffer own, Buffer all, size_t count, int type, Communicator *communicator, cudaStream_t stream) {
  size_t bytes = count * BYTES_OF_TYPE[type];
  if (bytes <= LARGEST_GATHER)
    for (int rank = 0; rank < communicator->ranks; rank++) std::memmove(all + rank * bytes, own, bytes);
  return communicate(stream);
}

// The backend nccl2 calls these twins. They take one more argument, of settings, which mean nothing here.
#define WITH_SETTINGS(name) decltype(name) name##Config __attribute__((alias(#name)))
WITH_SETTINGS(ncclAllGather);
WITH_SETTINGS(ncclAllReduce);
WITH_SETTINGS(ncclAlltoAll);
WITH_SETTINGS(ncclBroadcast);
WITH_SETTINGS(ncclGather);
WITH_SETTINGS(ncclReduce);
WITH_SETTINGS(ncclReduceScatter);
}
