/**
 * @file
 * @brief Pipelines of asynchronous copies, written in PTX.
 */
#include <cuda_pipeline_primitives.h>

#include "../device_array.h"
#include "../pipeline.cuh"

namespace workbook::simulator::testing::pipeline_tests {
namespace {

constexpr int kTile = 64;
constexpr int kTiles = 9;
constexpr int kStages = 2;

std::vector<int> column_sums() {
  return tabulate(kTile,
                  [](int i) { return kTiles * (kTile - 1 - i) + kTile * sum_from(0, kTiles); });
}

/// Thread @p producer fills the stages, and the kTile other threads drain them.
__global__ void specialized(const int* input, int* output, unsigned producer) {
  __shared__ alignas(16) int stages[kStages][kTile];
  __shared__ std::uint64_t full[kStages];
  __shared__ std::uint64_t empty[kStages];
  if (threadIdx.x < kStages) {
    init_barrier(&full[threadIdx.x], 1);
    init_barrier(&empty[threadIdx.x], kTile);
  }
  __syncthreads();
  if (threadIdx.x == producer) {
    for (int i = 0; i < kTiles; ++i, input += kTile) {
      wait(&empty[i % kStages], (i / kStages % 2) ^ 1);
      fence_async_proxy();
      expect_bytes(&full[i % kStages], sizeof(stages[0]));
      bulk_load(stages[i % kStages], input, sizeof(stages[0]), &full[i % kStages]);
    }
    return;
  }
  const unsigned column = threadIdx.x - (threadIdx.x > producer ? 1 : 0);
  for (int i = 0; i < kTiles; ++i) {
    wait(&full[i % kStages], i / kStages % 2);
    output[column] += stages[i % kStages][kTile - 1 - column];
    arrive(&empty[i % kStages]);
  }
}

TEST(Pipeline, ProducerInItsOwnWarpOrAmongConsumers) {
  for (const unsigned producer : {kTile, 0, 37}) {
    const DeviceArray<int> output(kTile);
    specialized<<<1, kTile + 1>>>(DeviceArray(counting(kTile * kTiles)).get(), output.get(),
                                  producer);
    EXPECT_EQ(output.read(), column_sums()) << "producer " << producer;
  }
}

__global__ void double_buffered(const int* input, int* output) {
  __shared__ int stages[kStages][kTile];
  const unsigned column = threadIdx.x;
  for (int i = 0; i <= kTiles; ++i, input += kTile) {
    if (i < kTiles)
      __pipeline_memcpy_async(&stages[i % kStages][column], input + column, sizeof(int));
    __pipeline_commit();
    __pipeline_wait_prior(1);
    __syncthreads();
    if (i > 0) output[column] += stages[(i - 1) % kStages][kTile - 1 - column];
    __syncthreads();
  }
}

TEST(Pipeline, CpAsyncGroups) {
  const DeviceArray<int> output(kTile);
  double_buffered<<<1, kTile>>>(DeviceArray(counting(kTile * kTiles)).get(), output.get());
  EXPECT_EQ(output.read(), column_sums());
}

__global__ void ragged_copy(const int* input, int count, int4* output) {
  __shared__ int4 tile[4];
  const int first = static_cast<int>(threadIdx.x) * 4;
  const int bytes = min(max(count - first, 0), 4) * 4;
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;\n cp.async.wait_all;" ::"r"(
                   shared_address(&tile[threadIdx.x])),
               "l"(input + first), "r"(bytes)
               : "memory");
  output[threadIdx.x] = tile[threadIdx.x];
}

TEST(Pipeline, CpAsyncFillsTheTailWithZeros) {
  const DeviceArray<int> output(std::vector(16, -1));
  ragged_copy<<<1, 4>>>(DeviceArray(counting(6)).get(), 6, reinterpret_cast<int4*>(output.get()));
  EXPECT_EQ(output.read(), tabulate(16, [](int i) { return i < 6 ? i : 0; }));
}

}  // namespace
}  // namespace workbook::simulator::testing::pipeline_tests
