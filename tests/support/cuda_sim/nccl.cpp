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
int ncclBroadcast(Buffer, Buffer, size_t, int, int, Communicator *, cudaStream_t stream) { return communicate(stream); }
int ncclBcast(Buffer, size_t, int, int, Communicator *, cudaStream_t stream) { return communicate(stream); }

int ncclReduceScatter(Buffer, Buffer, size_t, int, int, Communicator *, cudaStream_t stream) {
  return communicate(stream);
}

int ncclAllGather(Buffer own, Buffer all, size_t count, int type, Communicator *communicator, cudaStream_t stream) {
  size_t bytes = count * BYTES_OF_TYPE[type];
  if (bytes <= LARGEST_GATHER)
    for (int rank = 0; rank < communicator->ranks; rank++) std::memmove(all + rank * bytes, own, bytes);
  return communicate(stream);
}
}
