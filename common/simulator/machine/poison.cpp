/**
 * @file
 * @brief The rules by which undefined values spread.
 */
#include "simulator/machine/poison.h"

#include "simulator/fault.h"
#include "simulator/machine/cluster.h"
#include "simulator/machine/global_reports.h"

namespace workbook::simulator {

void Poison::reset() {
  if (any()) masks_.assign(masks_.size(), 0);
  poisoned_slots_ = 0;
}

void Poison::set_mask(Slot slot, LaneMask mask) {
  if (masks_[slot] != 0) --poisoned_slots_;
  if (mask != 0) ++poisoned_slots_;
  masks_[slot] = mask;
}

void Poison::mark(Slot slot, int lane, Origin origin) {
  if (slot == kDiscardSlot) return;
  if (slot >= masks_.size()) {
    masks_.resize(slot + 1);
    origins_.resize(slot + 1);
  }
  set_mask(slot, masks_[slot] | lane_bit(lane));
  origins_[slot][lane] = origin;
}

void Poison::clear(Slot slot, LaneMask lanes) {
  if (slot < masks_.size()) set_mask(slot, masks_[slot] & ~lanes);
}

void Poison::report_racy_load(Warp& warp, Slot slot, LaneMask among) const {
  for_each_lane(lanes(slot) & among, [&](int lane) {
    const Origin read = origin(slot, lane);
    if (read.is_racy_load()) warp.launch.global.report_racy_load(warp, read.source, read.global);
  });
}

void Poison::report_any(Warp& warp, Slot slot, LaneMask among, bool forgive_shuffles) const {
  report_racy_load(warp, slot, among);
  for_each_lane(lanes(slot) & among, [&](int lane) {
    const Origin read = origin(slot, lane);
    if (read.is_shuffle && forgive_shuffles) return;
    const std::string use =
        text("The value is used at ", describe(warp.source_line(lane, warp.pc)), ". ");
    if (read.is_shuffle) {
      warp.fail_at(read.pc, FaultKind::kMissedBarrier, read.lane,
                   text("this shuffle reads from lane ", read.source,
                        ", which has exited, does not exist or is not in the mask. ", use,
                        "Keep all 32 lanes running, and let the spare ones contribute a neutral "
                        "value such as 0."));
    }
    if (read.global != 0)
      report_unwritten_global(warp, read.lane, read.pc, "reads", read.global, use);
    const Block& owner = warp.block.cluster.blocks[rank_of(read.source)];
    owner.shared.check_not_copied_garbage(read.source - window_of(owner.rank), use);
    warp.fail_at(
        read.pc, FaultKind::kUnwrittenShared, read.lane,
        text("it reads ", owner.shared.describe_for(warp, read.source - window_of(owner.rank)),
             ", which no thread has written yet. ", use,
             "Shared memory starts as garbage: either nothing writes this element, or a ",
             owner.shared.barrier_for(warp), " is missing between the write and this read."));
  });
}

void Poison::follow(Warp& warp, const Instruction& instruction, LaneMask active) {
  const Role role = instruction.role;
  if (role == Role::kCustom) return;
  if (role == Role::kEffect || role == Role::kBranch) {
    // In a reduction the upper lanes may compare garbage, and nobody wants their results.
    const bool forgive_shuffles = role == Role::kBranch;
    report_any(warp, instruction.guard, warp.running, forgive_shuffles);
    for (const Slot slot : instruction.reads) report_any(warp, slot, active, forgive_shuffles);
  }
  if (role == Role::kIgnore) {  // A race must not get away through the stack.
    for (const Slot slot : instruction.reads) report_racy_load(warp, slot, active);
  }

  LaneMask tainted = 0;
  std::array<Origin, kWarpSize> causes;
  const auto inherit = [&](Slot slot, LaneMask among) {
    for_each_lane(lanes(slot) & among & ~tainted,
                  [&](int lane) { causes[lane] = origin(slot, lane); });
    tainted |= lanes(slot) & among;
  };
  if (role == Role::kSelect) {
    const LaneMask takes_first = warp.true_lanes(instruction.reads[2]);
    inherit(instruction.reads[0], active & takes_first);
    inherit(instruction.reads[1], active & ~takes_first);
    inherit(instruction.reads[2], active);
  } else if (role == Role::kCompute) {
    inherit(instruction.guard, warp.running);
    for (const Slot slot : instruction.reads) inherit(slot, active);
  }
  for (const Slot slot : instruction.writes) {
    clear(slot, active);
    for_each_lane(tainted, [&](int lane) { mark(slot, lane, causes[lane]); });
  }
}

}  // namespace workbook::simulator
