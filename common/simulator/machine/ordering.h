/**
 * @file
 * @brief Happens-before: what each thread of a block knows, and how synchronising changes that.
 */
#pragma once

#include <vector>

#include "simulator/machine/flags.h"

namespace workbook::simulator {

/// How a fence, or an atomic or volatile access, synchronises.
struct Semantics {
  Scope scope = Scope::kDevice;  ///< With whom.
  bool acquires = false;         ///< Whether it learns what has been released.
  bool releases = false;         ///< Whether it passes on what came before it.
};

/// What each thread of a block knows. Lanes that know the same share a clock, which keeps it cheap.
class Ordering {
 public:
  /// What the blocks of a cluster share.
  struct Common {
    Clock proxy_fenced;  ///< See Ordering::proxy_fenced.
    Flags flags;         ///< What has been released to each address.

    void reset();  ///< Starts a cluster.
  };

  /// For the block of @p rank, which has as many @p warps as the others of its cluster.
  Ordering(Common& common, unsigned rank, int warps)
      : proxy_fenced(common.proxy_fenced), warps_(warps), rank_(rank), flags_(common.flags) {}
  void reset();  ///< Starts a block.

  Time now(int warp) const { return warps_[warp].now; }  ///< The stamp for an access by @p warp.
  /// What @p lane of @p warp knows of other threads.
  const Clock& known_by(int warp, int lane) const { return view_of(warp, lane).clock; }
  /// Lanes of @p warp that know the same as @p lane.
  LaneMask lanes_like(int warp, int lane) const { return view_of(warp, lane).lanes; }

  void release(int warp, LaneMask lanes, Clock& into);  ///< Publishes what @p lanes did and know.
  /// The same for a release at block scope that goes to another block. See Clock.
  void release_without_writes(int warp, LaneMask lanes, Clock& into);
  void acquire(int warp, LaneMask lanes, const Clock& from);  ///< Teaches @p lanes.
  /// Teaches @p lanes that what @p from knows is over. See Clock::join_without_writes().
  void acquire_without_writes(int warp, LaneMask lanes, const Clock& from);
  /// Teaches @p lanes once they run a fence of at least @p scope.
  void acquire_at_fence(int warp, LaneMask lanes, Scope scope, const Clock& from);
  void synchronize(int warp, LaneMask lanes);  ///< Makes @p lanes know each other.

  /// A fence. The later atomic and volatile writes of @p lanes release what came before it.
  void fence(int warp, LaneMask lanes, Semantics semantics);
  /// The lanes of @p warp that have run a releasing fence of at least @p scope.
  LaneMask fenced(int warp, Scope scope) const {
    return warps_[warp].fenced[static_cast<int>(scope)];
  }
  void fence_proxy(int warp, LaneMask lanes);               ///< `fence.proxy.async`
  void wait_for_earlier_kernels(int warp, LaneMask lanes);  ///< `griddepcontrol.wait`

  /// An atomic or volatile write to the generic @p address.
  void write_flag(int warp, int lane, std::uint64_t address, Semantics semantics);
  /// An atomic or volatile read of the generic @p address.
  void read_flag(int warp, int lane, std::uint64_t address, Semantics semantics);

  Clock& proxy_fenced;  ///< The writes that a `fence.proxy.async` has made visible to bulk copies.

 private:
  struct View {
    LaneMask lanes = 0;  // Empty views are spares, kept for their memory.
    Clock clock;
  };
  /// What some lanes have read without acquiring it.
  struct Observed {
    LaneMask lanes = 0;
    Scope scope = Scope::kBlock;
    Clock clock;
  };
  struct WarpState {
    Time now = 1;
    std::array<LaneMask, kScopes.size()> fenced{};
    std::vector<std::array<Release, kScopes.size()>> fences;  // By lane: the latest of each scope.
    std::vector<Observed> observed;
    std::vector<View> views{1};
  };

  const View& view_of(int warp, int lane) const {
    const View* view = warps_[warp].views.data();
    while (!has_lane(view->lanes, lane)) ++view;
    return *view;
  }
  int first_actor(int warp) const {
    return (static_cast<int>(rank_ * warps_.size()) + warp) * kWarpSize;
  }
  static View& spare_view(WarpState& state);
  template <typename Change>
  void change_views(int warp, LaneMask lanes, Change change);

  std::vector<WarpState> warps_;
  unsigned rank_;
  Clock scratch_;
  Flags& flags_;
};

}  // namespace workbook::simulator
