/**
 * @file
 * @brief Follows undefined values through a warp's registers.
 *
 * Reading unwritten memory, or shuffling from a lane that is not there, is harmless while
 * nothing uses the value, and both compilers and correct kernels do it. So the value is only
 * marked, and the read is reported when the value reaches memory, an address or a branch.
 */
#pragma once

#include <vector>

#include "simulator/ptx/program.h"

namespace workbook::simulator {

/// Which lanes of which registers are undefined, and why.
class Poison {
 public:
  /// The read that produced an undefined value.
  struct Origin {
    Pc pc = 0;                 ///< The instruction.
    std::uint32_t source = 0;  ///< The shared address, or the lane that was missing.
    std::uint8_t lane = 0;     ///< The lane that read it.
    bool is_shuffle = false;   ///< Which of the two it was.
    /// If not 0, the global address that was read. It was unwritten if #source is 0. Otherwise
    /// the load races, and #source is its GlobalHistory::Stamp.
    std::uint64_t global = 0;

    bool is_racy_load() const { return global != 0 && source != 0; }  ///< See #global.
  };

  bool any() const { return poisoned_slots_ != 0; }  ///< Whether there is anything to follow.
  void reset();                                      ///< Makes everything defined.
  /// The lanes in which @p slot is undefined.
  LaneMask lanes(Slot slot) const { return slot < masks_.size() ? masks_[slot] : 0; }
  /// Why @p slot is undefined in @p lane.
  Origin origin(Slot slot, int lane) const { return origins_[slot][lane]; }
  void mark(Slot slot, int lane, Origin origin);  ///< Makes @p slot undefined in @p lane.
  void clear(Slot slot, LaneMask lanes);          ///< Makes @p slot defined in @p lanes.

  /// Call before @p lanes of @p warp run @p instruction. Passes the marks on, or reports them.
  void follow(Warp& warp, const Instruction& instruction, LaneMask lanes);
  /// Stops the kernel if @p slot comes from a racy load in any of the lanes @p among. For a value
  /// that goes where the marks do not follow it.
  void report_racy_load(Warp& warp, Slot slot, LaneMask among) const;

 private:
  void report_any(Warp& warp, Slot slot, LaneMask lanes, bool forgive_shuffles) const;
  void set_mask(Slot slot, LaneMask mask);

  std::vector<LaneMask> masks_;
  std::vector<std::array<Origin, kWarpSize>> origins_;
  std::size_t poisoned_slots_ = 0;
};

}  // namespace workbook::simulator
