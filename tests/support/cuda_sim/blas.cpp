// cuBLAS. A product takes the time that its FLOPs need, and they are counted, as a witness for the agent's count.
#include <cmath>

#include "machine.h"

constexpr double FLOPS_PER_SECOND = 600e12;

struct Blas {
  cudaStream_t stream = nullptr;
};

struct Layout {
  double elements;
};

using Any = void *;

static int multiply(cudaStream_t stream, double multiply_adds) {
  Call call("products");
  call.count("product flops", std::lround(2 * multiply_adds));
  return call.launch(stream, KERNEL_SECONDS + 2 * multiply_adds / FLOPS_PER_SECOND);
}

// Each declares its arguments only as far as the last one that it reads.
extern "C" {

int cublasCreate_v2(Blas **blas) {
  *blas = new Blas;
  return 0;
}

int cublasSetStream_v2(Blas *blas, cudaStream_t stream) {
  blas->stream = stream;
  return 0;
}

int cublasSgemm_v2(Blas *blas, int, int, int m, int n, int k) { return multiply(blas->stream, double(m) * n * k); }

int cublasGemmEx(Blas *blas, int, int, int m, int n, int k) { return multiply(blas->stream, double(m) * n * k); }

int cublasSgemmStridedBatched(Blas *blas, int, int, int m, int n, int k, Any /* alpha */, Any /* A */, int, long long,
                              Any /* B */, int, long long, Any /* beta */, Any /* C */, int, long long, int batch) {
  return multiply(blas->stream, double(m) * n * k * batch);
}

int cublasGemmStridedBatchedEx(Blas *blas, int, int, int m, int n, int k, Any /* alpha */, Any /* A */, int, int,
                               long long, Any /* B */, int, int, long long, Any /* beta */, Any /* C */, int, int,
                               long long, int batch) {
  return multiply(blas->stream, double(m) * n * k * batch);
}

int cublasLtMatrixLayoutCreate(Layout **layout, int /* type */, uint64_t rows, uint64_t columns) {
  *layout = new Layout{double(rows) * columns};
  return 0;
}

int cublasLtMatrixLayoutDestroy(Layout *layout) {
  delete layout;
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(Any, Any, Layout *, Layout *, Layout *, Layout *, Any, int, Any, int *found) {
  *found = 1;
  return 0;
}

int cublasLtMatmul(Any, Any, Any /* alpha */, Any, Layout *left, Any, Layout *right, Any /* beta */, Any, Layout *, Any,
                   Layout *result, Any /* algorithm */, Any /* workspace */, size_t, cudaStream_t stream) {
  return multiply(stream, std::sqrt(left->elements * right->elements * result->elements));  // of mk, kn and mn
}

size_t cudnnGetVersion() { return 99900; }  // torch refuses an older one than it was built with
}
