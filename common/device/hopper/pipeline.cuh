/**
 * @file
 * @brief A pipeline of stages in shared memory, between a producer and its consumers.
 *
 * Chapter 11 builds it by hand, in steps 8 and 10. It holds only the barriers, and hands out stage
 * numbers, so a stage may contain anything. Each stage goes round this circle:
 *
 * 1. PipelineProducer::acquire() waits until it is empty.
 * 2. The producer expects the bytes on its `full` barrier, and starts the TMA loads.
 * 3. PipelineConsumer::wait() waits until they have landed.
 * 4. PipelineConsumer::release(), called by every consuming warp, makes it empty again.
 */
#pragma once

#include <cstdint>

#include "device/grid.cuh"
#include "device/hopper/cluster.cuh"
#include "device/hopper/mbarrier.cuh"
#include "device/registers.cuh"

namespace workbook {

/// The two mbarriers of a stage.
struct StageBarriers {
  std::uint64_t full;   ///< Its phase ends when the stage's bytes have landed.
  std::uint64_t empty;  ///< Its phase ends when every consuming warp has released the stage.
};

/// How far one end of a pipeline has come.
struct PipelineState {
  int stage = 0;            ///< Counted from 0.
  std::uint32_t phase = 0;  ///< The parity of the number of times that `stage` has wrapped round.

  /// Moves to the next of @p stages.
  __device__ void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

/// Waits until all @p stages are empty, given the producer's @p state.
__device__ inline void producer_tail(StageBarriers* barriers, int stages, PipelineState state) {
  for (int left = stages; left > 0; --left, state.advance(stages)) {
    wait_for_phase(&barriers[state.stage].empty, state.phase ^ 1);
  }
}

/// The producer's end of a Pipeline. One thread or one whole warp has it.
class PipelineProducer {
 public:
  /// Starts at the first of @p stages, all of which are empty.
  __device__ PipelineProducer(StageBarriers* barriers, int stages)
      : barriers_(barriers), stages_(stages) {}

  /// Waits until the next stage is empty, and returns its number.
  __device__ int acquire() {
    const int stage = state_.stage;
    wait_for_phase(&barriers_[stage].empty, state_.phase ^ 1);
    state_.advance(stages_);
    return stage;
  }

  /// One thread announces the @p bytes that will fill @p stage. Its loads take the returned
  /// barrier.
  __device__ std::uint64_t* expect_tx(int stage, std::uint32_t bytes) const {
    arrive_and_expect_tx(&barriers_[stage].full, bytes);
    return &barriers_[stage].full;
  }

  /// A producer in a cluster ends with this: its block must stay until the last releases have come.
  __device__ void tail() const { producer_tail(barriers_, stages_, state_); }

 private:
  StageBarriers* barriers_;
  int stages_;
  PipelineState state_;
};

/**
 * @brief A consuming warp's end of a Pipeline, which describes the template arguments.
 *
 * The whole warp makes each call. It is made for loops in which every instruction between two
 * groups of `wgmma` counts: its addresses stay in registers, and it has no branch but the wait's.
 */
template <int kBlocks, int kArrivals = 1>
class PipelineConsumer {
 public:
  /// Starts at the first of @p stages, in a cluster of so many @p blocks.
  __device__ PipelineConsumer(StageBarriers* barriers, int stages, int lane, int blocks)
      : full_(uniform(shared_address(&barriers->full))), stages_(stages), signals_(lane < blocks) {
    empty_ = shared_address(&barriers->empty);
    // Lane i signals block i.
    if constexpr (kBlocks > 1) empty_ = address_in_block(empty_, blocks == 1 ? 0 : lane % kBlocks);
    empty_ = __shfl_sync(~0U, empty_, lane % kBlocks);
  }

  /// Waits until the next stage is full, and returns its number.
  __device__ int wait() {
    const int stage = state_.stage;
    wait_for_phase_at(full_ + stage * kStride, state_.phase);
    state_.advance(stages_);
    return stage;
  }

  /// Tells the producers that this warp has finished with @p stage. Does nothing if it is negative.
  __device__ void release(int stage) const {
    arrive_in_cluster_if(signals_ && stage >= 0, empty_ + stage * kStride, kArrivals);
  }

  /// The same, but if @p all_have_read with ordinary loads, each lane signals for itself.
  /// compute-sanitizer does not accept that one lane speaks for the others.
  __device__ void release(int stage, bool all_have_read) const {
    static_assert(kBlocks == 1 && kArrivals == kWarpSize);
    arrive_in_cluster_if(signals_ || all_have_read, empty_ + stage * kStride,
                         all_have_read ? 1 : kArrivals);
  }

  /// What `release(stage, true)` does, in a cluster too.
  __device__ void release_by_every_lane(int stage) const {
    static_assert(kArrivals == kWarpSize);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      arrive_in_block_at(empty_ + stage * kStride, block);
  }

 private:
  static constexpr std::uint32_t kStride = sizeof(StageBarriers);

  std::uint32_t full_;
  std::uint32_t empty_;
  int stages_;
  bool signals_;
  PipelineState state_;
};

/**
 * @brief A pipeline's barriers. It lies in shared memory, and gives out both ends.
 * @tparam kMaxStages The stages for which it has room. Its ends may be told to use fewer.
 * @tparam kBlocks The blocks of the cluster, if they fill one another's stages by multicast. A
 * stage is then empty only when the consumers of all blocks have released it. A kernel may name
 * fewer at run time.
 * @tparam kArrivals What a warp's release counts for: 1, or 32 if lanes may release one by one.
 */
template <int kMaxStages, int kBlocks = 1, int kArrivals = 1>
struct Pipeline {
  using Producer = PipelineProducer;                      ///< The end that fills stages.
  using Consumer = PipelineConsumer<kBlocks, kArrivals>;  ///< The end that reads them.

  /**
   * @brief Prepares @p stage for @p consumer_warps in each of so many @p blocks.
   * @pre One thread calls it for each stage. Then a `__syncthreads()` follows, or in a cluster
   *      publish_barriers().
   */
  __device__ void init(unsigned stage, int consumer_warps, int blocks = kBlocks) {
    init_barrier(&barriers[stage].full);
    init_barrier(&barriers[stage].empty, blocks * consumer_warps * kArrivals);
  }

  /// The producer's end.
  __device__ Producer producer(int stages = kMaxStages) { return {barriers, stages}; }

  /// A consuming warp's end, for the thread that is its @p lane. The whole warp must call it.
  __device__ Consumer consumer(int lane, int stages = kMaxStages, int blocks = kBlocks) {
    return {barriers, stages, lane, blocks};
  }

  StageBarriers barriers[kMaxStages];  ///< Those of each stage.
};

}  // namespace workbook
