/**
 * @file
 * @brief Starts and lands asynchronous copies.
 */
#include "simulator/machine/async_copies.h"

#include <algorithm>
#include <cstring>

#include "simulator/fault.h"
#include "simulator/machine/cluster.h"
#include "simulator/machine/global_reports.h"

namespace workbook::simulator {
namespace {

/// Calls @p visit with each Piece of global memory that @p copy reads or writes.
template <typename Visit>
void for_each_piece(const Copy& copy, Visit visit) {
  if (!copy.pieces) return visit(Piece{copy.global, 0, copy.bytes - copy.zeros});
  for (const Piece& piece : *copy.pieces) visit(piece);
}

std::uint64_t address_of(const Piece& piece) {
  return reinterpret_cast<std::uint64_t>(piece.global);
}

}  // namespace

AsyncCopies::AsyncCopies(Block& block)
    : block_(block), loads_(block.thread_count), stores_(block.thread_count) {}

/// Adds @p copy to @p queue, and tells the race detector of its end in global memory.
AsyncCopies::Pending& AsyncCopies::start(std::vector<Pending>& queue, Warp& warp, int lane,
                                         const Copy& copy, AccessId access) {
  is_used_ = true;
  Pending& pending = queue.emplace_back(Pending{copy, warp.actor(lane), warp.pc});
  pending.access = access;
  if (access == 0) return pending;
  const std::byte* source = block_.shared.data(copy.shared);
  for_each_piece(copy, [&](const Piece& piece) {
    if (!block_.launch.global.touch(warp, lane, access, {address_of(piece), piece.bytes},
                                    source + piece.offset))
      return;
    if (copy.update != nullptr)
      report_unwritten_global(warp, lane, warp.pc, "updates", address_of(piece), "");
    pending.reads_unwritten = true;
  });
  return pending;
}

/// Copying garbage is harmless, as loading it is. So it is reported only if a thread uses it.
void AsyncCopies::pass_on_unwritten(const Copy& copy) {
  const std::uint32_t grain = block_.launch.program.narrowest_shared_access;
  for_each_piece(copy, [&](const Piece& piece) {
    for (std::uint32_t at = 0; at + grain <= piece.bytes; at += grain) {
      if (block_.launch.global.is_unwritten(address_of(piece) + at, grain))
        block_.shared.note_copied_garbage(copy.shared + piece.offset + at, address_of(piece) + at);
    }
  });
}

void AsyncCopies::fill(const Pending& load, int actor, Time time) {
  const Copy& copy = load.copy;
  std::byte* destination = block_.shared.data(copy.shared);
  if (copy.pieces) {
    std::fill_n(destination, copy.bytes, std::byte{0});
    for (const Piece& piece : *copy.pieces)
      std::copy_n(piece.global, piece.bytes, destination + piece.offset);
  } else {
    std::fill_n(std::copy_n(copy.global, copy.bytes - copy.zeros, destination), copy.zeros,
                std::byte{0});
  }
  block_.shared.end_copy_in({copy.shared, copy.bytes}, actor, time);
  if (load.reads_unwritten) pass_on_unwritten(copy);
  if (load.access != 0)
    block_.launch.global.end_copy(load.access, time, load.mbarrier != nullptr ? actor : 0);
  ++block_.progress;
}

void AsyncCopies::start_load(Warp& warp, int lane, const Copy& copy, AccessId access) {
  block_.shared.begin_copy_in({warp, lane, copy.shared, copy.bytes}, false);
  Queue& queue = loads_[warp.thread_number(lane)];
  start(queue.copies, warp, lane, copy, access).group = queue.committed;
}

void AsyncCopies::commit_loads(int thread) { ++loads_[thread].committed; }

void AsyncCopies::land_loads(int thread, std::size_t count) {
  Queue& queue = loads_[thread];
  for (std::size_t i = 0; i < count; ++i)
    fill(queue.copies[i], queue.copies[i].actor, block_.ordering.now(thread / kWarpSize));
  queue.copies.erase(queue.copies.begin(),
                     queue.copies.begin() + static_cast<std::ptrdiff_t>(count));
  queue.landed += count;
}

void AsyncCopies::wait_for_loads(int thread, std::uint64_t groups_left) {
  const Queue& queue = loads_[thread];
  land_loads(thread, std::ranges::count_if(queue.copies, [&](const Pending& load) {
               return queue.committed - load.group > groups_left;
             }));
}

void AsyncCopies::arrive_after_loads(int thread, Mbarrier& mbarrier) {
  arrivals_.push_back({thread, loads_[thread].landed + loads_[thread].copies.size(), &mbarrier});
  is_used_ = true;
}

void AsyncCopies::start_bulk_load(Warp& warp, int lane, const Copy& copy, Mbarrier& mbarrier) {
  // CUDA promises that a barrier is all that `cuda::memcpy_async` needs, whichever copy it picks.
  block_.shared.begin_copy_in({warp, lane, copy.shared, copy.bytes},
                              !warp.instruction().is_in_memcpy_async);
  const AccessId access =
      block_.launch.global.begin_copy(warp, lane_bit(lane), GlobalAccess::Kind::kRead);
  start(bulk_loads_, warp, lane, copy, access).mbarrier = &mbarrier;
}

void AsyncCopies::start_async_store(Warp& warp, int lane, std::uint32_t address,
                                    std::vector<std::byte> data, Mbarrier& mbarrier) {
  const Copy copy{data.data(), address, static_cast<std::uint32_t>(data.size())};
  block_.shared.begin_copy_in({warp, lane, address, copy.bytes}, false);
  Pending& store = start(bulk_loads_, warp, lane, copy, 0);
  store.mbarrier = &mbarrier;
  store.data = std::move(data);  // Moving a vector leaves its elements where they are.
  // Unlike that of a bulk copy, its signal releases, and at cluster scope.
  warp.block.ordering.release(warp.index, lane_bit(lane),
                              &warp.block == &block_ ? mbarrier.arriving : mbarrier.peers_arriving);
}

void AsyncCopies::land_for(Mbarrier& mbarrier) {
  if (mbarrier.pending > std::ranges::count(arrivals_, &mbarrier, &Arrival::mbarrier)) return;
  const std::uint64_t phase = mbarrier.phase;
  std::erase_if(arrivals_, [&](const Arrival& arrival) {
    if (arrival.mbarrier != &mbarrier || mbarrier.pending == 0) return false;
    land_loads(arrival.thread,
               arrival.loads - std::min(arrival.loads, loads_[arrival.thread].landed));
    block_.ordering.release(arrival.thread / kWarpSize, lane_bit(arrival.thread % kWarpSize),
                            mbarrier.arriving);
    --mbarrier.pending;
    ++block_.progress;
    return true;
  });
  mbarrier.end_phase_if_complete();
  // If too few bytes were announced, the phase ends early and the later copies stay in flight.
  std::erase_if(bulk_loads_, [&](const Pending& load) {
    if (load.mbarrier != &mbarrier || mbarrier.phase != phase) return false;
    const bool is_from_peer =
        !load.data.empty() && &block_.cluster.warp_of(load.actor).block != &block_;
    const int actor = is_from_peer ? mbarrier.peers_actor : mbarrier.actor;
    fill(load, actor, ++mbarrier.copies_landed);
    (is_from_peer ? mbarrier.peers_arriving : mbarrier.arriving).set(actor, mbarrier.copies_landed);
    // A load from global memory cannot have started before that wait.
    if (load.access != 0) mbarrier.arriving.follows_earlier_kernels = true;
    mbarrier.pending_bytes -= load.copy.bytes;
    mbarrier.end_phase_if_complete();
    return true;
  });
}

std::int64_t AsyncCopies::bytes_in_flight(const Mbarrier& mbarrier) const {
  std::int64_t bytes = 0;
  for (const Pending& load : bulk_loads_) bytes += load.mbarrier == &mbarrier ? load.copy.bytes : 0;
  return bytes;
}

void AsyncCopies::start_bulk_store(Warp& warp, int lane, const Copy& copy) {
  block_.shared.begin_copy_out({warp, lane, copy.shared, copy.bytes});
  using enum GlobalAccess::Kind;
  const AccessId access = block_.launch.global.begin_copy(
      warp, lane_bit(lane), copy.update != nullptr ? kReduction : kWrite);
  Queue& queue = stores_[warp.thread_number(lane)];
  start(queue.copies, warp, lane, copy, access).group = queue.committed;
}

void AsyncCopies::commit_bulk_stores(int thread) { ++stores_[thread].committed; }

void AsyncCopies::deliver(const Pending& store) {
  if (store.copy.pieces) {
    for (const Piece& piece : *store.copy.pieces)
      std::copy_n(&store.data[piece.offset], piece.bytes, piece.global);
    return;
  }
  const Update* update = store.copy.update;
  if (update == nullptr) {
    std::ranges::copy(store.data, store.copy.global);
    return;
  }
  const unsigned bytes = update->type.bytes();
  for (std::size_t at = 0; at < store.data.size(); at += bytes) {
    std::byte* element = store.copy.global + at;
    store_bits(element, bytes,
               update->apply(load_bits(element, bytes), load_bits(&store.data[at], bytes)));
  }
}

void AsyncCopies::wait_for_bulk_stores(Warp& warp, int lane, std::uint64_t groups_left,
                                       bool only_reads) {
  Queue& queue = stores_[warp.thread_number(lane)];
  const auto end = std::ranges::partition_point(queue.copies, [&](const Pending& store) {
    return queue.committed - store.group > groups_left;
  });
  auto store = std::partition_point(queue.copies.begin(), end,
                                    [](const Pending& older) { return !older.data.empty(); });
  for (; store != end; ++store) {
    const std::byte* source = block_.shared.data(store->copy.shared);
    store->data.assign(source, source + store->copy.bytes);
    block_.shared.end_copy_out({warp, lane, store->copy.shared, store->copy.bytes});
  }
  if (only_reads) return;
  for (store = queue.copies.begin(); store != end; ++store) {
    deliver(*store);
    block_.launch.global.end_copy(store->access, block_.ordering.now(warp.index));
  }
  queue.copies.erase(queue.copies.begin(), end);
}

void AsyncCopies::finish() {
  if (!is_used_) return;
  const auto report = [&](const Pending& copy, const char* advice) {
    const Warp& warp = block_.cluster.warp_of(copy.actor);
    warp.fail_at(
        copy.pc, FaultKind::kRace, copy.actor % kWarpSize,
        text(&warp.block == &block_ ? "the block" : text("block ", describe(block_.index)),
             " ends while this ", copy.data.empty() ? "bulk copy" : "store",
             " may still be using its shared memory, which then goes to another block. ", advice));
  };
  if (!bulk_loads_.empty())
    report(bulk_loads_.front(), "Some thread must wait on the copy's mbarrier.");
  for (Queue& queue : stores_) {
    for (const Pending& store : queue.copies) {
      if (store.data.empty())
        report(store,
               "Its thread must run cp.async.bulk.commit_group and then "
               "cp.async.bulk.wait_group.read 0.");
      deliver(store);
    }
    queue.copies.clear();
  }
  for (Queue& queue : loads_) queue.copies.clear();  // A GPU lets these finish, and nobody looks.
  arrivals_.clear();
  is_used_ = false;
}

}  // namespace workbook::simulator
