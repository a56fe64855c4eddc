/**
 * @file
 * @brief A block's shared memory, which remembers who touched each part so that it can find races.
 */
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "simulator/machine/launch.h"
#include "simulator/machine/ordering.h"

namespace workbook::simulator {

class Block;
class Cluster;
struct Warpgroup;

/// What fresh memory holds: a huge number as an int, float or bf16, and NaN as a half.
inline constexpr std::byte kGarbage{0x7f};

/// One thread's access to a range of shared memory.
struct SharedAccess {
  Warp& warp;             ///< Its warp, whose current instruction makes the access.
  int lane;               ///< Its lane.
  std::uint32_t address;  ///< The first byte.
  std::uint32_t bytes;    ///< How many.
};

/**
 * @brief Shared memory and its race detector.
 *
 * Two accesses race if one writes and neither happens before the other, in whichever order they ran
 * here. Atomic ("strong") accesses do not race with each other, nor do writes of the same value.
 * All but check_bounds() expect a range that is in bounds. Addresses are without the block's rank,
 * and the accessing warp may belong to any block of the cluster.
 */
class SharedMemory {
 public:
  explicit SharedMemory(const Block& owner);         ///< Lays out the variables of @p owner.
  void reset();                                      ///< Starts a block.
  bool exists() const { return !regions_.empty(); }  ///< Whether the kernel has any.

  std::byte* data(std::uint32_t address) { return bytes_.data() + address; }  ///< The bytes.
  /// Whether all @p bytes bytes at @p address are in one variable.
  bool holds(std::uint64_t address, std::uint64_t bytes) const;
  /// Stops the kernel if @p access is out of bounds. @p verb is such as "reads".
  void check_bounds(const SharedAccess& access, const char* verb) const;
  /// Says where @p bytes bytes at @p address, which are out of bounds, lie.
  std::string describe_outside(std::uint32_t address, std::uint32_t bytes) const;
  /// Such as "byte 64 of `tile`".
  std::string describe_address(std::uint32_t address) const;
  /// The same, followed by the block unless that is the one of @p viewer.
  std::string describe_for(const Warp& viewer, std::uint32_t address) const;
  /// The call that makes this block's writes visible to @p viewer, such as "__syncthreads()".
  const char* barrier_for(const Warp& viewer) const;

  /// Notes a read by each of @p lanes. Returns those that read something unwritten.
  LaneMask read(Warp& warp, LaneMask lanes, const Lanes& addresses, std::uint32_t bytes,
                bool is_strong);
  /// Whether all @p bytes bytes at @p address have been written.
  bool is_written(std::uint32_t address, std::uint32_t bytes);
  /// Notes that @p value is about to be written.
  void write(const SharedAccess& access, const std::byte* value, bool is_strong);

  /// Notes that an asynchronous copy may write the range at any moment from now on.
  /// If it @p needs_proxy_fence, as a bulk copy does, one must follow the earlier accesses.
  void begin_copy_in(const SharedAccess& access, bool needs_proxy_fence);
  /// Notes that the copy is over for whoever knows @p actor at @p time.
  void end_copy_in(Extent range, int actor, Time time);
  /// Notes that the copy has brought the cell at @p address the unwritten global @p source.
  void note_copied_garbage(std::uint32_t address, std::uint64_t source);
  /// Stops the kernel if that is why @p address is unwritten. @p use says where the value went.
  void check_not_copied_garbage(std::uint32_t address, const std::string& use) const;
  /// Notes that a bulk copy may read the range at any moment from now on.
  void begin_copy_out(const SharedAccess& access);
  /// Notes that the thread which started that copy has waited for it.
  void end_copy_out(const SharedAccess& access);

  /**
   * @brief Notes that the latest wgmma of a warpgroup may read until it is waited for.
   * @param group The warpgroup.
   * @param readers Those of its warps that need the data. Each must know that it is there.
   * @param known What the lanes of each of them know together.
   * @param chunks The addresses of the 16-byte pieces that are read.
   * @return Whether all of them have been written.
   */
  bool read_for_wgmma(const Warpgroup& group, std::span<Warp> readers, std::span<const Clock> known,
                      std::span<const std::uint32_t> chunks);

 private:
  enum class Kind : std::uint8_t {
    kNone,
    kCopiedGarbage,
    kRead,
    kWrite,
    kStrongRead,
    kStrongWrite,
    kWgmmaRead,
    kCopyIn,
    kCopiedOut,
    kCopyOut
  };
  /// An access by some lanes of a warp since the last plain write.
  struct Visit {
    LaneMask lanes;
    Time time;
    Pc pc;
    std::uint16_t warp;  // Its Warp::id.
    Kind kind;
  };
  /// The history of the smallest piece that the kernel accesses.
  struct Cell {
    std::uint64_t generation = 0;
    Time time = 0;  // These five describe the last plain write or copy.
    Pc pc = 0;
    std::uint16_t actor = 0;
    std::uint16_t thread = 0;  // As an actor.
    Kind kind = Kind::kNone;
    bool has_strong_write = false;
    std::vector<Visit> visits;

    bool is_written() const { return kind > Kind::kCopiedGarbage || has_strong_write; }
  };
  /// What one warpgroup's wgmmas have read. They finish in order, so only the last read matters.
  struct WgmmaReads {
    int actor = 0;
    std::vector<std::pair<Time, Pc>> by_chunk;
  };
  /// The thread that is making an access, and what it knows.
  struct Visitor {
    Warp& warp;
    int lane;
    int thread;  // As an actor.
    Kind kind;
    Time now;
    const Clock& known;

    bool knows(int actor, Time time) const { return sees(actor, time) || time <= known.of(actor); }
    bool sees(int actor, Time time) const {
      return time <= known.visible(actor) || (actor == thread && time != kNever);
    }
  };

  Cell& cell_at(std::uint32_t address);
  Visitor visitor(const SharedAccess& access, Kind kind) const;
  static bool sees_write(const Visitor& visitor, const Cell& cell);
  static void make_room(std::vector<Visit>& visits, const Cluster& cluster);
  static void add_visit(const Visitor& visitor, LaneMask lanes, Cell& cell);
  void check_read(Visitor reader, LaneMask lanes, const Cell& cell, std::uint32_t address) const;
  void check_write_seen(const Visitor& visitor, const Cell& cell, std::uint32_t address) const;
  void check_visits(const Visitor& visitor, const Cell& cell, std::uint32_t address) const;
  void check_proxy_fenced(const Visitor& visitor, const Cell& cell, std::uint32_t address) const;
  void check_refill_fenced(const Visitor& copier, const Cell& cell, std::uint32_t address) const;
  void check_wgmma_reads(const Visitor& writer, const SharedAccess& access) const;
  void overwrite(const Visitor& visitor, Cell& cell, std::uint32_t address);
  [[noreturn]] void report_unfenced_refill(const Visitor& copier, std::uint32_t address,
                                           int other_thread, Pc other_pc, Kind other_kind) const;
  [[noreturn]] void report_narrow_scope(const Visitor& reader, const Cell& cell,
                                        std::uint32_t address) const;
  [[noreturn]] void report_race(const Visitor& visitor, std::uint32_t address, int other_thread,
                                Pc other_pc, Kind other_kind, Time other_time) const;

  const Block& owner_;
  std::vector<Region> regions_;
  std::vector<std::byte> bytes_;
  std::vector<Cell> cells_;
  std::vector<WgmmaReads> wgmma_reads_;                               // By warpgroup.
  std::unordered_map<std::uint32_t, std::uint64_t> garbage_sources_;  // By cell.
  std::uint32_t grain_;
  int grain_shift_;
  std::uint64_t generation_ = 0;
};

}  // namespace workbook::simulator
