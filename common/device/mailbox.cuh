/**
 * @file
 * @brief Every warp of a cluster sends two floats to every block. Chapter 10, step 5 builds it.
 *
 * It needs compute capability 9.0.
 */
#pragma once

#include <cstdint>

#include "device/cluster.cuh"
#include "device/grid.cuh"
#include "device/mbarrier.cuh"

namespace workbook {

/// Lies in shared memory, and serves once. A cluster has at most @p kMostBlocks blocks.
template <int kMostBlocks>
struct Mailbox {
  /// Every thread of the cluster's @p blocks one-dimensional blocks calls it, as early as it can.
  __device__ void open(unsigned blocks) {
    if (threadIdx.x == 0) {
      init_barrier(&barrier);
      arrive_and_expect(&barrier, senders(blocks) * sizeof(float2));
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  /// Every thread calls it, with its warp's @p message. It returns when all #slots are filled.
  __device__ void exchange(float2 message, unsigned blocks) {
    asm volatile("barrier.cluster.wait;" ::: "memory");  // Now every block's mailbox is open.
    const unsigned lane = threadIdx.x % kWarpSize;
    const unsigned sender = (cluster_rank() * blockDim.x + threadIdx.x) / kWarpSize;
    if (lane < blocks) {
      asm volatile(
          "{ .reg .b32 slot, barrier;\n"
          "mapa.shared::cluster.u32 slot, %0, %2;\n"
          "mapa.shared::cluster.u32 barrier, %1, %2;\n"
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [slot], {%3, %4}, "
          "[barrier]; }"
          :
          : "r"(shared_address(&slots[sender])), "r"(shared_address(&barrier)), "r"(lane),
            "f"(message.x), "f"(message.y)
          : "memory");
    }
    // Other blocks write the slots, so the wait must acquire at the scope of the cluster. After it
    // nothing more is on its way to this block, so it may end when it likes.
    std::uint32_t ended = 0;
    while (ended == 0) {  // NOLINT(bugprone-infinite-loop): the asm sets it.
      asm volatile(
          "{ .reg .pred ended;\n"
          "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 ended, [%1], 0;\n"
          "selp.u32 %0, 1, 0, ended; }"
          : "=r"(ended)
          : "r"(shared_address(&barrier))
          : "memory");
    }
  }

  /// The warps in a cluster of @p blocks.
  __device__ static unsigned senders(unsigned blocks) { return blocks * blockDim.x / kWarpSize; }

  float2 slots[kMostBlocks * kMaxBlockThreads / kWarpSize];  ///< One for each sender.
  std::uint64_t barrier;                                     ///< Counts the bytes that arrive.
};

}  // namespace workbook
