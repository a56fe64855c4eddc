/**
 * @file
 * @brief What has been released to each address, by a release or by a write after a fence.
 */
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "simulator/machine/clock.h"

namespace workbook::simulator {

/// What one thread had done, and knew, when it ran a fence or a release.
struct Release {
  std::shared_ptr<const Clock> known;  ///< What it knew of others. Null if there was no release.
  int actor = 0;                       ///< The thread.
  Time time = 0;                       ///< Its own time.

  void add_to(Clock& clock) const;  ///< Teaches @p clock all of it.
};

/**
 * @brief The flags of one launch. A flag is any address that has been released to.
 *
 * A Clock has no room for the threads of a whole grid. So the releases to a flag at device scope
 * are numbered, and a thread that reads the flag learns only how many there have been.
 */
class Flags {
 public:
  void start_cluster();  ///< Starts the next cluster. They are numbered from 1, in this order.
  std::uint32_t cluster() const { return cluster_; }  ///< The number of the running cluster.

  /// Passes @p release, made in the block of @p rank, to those who read @p address at @p scope.
  void release(std::uint64_t address, unsigned rank, Scope scope, const Release& release);
  /// What a thread in the block of @p rank gets from @p address at exactly @p scope, or null.
  const Clock* released(std::uint64_t address, unsigned rank, Scope scope) const;
  bool any() const { return !near_.empty() || !far_.empty(); }  ///< Whether there is a flag.
  /// Whether any cluster has released anything to later ones.
  bool crosses_clusters() const { return !far_.empty(); }
  std::uint64_t bytes() const { return bytes_; }  ///< About how much memory those releases take.

  /// Whether @p known includes the @p time of @p actor in the earlier @p cluster.
  bool includes(const Clock& known, std::uint32_t cluster, int actor, Time time) const;

 private:
  struct NearFlag {
    std::vector<Clock> by_rank;
    Clock of_cluster;
  };
  struct FarFlag {
    std::uint32_t number = 0;
    Clock released;  // Only its releases() are set.
  };
  struct FarRelease {
    std::uint32_t flag = 0;
    std::uint32_t number = 0;  // From 1, among those to its flag.
    Release release;
  };

  std::uint32_t cluster_ = 0;
  std::uint64_t bytes_ = 0;
  std::unordered_map<std::uint64_t, NearFlag> near_;  // Of the running cluster.
  std::unordered_map<std::uint64_t, FarFlag> far_;
  std::vector<std::vector<FarRelease>> far_releases_;  // By cluster.
};

}  // namespace workbook::simulator
