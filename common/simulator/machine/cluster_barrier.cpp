/**
 * @file
 * @brief Arrival at, and release from, the cluster barrier.
 */
#include "simulator/machine/cluster_barrier.h"

#include <utility>

#include "simulator/fault.h"
#include "simulator/machine/cluster.h"
#include "simulator/machine/trace.h"

namespace workbook::simulator {

void ClusterBarrier::reset() {
  warps_.assign(cluster_.thread_actors() / kWarpSize, {});
  seen_.assign(cluster_.size, 0);
  phase_ = 0;
  missing_ = static_cast<int>(cluster_.size) * cluster_.blocks.front().thread_count;
  arriving_.clear();
  // Even relaxed arrivals show that every block has started.
  for (const Block& block : cluster_.blocks) arriving_.set(cluster_.start_actor(block.rank), 1);
}

void ClusterBarrier::arrive(Warp& warp, LaneMask lanes, bool releases, bool is_aligned) {
  WarpState& state = warps_[warp.id];
  Block& block = warp.block;
  if (const LaneMask again = lanes & state.unwaited) {
    warp.fail(FaultKind::kMissedBarrier, first_lane(again),
              "it arrives at the cluster barrier again without having waited. Each thread must "
              "follow every barrier.cluster.arrive with a barrier.cluster.wait.");
  }
  if (is_aligned) {
    const Pc first = state.aligned_arrival.value_or(warp.pc);
    if (warp.code[first].where != warp.instruction().where) {
      warp.fail(FaultKind::kMissedBarrier, first_lane(lanes),
                text("it arrives at the cluster barrier here, and other lanes of its warp at ",
                     block.describe_line(first),
                     ". With .aligned, all lanes of a warp must run the same instruction."));
    }
    state.aligned_arrival = first;
  }
  const LaneMask releasing =
      releases ? lanes : lanes & block.ordering.fenced(warp.index, Scope::kCluster);
  if (releasing != 0) block.ordering.release(warp.index, releasing, arriving_);
  arriving_.join(state.fenced);
  state.fenced.clear();
  state.arrived |= lanes;
  state.unwaited |= lanes;
  missing_ -= std::popcount(lanes);
  warp.launch.counters.request(warp.pc, Event::kClusterBarrier, nullptr, lanes, 0);
  if (is_traced(warp)) [[unlikely]]
    trace(warp, warp.pc, {Event::kClusterBarrier});
  block.spend(Block::kSynchronizationCost + warps_.size());
  ++block.progress;
}

void ClusterBarrier::wait(Warp& warp, LaneMask lanes) {
  WarpState& state = warps_[warp.id];
  const LaneMask free = lanes & state.unwaited & ~state.arrived;
  if (free != 0) pass(warp, free);
  if (free == lanes) return;
  state.waiting |= lanes & ~free;
  warp.wait(lanes & ~free, Path::State::kCluster);
}

void ClusterBarrier::pass(Warp& warp, LaneMask lanes) {
  warps_[warp.id].unwaited &= ~lanes;
  seen_[warp.block.rank] = phase_;
  warp.block.ordering.acquire(warp.index, lanes, completed_);
}

void ClusterBarrier::fence_mbarrier_init(Warp& warp, LaneMask lanes) {
  if (!warps_.empty()) warp.block.ordering.release(warp.index, lanes, warps_[warp.id].fenced);
}

void ClusterBarrier::note_exit(Warp& warp, LaneMask lanes) {
  const LaneMask absent = lanes & ~warps_[warp.id].arrived;
  if (absent == 0) return;
  warp.block.ordering.release(warp.index, absent, arriving_);
  missing_ -= std::popcount(absent);
}

void ClusterBarrier::end_phase() {
  ++phase_;
  completed_ = arriving_;
  for (Block& block : cluster_.blocks) {
    for (Warp& warp : block.warps) {
      WarpState& state = warps_[warp.id];
      missing_ += std::popcount(warp.alive);
      state.arrived = 0;
      state.aligned_arrival.reset();
      if (const LaneMask freed = std::exchange(state.waiting, 0)) {
        pass(warp, freed);
        warp.resume(freed);
      }
    }
  }
  if (missing_ == 0) missing_ = -1;
}

std::uint64_t ClusterBarrier::next_phase(const Warp& warp, int lane) const {
  return phase_ + (!warps_.empty() && has_lane(warps_[warp.id].arrived, lane) ? 1 : 0);
}

std::string ClusterBarrier::describe_wait(const Warp& warp, int lane) const {
  if (!has_lane(warps_[warp.id].arrived, lane))
    return "at the cluster barrier, with no barrier.cluster.arrive before the wait";
  return text("at the cluster barrier, which ", missing_,
              " of the cluster's threads never reach. Is the cluster.sync() inside an `if`, or in "
              "a loop that some threads or blocks run less often?");
}

}  // namespace workbook::simulator
