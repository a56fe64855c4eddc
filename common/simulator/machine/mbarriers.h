/**
 * @file
 * @brief The mbarriers in a block's shared memory.
 */
#pragma once

#include <deque>
#include <string>

#include "simulator/machine/ordering.h"
#include "simulator/ptx/program.h"

namespace workbook::simulator {

class Block;

/// One mbarrier. A phase ends when no arrivals and no bytes are outstanding.
struct Mbarrier {
  std::uint32_t address = 0;  ///< Where it is in shared memory.
  bool is_valid = false;      ///< Whether it is between `init` and `inval`.
  int actor = 0;              ///< Its place in a Clock, which stands for the copies that it tracks.
  Time copies_landed = 0;     ///< That actor's time.
  std::int64_t expected = 0;  ///< Arrivals in each phase.
  std::int64_t pending = 0;   ///< Arrivals still to come in this one.
  std::int64_t pending_bytes = 0;  ///< Bytes announced, less bytes that have landed.
  std::uint64_t phase = 0;         ///< Phases that have ended.
  std::uint64_t phases_seen = 0;   ///< Those that a wait has seen the end of.
  Clock arriving;                  ///< What has been released to it.
  Clock completed;                 ///< What had been when the last phase ended.
  Clock peers_arriving;            ///< What other blocks have released to it at cluster scope.
  Clock peers_completed;           ///< What they had when the last phase ended.
  int peers_actor = 0;             ///< Like #actor, for the `st.async` of other blocks.

  void end_phase_if_complete();  ///< Call after changing #pending or #pending_bytes.
};

/// Finds mbarriers by address.
class Mbarriers {
 public:
  static constexpr std::int64_t kMaxCount = (1 << 20) - 1;  ///< Of arrivals, and of bytes.

  explicit Mbarriers(Block& block) : block_(block) {}  ///< The mbarriers of @p block.
  void reset() { all_.clear(); }                       ///< Starts a block.

  /// Runs `mbarrier.init` for @p lane.
  void init(Warp& warp, int lane, std::uint32_t address, std::uint32_t count);
  /// The mbarrier at @p address. Stops the kernel unless all of @p lanes know that it is set up.
  /// @p warp may belong to another block of the cluster.
  Mbarrier& use(Warp& warp, LaneMask lanes, std::uint32_t address);
  /// Says what a thread that polls the mbarrier at @p address is waiting for.
  std::string describe_wait(std::uint32_t address) const;

 private:
  void check_address(Warp& warp, int lane, std::uint32_t address) const;

  Block& block_;
  std::deque<Mbarrier> all_;  // Copies in flight point into it.
};

}  // namespace workbook::simulator
