/**
 * @file
 * @brief The race detector of global memory.
 */
#pragma once

#include <cstddef>
#include <span>

#include "simulator/machine/racy_loads.h"

namespace workbook::simulator {

class Warp;

/**
 * @brief Checks each access to global memory against the earlier ones of its launch.
 *
 * As in SharedMemory, two accesses race if one writes and neither happens before the other, in
 * whichever order they ran here. Strong accesses do not race if the scope of each includes the
 * other's thread, nor do plain writes of the same value. All ranges must be in bounds.
 */
class GlobalMemory {
 public:
  using Kind = GlobalAccess::Kind;  ///< What an access does.

  /// Starts a run of a launch. Without @p unwritten, all memory counts as written.
  GlobalMemory(UnwrittenMemory* unwritten, RacyLoads& racy_loads)
      : history_(unwritten), racy_loads_(racy_loads) {}
  /// Ends a cluster. Unless @p may_be_acquired, nothing orders it or those before it with the rest.
  void end_cluster(bool may_be_acquired);

  /// The access that @p lanes make with their current instruction. Stops the kernel if it comes
  /// before the `griddepcontrol.wait` that it needs.
  AccessId begin(Warp& warp, LaneMask lanes, Kind kind, Scope scope = Scope::kDevice);
  /// The same for an asynchronous copy, which lasts until end_copy().
  AccessId begin_copy(Warp& warp, LaneMask lanes, Kind kind);
  /// Notes that @p copy is over at @p time: that of the actor @p mbarrier, or else of its thread.
  void end_copy(AccessId copy, Time time, int mbarrier = 0);

  /// Notes that @p lanes load @p values, which are registers of @p element_bytes each, with a plain
  /// load. Marks those that are unwritten or race.
  void load(Warp& warp, LaneMask lanes, const Lanes& addresses, std::span<const Slot> values,
            std::uint32_t element_bytes);
  /// Notes the plain stores of those of @p lanes that meet no other thread's access. Returns the
  /// other lanes, each of which must call touch() when the lower lanes have stored.
  LaneMask store(Warp& warp, LaneMask lanes, const Lanes& addresses, std::uint32_t bytes);
  /**
   * @brief Notes any access of one lane to any range.
   * @param warp The warp.
   * @param lane The lane.
   * @param access From begin() or begin_copy().
   * @param range The range, whose offset is its address.
   * @param value For a plain write: what is about to be written.
   * @return Whether any of the range was unwritten.
   */
  bool touch(Warp& warp, int lane, AccessId access, Extent range, const std::byte* value = nullptr);

  /// Whether nothing has written any of the @p bytes bytes at @p address, which lie in one chunk.
  bool is_unwritten(std::uint64_t address, std::uint32_t bytes);
  /// Marks those of @p values, as in load(), that @p lane has read from unwritten memory.
  void mark_unwritten(Warp& warp, int lane, std::uint64_t address, std::span<const Slot> values,
                      std::uint32_t element_bytes);
  /// Stops the kernel, because what the racy @p load read at @p address is used.
  [[noreturn]] void report_racy_load(const Warp& warp, GlobalHistory::Stamp load,
                                     std::uint64_t address) const;
  /// Whether a strong access was made whose effect, rounding aside, may depend on which came first.
  bool has_order_dependent_access() const { return has_order_dependent_access_; }

 private:
  using Cell = GlobalHistory::Cell;
  using Page = GlobalHistory::Page;
  /// The thread that is making an access, and where.
  struct Visitor {
    const Warp& warp;
    int lane;
    AccessId access;
    Extent cell;  // Its offset is its address.
  };

  AccessId add(Warp& warp, LaneMask lanes, const GlobalAccess& access);
  bool knows(const Visitor& visitor, const GlobalAccess& other, int other_lane) const;
  LaneMask unknown_lanes(const Visitor& visitor, GlobalVisit other) const;
  bool check(const Visitor& visitor, GlobalVisit other) const;
  void check_write_seen(const Visitor& visitor, const Page& page, std::size_t index) const;
  void check_readers(const Visitor& visitor, Cell cell);
  void check_crowd(const Visitor& visitor, const GlobalHistory::Crowd& crowd) const;
  void add_reader(const Visitor& visitor, LaneMask lanes, Cell cell);
  void read_cell(const Visitor& visitor, LaneMask lanes, Page& page, std::size_t index);
  void write_cell(const Visitor& visitor, Page& page, std::size_t index, const std::byte* value);
  void update_cell(const Visitor& visitor, Page& page, std::size_t index);
  void save(const Visitor& visitor, const Page& page);
  bool read_quickly(Page& page, std::size_t index, GlobalHistory::Stamp stamp);
  bool is_reread(const Page& page, std::size_t first, AccessId access) const;
  bool note_dense(AccessId access, std::uint64_t address, int shift);
  void mark_racy(Warp& warp, int lane, AccessId access, std::uint64_t address,
                 std::span<const Slot> values, std::uint32_t element_bytes) const;

  GlobalHistory history_;
  RacyLoads& racy_loads_;
  bool has_order_dependent_access_ = false;
};

}  // namespace workbook::simulator
