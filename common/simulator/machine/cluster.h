/**
 * @file
 * @brief Blocks that run at the same time, and can reach each other's shared memory.
 */
#pragma once

#include <deque>
#include <string>

#include "simulator/machine/block.h"
#include "simulator/machine/cluster_barrier.h"

namespace workbook::simulator {

/**
 * @brief One running cluster. In a launch without clusters, each block is a cluster of its own.
 *
 * It is built once for a launch, and started again for each cluster of the grid.
 */
class Cluster {
 public:
  explicit Cluster(Launch& launch);  ///< Makes room for one cluster of @p launch.
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;

  void start_next();  ///< Becomes the next cluster of the grid.

  /// The `blockIdx` of the block of @p rank in the cluster that has the Flags::cluster() @p number.
  dim3 block_index(std::uint32_t number, unsigned rank) const;
  /// Where the block of @p rank lies within the cluster.
  dim3 position_of(unsigned rank) const;
  /// The warp of the thread whose place in a Clock is @p actor.
  const Warp& warp_of(int actor) const;
  /// Such as "thread (3, 0, 0)", followed by its block unless that is @p viewer.
  std::string describe_actor(int actor, const Block& viewer) const;
  /// The actor that a thread knows once it is sure that the block of @p rank has started.
  int start_actor(unsigned rank) const { return thread_actors() + static_cast<int>(rank); }
  /// A place in a Clock that nothing else has.
  int new_actor() { return next_actor_++; }
  /// The places in a Clock that threads take. Each block has a whole number of warps.
  int thread_actors() const { return static_cast<int>(size) * warps_per_block * kWarpSize; }

  Launch& launch;             ///< Its launch.
  const unsigned size;        ///< Its blocks.
  const int warps_per_block;  ///< The size of each, rounded up.
  dim3 index{0, 0, 0};        ///< Its `%clusterid`.
  Ordering::Common ordering;  ///< What its blocks' Ordering objects share.
  ClusterBarrier barrier;     ///< `barrier.cluster`.
  std::deque<Block> blocks;   ///< By rank.

 private:
  dim3 cluster_index(std::uint32_t number) const;

  std::uint64_t blocks_started_ = 0;
  int next_actor_ = 0;
};

}  // namespace workbook::simulator
