/**
 * @file
 * @brief The usual mistakes with asynchronous copies, each made in an otherwise correct kernel.
 */
#include <cuda_pipeline_primitives.h>

#include "device_array.h"
#include "pipeline.cuh"
#include "reports.h"

namespace workbook::simulator::testing::async_faults_tests {
namespace {

using enum FaultKind;
constexpr int kTile = 64;
constexpr int kBytes = kTile * sizeof(int);
constexpr int kTiles = 3;

enum class Mistake {
  kNone,
  kNoBarrierAfterInit,
  kNoWait,
  kStaleParity,
  kTooManyBytes,
  kTooFewBytes,
  kOddSize,
  kBeyondTheCount,
  kEarlyRefill,
  kNoProxyFence,
  kEarlyReuse,
  kEarlyExit,
  kNoCommit,
  kNoBarrierAfterWait,
};

__global__ void stream_tiles(const int* input, int* output, Mistake mistake) {
  using enum Mistake;
  __shared__ alignas(16) int in[kTile];
  __shared__ alignas(16) int out[kTile];
  __shared__ std::uint64_t full;
  const bool is_leader = threadIdx.x == 0;
  if (is_leader) init_barrier(&full, 1);
  if (mistake != kNoBarrierAfterInit) __syncthreads();
#pragma unroll 1
  for (int i = 0; i < kTiles; ++i, input += kTile, output += kTile) {
    if (is_leader) {
      const int announced = mistake == kTooManyBytes     ? 2 * kBytes
                            : mistake == kBeyondTheCount ? 1 << 20
                            : mistake == kTooFewBytes    ? kBytes / 2
                                                         : kBytes;
      expect_bytes(&full, announced);                                      // expect
      bulk_load(in, input, mistake == kOddSize ? 24 : kBytes / 2, &full);  // load
      bulk_load(in + kTile / 2, input + kTile / 2, kBytes / 2, &full);     // second load
    }
    if (mistake != kNoWait) wait(&full, mistake == kStaleParity ? 0 : i % 2);  // wait
    const int value = in[threadIdx.x];                                         // read
    if (mistake == kEarlyRefill) {
      output[threadIdx.x] = value;
      fence_async_proxy();
      continue;
    }
    if (is_leader && mistake != kEarlyReuse) wait_for_bulk_reads();
    __syncthreads();
    out[threadIdx.x] = value + 1;  // write
    if (mistake != kNoProxyFence) fence_async_proxy();
    __syncthreads();
    if (is_leader) bulk_store(output, out, kBytes);  // store
  }
  if (is_leader && mistake != kEarlyExit) wait_for_bulk_reads();
}

__global__ void copy_and_mirror(const int* input, int* output, Mistake mistake) {
  __shared__ int tile[kTile];
  __pipeline_memcpy_async(&tile[threadIdx.x], &input[threadIdx.x], sizeof(int));
  if (mistake != Mistake::kNoCommit) __pipeline_commit();
  if (mistake != Mistake::kNoWait) __pipeline_wait_prior(0);
  if (mistake != Mistake::kNoBarrierAfterWait) __syncthreads();
  output[threadIdx.x] = tile[threadIdx.x ^ 1];  // mirror
}

enum class Fence {
  kInReaders,
  kInProducer,
  kNone,
  kBeforeReading,
  kAfterReleasing,
  kBeforeWaiting,
  kInOneReader
};

/// The last thread refills one stage, which the kTile others read.
__global__ void refill(const int* input, int* output, Fence fence) {
  using enum Fence;
  __shared__ alignas(16) int stage[kTile];
  __shared__ std::uint64_t full;
  __shared__ std::uint64_t empty;
  if (threadIdx.x == 0) {
    init_barrier(&full, 1);
    init_barrier(&empty, kTile);
  }
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < kTiles; ++i, input += kTile, output += kTile) {
    if (threadIdx.x == kTile) {
      if (fence == kBeforeWaiting) fence_async_proxy();
      wait(&empty, (i % 2) ^ 1);
      if (fence == kInProducer) fence_async_proxy();
      expect_bytes(&full, kBytes);
      bulk_load(stage, input, kBytes, &full);  // refill
      continue;
    }
    wait(&full, i % 2);
    if (fence == kBeforeReading) fence_async_proxy();
    output[threadIdx.x] = stage[threadIdx.x];
    if (fence == kInReaders || (fence == kInOneReader && threadIdx.x == 0)) fence_async_proxy();
    arrive(&empty);
    if (fence == kAfterReleasing) fence_async_proxy();
  }
}

class AsyncFaults : public ::testing::Test {
 protected:
  void run(void (*kernel)(const int*, int*, Mistake), Mistake mistake) const {
    kernel<<<2, kTile>>>(input.get(), output.get(), mistake);
  }

  const DeviceArray<int> input{counting(kTile * kTiles)};
  const DeviceArray<int> output{std::size_t{kTile} * kTiles};
};

TEST_F(AsyncFaults, TheCorrectKernelsPass) {
  run(stream_tiles, Mistake::kNone);
  expect_no_fault();
  EXPECT_EQ(output.read(), tabulate(kTile * kTiles, [](int i) { return i + 1; }));
  run(copy_and_mirror, Mistake::kNone);
  expect_no_fault();
  EXPECT_EQ(output.read()[4], 5);
}

TEST_F(AsyncFaults, MbarrierUsedBeforeItIsKnown) {
  run(stream_tiles, Mistake::kNoBarrierAfterInit);
  expect_fault(kRace, "wait", {culprit(0, 1), "`full`"});
}

TEST_F(AsyncFaults, ForgottenOrWrongWait) {
  run(stream_tiles, Mistake::kStaleParity);
  expect_fault(kRace, "read", {culprit(0, 0), "still in flight"});
  // With no wait, the second warp reads before the copy has even started.
  run(stream_tiles, Mistake::kNoWait);
  expect_fault(kRace, "second load", {culprit(0, 0), "thread (32, 0, 0) reads"});
}

TEST_F(AsyncFaults, WrongByteCounts) {
  run(stream_tiles, Mistake::kTooManyBytes);
  expect_fault(kDeadlock, "wait",
               {culprit(0, 0), "256 bytes that expect_tx announced", "and 63 more"});
  run(stream_tiles, Mistake::kTooFewBytes);
  expect_fault(kRace, "read", {culprit(0, 32), "still in flight"});
  run(stream_tiles, Mistake::kBeyondTheCount);
  expect_fault(kLimit, "expect", {culprit(0, 0), "1048576 bytes", "at most 1048575"});
  run(stream_tiles, Mistake::kOddSize);
  expect_fault(kMisaligned, "load", {culprit(0, 0), "multiple of 16 bytes"});
}

TEST_F(AsyncFaults, StageRefilledWhileInUse) {
  run(stream_tiles, Mistake::kEarlyRefill);
  expect_fault(kRace, "load", {culprit(0, 0), "still in use"});
}

TEST_F(AsyncFaults, ARefillNeedsAProxyFenceBetweenTheReadsAndTheCopy) {
  using enum Fence;
  for (const Fence fence : {kInReaders, kInProducer}) {
    refill<<<1, kTile + 1>>>(input.get(), output.get(), fence);
    expect_no_fault();
    EXPECT_EQ(output.read(), counting(kTile * kTiles));
  }
  for (const Fence fence : {kNone, kBeforeReading, kAfterReleasing, kBeforeWaiting, kInOneReader}) {
    SCOPED_TRACE(static_cast<int>(fence));
    refill<<<1, kTile + 1>>>(input.get(), output.get(), fence);
    expect_fault(kRace, "refill", {culprit(0, kTile), "read at", "no fence.proxy.async"});
  }
}

TEST_F(AsyncFaults, BulkStoreMistakes) {
  run(stream_tiles, Mistake::kNoProxyFence);
  expect_fault(kRace, "store", {culprit(0, 0), "fence.proxy.async"});
  run(stream_tiles, Mistake::kEarlyReuse);
  expect_fault(kRace, "write", {"block (0, 0, 0)", "may still be reading"});
  run(stream_tiles, Mistake::kEarlyExit);
  expect_fault(kRace, "store", {culprit(0, 0), "the block ends"});
}

TEST_F(AsyncFaults, CpAsyncMistakes) {
  for (const Mistake mistake : {Mistake::kNoCommit, Mistake::kNoWait}) {
    run(copy_and_mirror, mistake);
    expect_fault(kRace, "mirror", {"block (0, 0, 0)", "still in flight"});
  }
  run(copy_and_mirror, Mistake::kNoBarrierAfterWait);
  expect_fault(kRace, "mirror", {culprit(0, 0), "has not waited"});
}

}  // namespace
}  // namespace workbook::simulator::testing::async_faults_tests
