/**
 * @file
 * @brief The vector clock with which the race detectors tell what happens before what.
 *
 * Each access is stamped with its thread and that thread's time. A Clock says, for each thread, up
 * to what time its accesses are known to be over. Synchronising passes clocks on: one side releases
 * what it knows into a clock, and the other side acquires it.
 */
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "simulator/lanes.h"

namespace workbook::simulator {

using Time = std::int32_t;                 ///< From 1. Signed, because that vectorises on any x86.
inline constexpr Time kNever = INT32_MAX;  ///< The time of a copy that is still in flight.

/// The threads with which a fence or an atomic synchronises, from fewest to most.
enum class Scope : std::uint8_t { kBlock, kCluster, kDevice };
inline constexpr std::array kScopes{Scope::kBlock, Scope::kCluster, Scope::kDevice};  ///< All.

/**
 * @brief What a thread knows of the accesses of others.
 *
 * Of its own cluster it holds a time for each actor: the threads, the starts of the blocks, the
 * mbarriers and the warpgroups. Of earlier clusters it holds what it has read of their Flags.
 */
class Clock {
 public:
  /// The time up to which the accesses of @p actor are over.
  Time of(std::size_t actor) const { return std::max(visible(actor), at(only_over_, actor)); }
  /// The time up to which they are over, and what they wrote can be read.
  Time visible(std::size_t actor) const { return at(visible_, actor); }
  /// The time up to which they are over, and a `fence.proxy.async` has followed them.
  Time proxy_fenced(std::size_t actor) const { return at(proxy_fenced_, actor); }
  /// How many of the releases to the flag with the number @p flag are known.
  std::uint32_t releases(std::uint32_t flag) const;

  void set(std::size_t actor, Time time);  ///< Sets the time of @p actor.
  /// Sets the time of @p lanes of the warp whose first actor is @p first.
  void set_lanes(std::size_t first, LaneMask lanes, Time time);
  void set_releases(std::uint32_t flag, std::uint32_t count);  ///< Sets releases().
  /// Runs a `fence.proxy.async` in @p lanes, as in set_lanes(), which know what this clock does.
  void fence_proxy(std::size_t first, LaneMask lanes, Time time);

  void join(const Clock& other);           ///< Learns what @p other knows.
  void join_releases(const Clock& other);  ///< Learns only what it knows of other clusters.
  /// Learns that what @p other knows is over, but not what it wrote. This is what a signal from
  /// another block gives at block scope, and CUTLASS relies on it to release a stage.
  void join_without_writes(const Clock& other);
  void clear();               ///< Forgets everything.
  std::size_t bytes() const;  ///< About how much of the host's memory it takes.
  /// Whether it knows of no actor of the cluster.
  bool is_empty() const { return visible_.empty() && only_over_.empty(); }

  bool follows_earlier_kernels = false;  ///< Whether it knows of a `griddepcontrol.wait`.

 private:
  using Times = std::vector<Time>;
  using Releases = std::pair<std::uint32_t, std::uint32_t>;  // A flag, and a count.

  static Time at(const Times& times, std::size_t actor) {
    return actor < times.size() ? times[actor] : 0;
  }

  // All but the first stay empty in most kernels, and then cost nothing.
  Times visible_;
  Times only_over_;
  Times proxy_fenced_;
  std::vector<Releases> releases_;  // Sorted.
};

}  // namespace workbook::simulator
