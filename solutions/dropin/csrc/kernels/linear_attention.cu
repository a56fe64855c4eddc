/**
 * @file
 * @brief The kernel of Sana's linear attention. A block takes one head, in two passes.
 *
 * The first pass shrinks all keys and values to a matrix of 32 by 33, whose last column sums the
 * keys. The second multiplies each query by it. That is too little work to need the tensor cores.
 */
#include <cuda_runtime.h>

#include <cstdint>

#include "device/grid.cuh"
#include "device/launch.cuh"
#include "device/packed.cuh"
#include "device/predicated.cuh"
#include "operators/linear_attention.h"

namespace workbook::linear_attention {
namespace {

constexpr int kWarps = 8;
constexpr int kRow = kHeadSize + 4;  // The padding spreads a warp's rows over the banks.
static_assert(kHeadSize == kWarpSize, "A lane stands for a channel, or for a token.");

using Rows = float[kWarpSize][kRow];

/// Unlike fmaxf, it keeps a NaN.
__device__ float relu(float x) { return x < 0.0F ? 0.0F : x; }

/// Copies the head at @p source to @p row through @p map, or zeros unless it @p exists.
template <typename T, typename Map>
__device__ void stage(float* row, const T* source, bool exists, Map map) {
  constexpr int kSize = kVectorSize<T>;
  Packed<T> vectors[kHeadSize / kSize];
#pragma unroll
  for (int i = 0; i < kHeadSize; i += kSize) vectors[i / kSize].load_if(exists, source + i);
#pragma unroll
  for (int i = 0; i < kHeadSize; i += 4) {
    Vector<float, 4> four;
#pragma unroll
    for (int j = 0; j < 4; ++j) four[j] = map(vectors[i / kSize].floats()[i % kSize + j], i + j);
    store_vector(row + i, four);
  }
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize, 2) linear_attention_kernel(const Args args) {
  __shared__ alignas(kVectorBytes) Rows staged[kWarps];  // Each warp's tokens, or its matrix.
  __shared__ Rows matrix;
  const int lane = static_cast<int>(threadIdx.x) % kWarpSize;
  const int warp = static_cast<int>(threadIdx.x) / kWarpSize;
  const unsigned sample = blockIdx.x / args.heads;
  const unsigned head = blockIdx.x % args.heads;
  Rows& own = staged[warp];
  pdl_wait();

  // A lane sums one row of the matrix, over its warp's tokens.
  float sums[kHeadSize + 1] = {};
  for (int first = warp * kWarpSize; first < args.keys; first += kWarps * kWarpSize) {
    T keys[kWarpSize];
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) {
      keys[i] = load_if(first + i < args.keys, args.key.head<T>(sample, first + i, head) + lane);
    }
    stage(own[lane], args.value.head<T>(sample, first + lane, head), first + lane < args.keys,
          [](float x, int) { return x; });
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) {
      const float key = relu(to_float(keys[i]));
      const auto values = load_vector<kHeadSize>(own[i]);
#pragma unroll
      for (int j = 0; j < kHeadSize; ++j) sums[j] = fmaf(key, values[j], sums[j]);
      sums[kHeadSize] += key;
    }
    __syncwarp();
  }
#pragma unroll
  for (int j = 0; j <= kHeadSize; ++j) own[lane][j] = sums[j];
  __syncthreads();
  for (int i = static_cast<int>(threadIdx.x); i < kHeadSize * (kHeadSize + 1);
       i += kWarps * kWarpSize) {
    const int row = i / (kHeadSize + 1);
    const int column = i % (kHeadSize + 1);
    float total = 0.0F;
    for (const Rows& part : staged) total += part[row][column];
    matrix[row][column] = total;
  }
  __syncthreads();

  // A lane stages one query with its denominator, and then computes one channel of every output.
#pragma unroll
  for (int j = 0; j < kHeadSize; ++j) sums[j] = matrix[j][lane];
  for (int first = warp * kWarpSize; first < args.queries; first += kWarps * kWarpSize) {
    float denominator = 0.0F;
    stage(own[lane], args.query.head<T>(sample, first + lane, head), first + lane < args.queries,
          [&](float x, int j) {
            denominator = fmaf(relu(x), matrix[j][kHeadSize], denominator);
            return relu(x);
          });
    own[lane][kHeadSize] = 1.0F / (denominator + args.epsilon);
    __syncwarp();
#pragma unroll 4
    for (int i = 0; i < min(kWarpSize, args.queries - first); ++i) {
      const auto query = load_vector<kHeadSize>(own[i]);
      float sum = 0.0F;
#pragma unroll
      for (int j = 0; j < kHeadSize; ++j) sum = fmaf(query[j], sums[j], sum);
      args.output.head<T>(sample, first + i, head)[lane] = from_float<T>(sum * own[i][kHeadSize]);
    }
    __syncwarp();
  }
}

}  // namespace

cudaError_t launch(const Args& args, cudaStream_t stream) {
  return with_one_of<__nv_bfloat16, __half>(args.dtype, [&]<typename T>() {
    return launch_pdl(linear_attention_kernel<T>, std::int64_t{args.batch} * args.heads,
                      kWarps * kWarpSize, stream, args);
  });
}

}  // namespace workbook::linear_attention
