/**
 * @file
 * @brief Releases to flags, within a cluster and from one cluster to later ones.
 */
#include "simulator/machine/flags.h"

namespace workbook::simulator {

void Release::add_to(Clock& clock) const {
  clock.join(*known);
  clock.set(actor, std::max(time, clock.visible(actor)));
}

void Flags::start_cluster() {
  ++cluster_;
  if (!near_.empty()) near_ = {};
}

void Flags::release(std::uint64_t address, unsigned rank, Scope scope, const Release& release) {
  if (scope == Scope::kCluster) return release.add_to(near_[address].of_cluster);
  if (scope == Scope::kBlock) {
    std::vector<Clock>& by_rank = near_[address].by_rank;
    if (rank >= by_rank.size()) by_rank.resize(rank + 1);
    return release.add_to(by_rank[rank]);
  }
  const auto next = static_cast<std::uint32_t>(far_.size());
  FarFlag& flag = far_.try_emplace(address, FarFlag{next}).first->second;
  const std::uint32_t number = flag.released.releases(flag.number) + 1;
  const std::size_t before = number == 1 ? 0 : flag.released.bytes();
  flag.released.join_releases(*release.known);
  flag.released.set_releases(flag.number, number);
  far_releases_.resize(cluster_ + 1);
  std::vector<FarRelease>& releases = far_releases_[cluster_];
  const bool shares_clock = !releases.empty() && releases.back().release.known == release.known;
  bytes_ += sizeof(FarRelease) + flag.released.bytes() - before +
            (shares_clock ? 0 : release.known->bytes());
  releases.push_back({flag.number, number, release});
}

const Clock* Flags::released(std::uint64_t address, unsigned rank, Scope scope) const {
  if (scope == Scope::kDevice) {
    const auto flag = far_.find(address);
    return flag != far_.end() ? &flag->second.released : nullptr;
  }
  const auto flag = near_.find(address);
  if (flag == near_.end()) return nullptr;
  if (scope == Scope::kCluster) return &flag->second.of_cluster;
  return rank < flag->second.by_rank.size() ? &flag->second.by_rank[rank] : nullptr;
}

bool Flags::includes(const Clock& known, std::uint32_t cluster, int actor, Time time) const {
  if (cluster >= far_releases_.size()) return false;
  return std::ranges::any_of(far_releases_[cluster], [&](const FarRelease& far) {
    const Release& release = far.release;
    return time <= (actor == release.actor ? release.time : release.known->of(actor)) &&
           far.number <= known.releases(far.flag);
  });
}

}  // namespace workbook::simulator
