/**
 * @file
 * @brief Copies that have been started and have not landed.
 *
 * Each lands as late as is legal: when a wait cannot end without it. A kernel that forgets to wait
 * therefore fails every time, and not only when a GPU is busy.
 */
#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <vector>

#include "simulator/machine/global_history.h"
#include "simulator/machine/mbarriers.h"
#include "simulator/numbers/update.h"

namespace workbook::simulator {

/// A part of a tensor map's box that is adjacent at both ends, and inside the tensor.
struct Piece {
  std::byte* global = nullptr;  ///< Its global end.
  std::uint32_t offset = 0;     ///< Its shared end, from the start of the box.
  std::uint32_t bytes = 0;      ///< Its size.
};

/// One run of bytes on its way between global and shared memory.
struct Copy {
  std::byte* global = nullptr;     ///< Its global end.
  std::uint32_t shared = 0;        ///< Its shared end.
  std::uint32_t bytes = 0;         ///< Its size.
  std::uint32_t zeros = 0;         ///< How many of its last bytes a load fills with zeros instead.
  const Update* update = nullptr;  ///< What a store does in place of overwriting.
  /// For a box, these replace #global. What they leave out is loaded as zeros, and not stored.
  std::shared_ptr<const std::vector<Piece>> pieces = nullptr;
};

/// The asynchronous copies of one block. Their ranges must have been checked.
class AsyncCopies {
 public:
  explicit AsyncCopies(Block& block);  ///< The copies of @p block.

  /// `cp.async`. Its lanes share the @p access to global memory.
  void start_load(Warp& warp, int lane, const Copy& copy, AccessId access);
  void commit_loads(int thread);                               ///< `cp.async.commit_group`
  void wait_for_loads(int thread, std::uint64_t groups_left);  ///< `cp.async.wait_group`
  /// Whether @p thread has started a `cp.async` and not waited for it.
  bool is_loading(int thread) const { return !loads_[thread].copies.empty(); }
  /// Makes @p thread arrive on @p mbarrier once the loads that it has started have landed.
  void arrive_after_loads(int thread, Mbarrier& mbarrier);

  /// A bulk copy into shared memory, which reports to @p mbarrier. Any block may start it.
  void start_bulk_load(Warp& warp, int lane, const Copy& copy, Mbarrier& mbarrier);
  /// `st.async`: @p data is on its way to @p address, and reports to @p mbarrier.
  void start_async_store(Warp& warp, int lane, std::uint32_t address, std::vector<std::byte> data,
                         Mbarrier& mbarrier);
  /// Lands what the current phase of @p mbarrier needs, if that is all that it is waiting for.
  void land_for(Mbarrier& mbarrier);
  /// How many bulk loads have been started and not waited for.
  std::uint64_t bulk_loads_in_flight() const { return bulk_loads_.size(); }
  /// The bytes that are on their way to @p mbarrier.
  std::int64_t bytes_in_flight(const Mbarrier& mbarrier) const;

  void start_bulk_store(Warp& warp, int lane,
                        const Copy& copy);  ///< A bulk copy out of shared memory.
  void commit_bulk_stores(int thread);      ///< `cp.async.bulk.commit_group`
  /// `cp.async.bulk.wait_group`. With @p only_reads, the data need not have reached global memory.
  void wait_for_bulk_stores(Warp& warp, int lane, std::uint64_t groups_left, bool only_reads);

  /// Ends the block. Stops the kernel if a bulk copy still needs its shared memory.
  void finish();

 private:
  struct Pending {
    Copy copy;
    int actor = 0;  // The thread that started it.
    Pc pc = 0;
    std::uint64_t group = 0;
    Mbarrier* mbarrier = nullptr;
    std::vector<std::byte> data;  // The value of st.async, or what a bulk store has read so far.
    AccessId access = 0;          // To global memory. `st.async` has none.
    bool reads_unwritten = false;
  };
  struct Queue {
    std::vector<Pending> copies;  // Oldest first.
    std::uint64_t committed = 0;  // Groups.
    std::uint64_t landed = 0;     // Copies.
  };
  struct Arrival {
    int thread = 0;
    std::uint64_t loads = 0;  // How many of the thread's loads must have landed.
    Mbarrier* mbarrier = nullptr;
  };

  Pending& start(std::vector<Pending>& queue, Warp& warp, int lane, const Copy& copy,
                 AccessId access);
  void fill(const Pending& load, int actor, Time time);
  void pass_on_unwritten(const Copy& copy);
  void land_loads(int thread, std::size_t count);
  static void deliver(const Pending& store);

  Block& block_;
  bool is_used_ = false;
  std::vector<Queue> loads_;   // By thread.
  std::vector<Queue> stores_;  // By thread.
  std::vector<Pending> bulk_loads_;
  std::vector<Arrival> arrivals_;
};

}  // namespace workbook::simulator
