/**
 * @file
 * @brief Builds and restarts a cluster.
 */
#include "simulator/machine/cluster.h"

#include "simulator/fault.h"

namespace workbook::simulator {

Cluster::Cluster(Launch& launch)
    : launch(launch),
      size(static_cast<unsigned>(volume(launch.options.cluster))),
      warps_per_block(static_cast<int>((volume(launch.options.block) + kWarpSize - 1) / kWarpSize)),
      barrier(*this) {
  for (unsigned rank = 0; rank < size; ++rank) blocks.emplace_back(*this, rank);
}

void Cluster::start_next() {
  next_actor_ = start_actor(size);
  ordering.reset();
  const std::uint32_t number = ordering.flags.cluster();
  index = cluster_index(number);
  for (Block& block : blocks) block.start(block_index(number, block.rank), ++blocks_started_);
  if (launch.program.uses_cluster_barrier) barrier.reset();
}

dim3 Cluster::cluster_index(std::uint32_t number) const {
  const LaunchOptions& options = launch.options;
  const std::uint64_t place =
      options.is_reversed ? volume(options.grid) / size - number : number - 1;
  const std::uint64_t width = options.grid.x / options.cluster.x;
  const std::uint64_t height = options.grid.y / options.cluster.y;
  return {static_cast<unsigned>(place % width), static_cast<unsigned>(place / width % height),
          static_cast<unsigned>(place / width / height)};
}

dim3 Cluster::block_index(std::uint32_t number, unsigned rank) const {
  const dim3 shape = launch.options.cluster;
  const dim3 outer = cluster_index(number);
  const dim3 at = position_of(rank);
  return {outer.x * shape.x + at.x, outer.y * shape.y + at.y, outer.z * shape.z + at.z};
}

dim3 Cluster::position_of(unsigned rank) const {
  const dim3 shape = launch.options.cluster;
  return {rank % shape.x, rank / shape.x % shape.y, rank / (shape.x * shape.y)};
}

const Warp& Cluster::warp_of(int actor) const {
  const int warp = actor / kWarpSize;
  return blocks[warp / warps_per_block].warps[warp % warps_per_block];
}

std::string Cluster::describe_actor(int actor, const Block& viewer) const {
  const Warp& warp = warp_of(actor);
  const std::string thread = warp.block.describe_thread(warp.thread_number(actor % kWarpSize));
  return &warp.block == &viewer ? thread : text(thread, " of block ", describe(warp.block.index));
}

}  // namespace workbook::simulator
