/**
 * @file
 * @brief Setting up mbarriers, and ending their phases.
 */
#include "simulator/machine/mbarriers.h"

#include <algorithm>

#include "simulator/fault.h"
#include "simulator/machine/access.h"

namespace workbook::simulator {
namespace {

constexpr std::uint32_t kMbarrierBytes = 8;

}  // namespace

void Mbarrier::end_phase_if_complete() {
  if (pending != 0 || pending_bytes != 0) return;
  ++phase;
  pending = expected;
  completed = arriving;
  peers_completed = peers_arriving;
}

void Mbarriers::check_address(Warp& warp, int lane, std::uint32_t address) const {
  block_.shared.check_bounds({warp, lane, address, kMbarrierBytes}, "uses an mbarrier of");
  check_alignment(warp, lane, address, kMbarrierBytes, "an mbarrier");
}

void Mbarriers::init(Warp& warp, int lane, std::uint32_t address, std::uint32_t count) {
  check_address(warp, lane, address);
  if (count == 0 || count > kMaxCount) {
    warp.fail(FaultKind::kDeadlock, lane,
              text("it sets an mbarrier up for ", count, " arrivals. The count must be from 1 to ",
                   kMaxCount, "."));
  }
  // The real bits are opaque. Storing the count lets the race detector treat this as any write.
  const auto stand_in = std::bit_cast<std::array<std::byte, kMbarrierBytes>>(std::uint64_t{count});
  block_.shared.write({warp, lane, address, kMbarrierBytes}, stand_in.data(), false);
  std::ranges::copy(stand_in, block_.shared.data(address));

  auto mbarrier = std::ranges::find(all_, address, &Mbarrier::address);
  if (mbarrier == all_.end()) {
    Cluster& cluster = block_.cluster;
    mbarrier = all_.insert(mbarrier, {.address = address, .actor = cluster.new_actor()});
    if (cluster.size > 1) mbarrier->peers_actor = cluster.new_actor();
  }
  *mbarrier = {.address = address,
               .is_valid = true,
               .actor = mbarrier->actor,
               .copies_landed = mbarrier->copies_landed,
               .expected = count,
               .pending = count,
               .peers_actor = mbarrier->peers_actor};
  ++block_.progress;
}

Mbarrier& Mbarriers::use(Warp& warp, LaneMask lanes, std::uint32_t address) {
  const auto mbarrier = std::ranges::find(all_, address, &Mbarrier::address);
  if (mbarrier == all_.end() || !mbarrier->is_valid) {
    check_address(warp, first_lane(lanes), address);
    warp.fail(FaultKind::kUnwrittenShared, first_lane(lanes),
              text("it uses the mbarrier at ", block_.shared.describe_for(warp, address),
                   ", which is not set up. One thread must run mbarrier.init, and a ",
                   block_.shared.barrier_for(warp), " must follow."));
  }
  Lanes addresses;
  addresses.fill(address);
  block_.shared.read(warp, lanes, addresses, kMbarrierBytes, true);
  warp.block.spend(Block::kSynchronizationCost);
  return *mbarrier;
}

std::string Mbarriers::describe_wait(std::uint32_t address) const {
  const Mbarrier& mbarrier = *std::ranges::find(all_, address, &Mbarrier::address);
  std::string wait =
      text("on the mbarrier at ", block_.shared.describe_address(address), ", whose phase ",
           mbarrier.phase, " lacks ", mbarrier.pending, " of its ", mbarrier.expected, " arrivals");
  const std::int64_t bytes = mbarrier.pending_bytes - block_.copies.bytes_in_flight(mbarrier);
  if (bytes > 0)
    wait += text(" and ", byte_count(bytes), " that expect_tx announced but no copy brings");
  if (bytes < 0) wait += text(" and gets ", byte_count(-bytes), " more than expect_tx announced");
  return wait;
}

}  // namespace workbook::simulator
