/**
 * @file
 * @brief Finds out whether a load that races with a write is a mistake.
 *
 * To spare a branch, correct kernels load from a clamped index and ignore the value, also while
 * another thread writes there in place. So such a race counts only if the value is used. By the
 * time of the write, that is in the past, and following every loaded value would be slow. Instead
 * a launch that meets such a race is run again to list all those loads, and once more to follow
 * their values as Poison does. Runs are deterministic, so accesses keep their numbers.
 */
#pragma once

#include <cstddef>
#include <map>
#include <vector>

#include "simulator/machine/global_history.h"

namespace workbook::simulator {

/// What one launch keeps from each of its runs to the next.
class RacyLoads {
 public:
  /// What a run does with a racy load.
  enum class Run {
    kFirst,   ///< It throws Found.
    kList,    ///< It adds it to the list.
    kFollow,  ///< It marks the value, whose use is then a fault.
  };
  struct Found {};  ///< Ends the first run.

  /// The write with which a load races.
  struct Race {
    Extent range;        ///< The bytes that both touch. Its offset is their address.
    GlobalAccess write;  ///< The write.
    int lane = 0;        ///< Its lane.
  };

  Run run() const { return run_; }  ///< Which run this is.
  /// Puts back the memory that this run has changed, and starts the @p next.
  void rewind(Run next);
  /// Call before the first write to @p range, unless this run has not read it: the next then writes
  /// it before reading it too. @p unwritten points to the bits of its chunk, or is null.
  /// Returns how much of the host's memory that takes.
  std::size_t save(Extent range, UnwrittenMemory::Bits* unwritten);

  void add(GlobalHistory::Stamp load, const Race& race);  ///< Notes that @p load races.
  /// A race of @p load within @p range, or null.
  const Race* find(GlobalHistory::Stamp load, Extent range) const;

 private:
  struct Saved {
    std::byte* data;
    UnwrittenMemory::Bits* unwritten;
    std::array<std::byte, UnwrittenMemory::kChunkBytes> value;
    std::uint8_t bytes;
    UnwrittenMemory::Bits unwritten_bits;
  };

  Run run_ = Run::kFirst;
  std::vector<Saved> saved_;
  // By load, and then by the end of the range.
  std::map<std::pair<GlobalHistory::Stamp, std::uint64_t>, Race> races_;
};

}  // namespace workbook::simulator
