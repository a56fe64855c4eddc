/**
 * @file
 * @brief Releases, acquires and fences.
 */
#include "simulator/machine/ordering.h"

#include <algorithm>
#include <utility>

#include "simulator/ptx/types.h"

namespace workbook::simulator {

void Ordering::reset() {
  for (WarpState& state : warps_) {
    state.now = 1;
    state.fenced = {};
    state.observed.clear();
    for (View& view : state.views) view.lanes = 0;
    state.views.front().lanes = kAllLanes;
    state.views.front().clock.clear();
  }
}

void Ordering::Common::reset() {
  proxy_fenced.clear();
  flags.start_cluster();
}

Ordering::View& Ordering::spare_view(WarpState& state) {
  const auto spare = std::ranges::find(state.views, LaneMask{0}, &View::lanes);
  return spare != state.views.end() ? *spare : state.views.emplace_back();
}

/// Calls @p change with each view of @p lanes, after giving the other lanes views of their own.
template <typename Change>
void Ordering::change_views(int warp, LaneMask lanes, Change change) {
  WarpState& state = warps_[warp];
  for (std::size_t i = 0; i < state.views.size(); ++i) {
    if ((state.views[i].lanes & lanes) == 0) continue;
    if (const LaneMask left_out = state.views[i].lanes & ~lanes) {
      View& split = spare_view(state);
      split.lanes = left_out;
      split.clock = state.views[i].clock;
      state.views[i].lanes &= lanes;
    }
    change(state.views[i]);
  }
}

void Ordering::release(int warp, LaneMask lanes, Clock& into) {
  WarpState& state = warps_[warp];
  for (const View& view : state.views) {
    if ((view.lanes & lanes) != 0) into.join(view.clock);
  }
  into.set_lanes(first_actor(warp), lanes, state.now++);
}

void Ordering::release_without_writes(int warp, LaneMask lanes, Clock& into) {
  scratch_.clear();
  release(warp, lanes, scratch_);
  into.join_without_writes(scratch_);
}

void Ordering::acquire(int warp, LaneMask lanes, const Clock& from) {
  change_views(warp, lanes, [&](View& view) { view.clock.join(from); });
}

void Ordering::acquire_without_writes(int warp, LaneMask lanes, const Clock& from) {
  change_views(warp, lanes, [&](View& view) { view.clock.join_without_writes(from); });
}

void Ordering::acquire_at_fence(int warp, LaneMask lanes, Scope scope, const Clock& from) {
  std::vector<Observed>& observed = warps_[warp].observed;
  auto alike = std::ranges::find_if(
      observed, [&](const Observed& old) { return old.lanes == lanes && old.scope == scope; });
  if (alike == observed.end()) alike = observed.insert(alike, {lanes, scope});
  alike->clock.join(from);
}

void Ordering::synchronize(int warp, LaneMask lanes) {
  scratch_.clear();
  release(warp, lanes, scratch_);
  WarpState& state = warps_[warp];
  for (View& view : state.views) view.lanes &= ~lanes;
  View& merged = spare_view(state);
  merged.lanes = lanes;
  std::swap(merged.clock, scratch_);
}

void Ordering::fence(int warp, LaneMask lanes, Semantics semantics) {
  WarpState& state = warps_[warp];
  for (Observed& observed : state.observed) {
    if (!semantics.acquires || observed.scope > semantics.scope) continue;
    acquire(warp, observed.lanes & lanes, observed.clock);
    observed.lanes &= ~lanes;
  }
  std::erase_if(state.observed, [](const Observed& observed) { return observed.lanes == 0; });
  if (!semantics.releases) return;

  const int widest = static_cast<int>(semantics.scope);
  for (int scope = 0; scope <= widest; ++scope) state.fenced[scope] |= lanes;
  state.fences.resize(kWarpSize);
  for (const View& view : state.views) {
    if ((view.lanes & lanes) == 0) continue;
    const auto known = std::make_shared<const Clock>(view.clock);
    for_each_lane(view.lanes & lanes, [&](int lane) {
      std::fill_n(state.fences[lane].begin(), widest + 1,
                  Release{known, first_actor(warp) + lane, state.now});
    });
  }
  ++state.now;
}

void Ordering::fence_proxy(int warp, LaneMask lanes) {
  change_views(warp, lanes, [&](View& view) {
    view.clock.fence_proxy(first_actor(warp), view.lanes, now(warp));
  });
  release(warp, lanes, proxy_fenced);
}

void Ordering::wait_for_earlier_kernels(int warp, LaneMask lanes) {
  change_views(warp, lanes, [](View& view) { view.clock.follows_earlier_kernels = true; });
}

void Ordering::write_flag(int warp, int lane, std::uint64_t address, Semantics semantics) {
  WarpState& state = warps_[warp];
  if (!semantics.releases && !has_lane(fenced(warp, Scope::kBlock), lane)) return;
  // SharedMemory does not know that a read which sees a write follows it, so a flag in shared
  // memory releases its own write too, and with it all that lies between the fence and the write.
  const bool is_shared = space_of(address) == Space::kShared;
  Release present;
  if (semantics.releases || is_shared) {
    present = {std::make_shared<const Clock>(known_by(warp, lane)), first_actor(warp) + lane,
               state.now++};
  }
  for (const Scope scope : kScopes) {
    if (scope > semantics.scope || (is_shared && scope == Scope::kDevice)) break;
    if (!semantics.releases && !has_lane(fenced(warp, scope), lane)) break;
    flags_.release(address, rank_, scope,
                   present.known ? present : state.fences[lane][static_cast<int>(scope)]);
  }
}

void Ordering::read_flag(int warp, int lane, std::uint64_t address, Semantics semantics) {
  if (!flags_.any()) return;
  for (const Scope scope : kScopes) {
    const Clock* released =
        scope <= semantics.scope ? flags_.released(address, rank_, scope) : nullptr;
    if (released == nullptr) continue;
    if (semantics.acquires) {
      acquire(warp, lane_bit(lane), *released);
    } else {
      acquire_at_fence(warp, lane_bit(lane), scope, *released);
    }
  }
}

}  // namespace workbook::simulator
