/**
 * @file
 * @brief Joining vector clocks.
 */
#include "simulator/machine/clock.h"

namespace workbook::simulator {
namespace {

inline void join_times(std::vector<Time>& times, const std::vector<Time>& other) {
  const std::size_t count = other.size();
  if (count == 0) return;
  if (times.empty()) {
    times = other;
    return;
  }
  if (count > times.size()) times.resize(count);
  // Sizes are multiples of 32, and a loop of fixed length is vectorised even at -O2.
  for (std::size_t first = 0; first < count; first += kWarpSize) {
    std::array<Time, kWarpSize> theirs;
    std::copy_n(&other[first], kWarpSize, theirs.begin());
    Time* ours = &times[first];
    for (int i = 0; i < kWarpSize; ++i) ours[i] = ours[i] > theirs[i] ? ours[i] : theirs[i];
  }
}

void set_times(std::vector<Time>& times, std::size_t first, LaneMask lanes, Time time) {
  if (first >= times.size()) times.resize(first + kWarpSize);
  for_each_lane_fast(lanes, [warp = &times[first], time](int lane) { warp[lane] = time; });
}

}  // namespace

std::uint32_t Clock::releases(std::uint32_t flag) const {
  const auto found = std::ranges::lower_bound(releases_, flag, {}, &Releases::first);
  return found != releases_.end() && found->first == flag ? found->second : 0;
}

void Clock::set(std::size_t actor, Time time) {
  if (actor >= visible_.size()) visible_.resize(round_up(actor + 1, kWarpSize));
  visible_[actor] = time;
}

void Clock::set_lanes(std::size_t first, LaneMask lanes, Time time) {
  set_times(visible_, first, lanes, time);
}

void Clock::set_releases(std::uint32_t flag, std::uint32_t count) {
  auto place = std::ranges::lower_bound(releases_, flag, {}, &Releases::first);
  if (place == releases_.end() || place->first != flag) place = releases_.insert(place, {flag, 0});
  place->second = std::max(place->second, count);
}

void Clock::fence_proxy(std::size_t first, LaneMask lanes, Time time) {
  join_times(proxy_fenced_, visible_);
  join_times(proxy_fenced_, only_over_);
  set_times(proxy_fenced_, first, lanes, time);
}

void Clock::join(const Clock& other) {
  join_times(visible_, other.visible_);
  join_times(only_over_, other.only_over_);
  join_times(proxy_fenced_, other.proxy_fenced_);
  if (!other.releases_.empty()) join_releases(other);
  follows_earlier_kernels = follows_earlier_kernels || other.follows_earlier_kernels;
}

void Clock::join_releases(const Clock& other) {
  const auto own = std::ssize(releases_);
  releases_.insert(releases_.end(), other.releases_.begin(), other.releases_.end());
  std::inplace_merge(releases_.begin(), releases_.begin() + own, releases_.end());
  // Of two counts for one flag, the higher comes second.
  const auto is_same_flag = [](Releases a, Releases b) { return a.first == b.first; };
  releases_.erase(releases_.begin(),
                  std::unique(releases_.rbegin(), releases_.rend(), is_same_flag).base());
}

void Clock::join_without_writes(const Clock& other) {
  join_times(only_over_, other.visible_);
  join_times(only_over_, other.only_over_);
  join_times(proxy_fenced_, other.proxy_fenced_);
  follows_earlier_kernels = follows_earlier_kernels || other.follows_earlier_kernels;
}

std::size_t Clock::bytes() const {
  return sizeof(*this) + releases_.size() * sizeof(Releases) +
         (visible_.size() + only_over_.size() + proxy_fenced_.size()) * sizeof(Time);
}

void Clock::clear() {
  visible_.clear();
  only_over_.clear();
  proxy_fenced_.clear();
  releases_.clear();
  follows_earlier_kernels = false;
}

}  // namespace workbook::simulator
