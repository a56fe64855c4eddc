/**
 * @file
 * @brief Atomics and memory fences.
 *
 * Lanes update memory one after another, lowest first. A GPU may pick any order.
 */
#include "simulator/instructions/opcodes.h"
#include "simulator/machine/access.h"
#include "simulator/machine/global_reports.h"

namespace workbook::simulator {
namespace {

/// A decoded `atom` or `red`.
struct Atomic {
  Access access;
  Update update;
  Semantics semantics;
  std::vector<Slot> results;
  std::vector<Slot> operands;
  Slot replacement = kZeroSlot;
};

void note_global_update(Warp& warp, int lane, const Atomic& atomic, std::uint64_t address) {
  using enum GlobalAccess::Kind;
  const Update::Kind operation = atomic.update.kind;
  const bool replaces =
      operation == Update::Kind::kExchange || operation == Update::Kind::kCompareAndSwap;
  const bool is_used = warp.instruction().is_result_used;
  const GlobalAccess::Kind kind = is_used ? kAtomic : replaces ? kStrongWrite : kReduction;
  GlobalMemory& global = warp.launch.global;
  const AccessId access = global.begin(warp, lane_bit(lane), kind, atomic.semantics.scope);
  const bool was_unwritten = global.touch(warp, lane, access, {address, atomic.access.bytes});
  if (was_unwritten && (is_used || operation != Update::Kind::kExchange))
    report_unwritten_global(warp, lane, warp.pc, "updates", address, "");
}

void run_lane(Warp& warp, int lane, const Atomic& atomic, const Targets& targets) {
  Block& block = warp.block;
  const bool is_shared = has_lane(targets.shared, lane);
  const std::uint64_t flag = targets.generic_address(warp, lane);
  // A thread that ignores the result cannot tell who came before it, and so learns nothing.
  if (warp.instruction().is_result_used)
    block.ordering.read_flag(warp.index, lane, flag, atomic.semantics);
  if (has_lane(targets.global, lane)) note_global_update(warp, lane, atomic, flag);
  if (is_shared) {
    const SharedAccess access{warp, lane, targets.shared_address(lane), atomic.access.bytes};
    SharedMemory& shared = targets.owner(warp, lane).shared;
    if (!shared.is_written(access.address, access.bytes)) {
      warp.fail(FaultKind::kUnwrittenShared, lane,
                text("it updates ", shared.describe_for(warp, access.address),
                     ", which no thread has written yet. Shared memory starts as garbage: set it "
                     "first, and then call ",
                     shared.barrier_for(warp), "."));
    }
    shared.write(access, targets.data(lane), true);
  }

  Update update = atomic.update;
  update.flushes = !is_shared;
  const unsigned bytes = update.type.bytes();
  for (std::size_t i = 0; i < atomic.operands.size(); ++i) {
    std::byte* element = targets.data(lane) + i * bytes;
    const Bits old = load_bits(element, bytes);
    store_bits(element, bytes,
               update.apply(old, warp[atomic.operands[i]][lane], warp[atomic.replacement][lane]));
    if (load_bits(element, bytes) != old) ++block.progress;
    warp[atomic.results[i]][lane] = old;
  }
  block.ordering.write_flag(warp.index, lane, flag, atomic.semantics);
}

Action decode_atomic(Statement& statement) {
  const Token order = statement.take_any({"relaxed", "acquire", "release", "acq_rel"});
  // CUDA's guide passes data on with a fence before a plain atomic, and none after it.
  const Semantics semantics{take_scope(statement), order != "relaxed" && order != "release",
                            order == "release" || order == "acq_rel"};
  const bool has_policy = statement.take("L2::cache_hint");
  const unsigned length = statement.take_vector_length();
  Atomic atomic{{Access::Kind::kAtomic, statement.take_space()}, take_update(statement), semantics};
  atomic.access.bytes = length * atomic.update.type.bytes();
  if (atomic.access.bytes > 16) reject("an H100 has no access of this width");
  if (atomic.access.space != Space::kGlobal) statement.may_access_shared(atomic.access.bytes);

  atomic.results = statement.opcode() == "atom" ? statement.destinations(length)
                                                : std::vector(length, kDiscardSlot);
  atomic.access.address = statement.address().address;
  atomic.operands = statement.sources(length, atomic.update.type);
  if (atomic.update.kind == Update::Kind::kCompareAndSwap) {
    atomic.replacement = statement.source(atomic.update.type);
    Program& program = statement.symbols().program();
    program.compare_and_swaps.push_back(static_cast<Pc>(program.code.size()));
  }
  if (has_policy) statement.source(kB64);
  statement.instruction().role = Role::kEffect;
  statement.instruction().is_atomic = true;
  statement.is_strong_read = true;

  return [=](Warp& warp, LaneMask lanes) {
    Targets targets;
    locate(warp, lanes, atomic.access, targets);
    for_each_lane(lanes, [&](int lane) { run_lane(warp, lane, atomic, targets); });
    warp.block.spend(std::popcount(targets.global) / 4);  // Each lane is checked by itself.
    if (warp.instruction().reads_flag) warp.note_poll(lanes, 0);
  };
}

/// Memory is always up to date here, so a fence matters to the race detector alone.
Action decode_fence(Statement& statement) {
  const Token order = statement.take_any({"sc", "acq_rel", "acquire", "release"});
  statement.take_any({"sync_restrict::shared::cta", "sync_restrict::shared::cluster"});
  const Semantics semantics{statement.take("gl") ? Scope::kDevice : take_scope(statement),
                            order != "release", order != "acquire"};
  return
      [=](Warp& warp, LaneMask lanes) { warp.block.ordering.fence(warp.index, lanes, semantics); };
}

Action decode_proxy_fence(Statement& statement) {
  if (statement.take("global")) return no_effect();
  statement.take_any({"shared::cta", "shared::cluster"});
  return [](Warp& warp, LaneMask lanes) { warp.block.ordering.fence_proxy(warp.index, lanes); };
}

/// Launches run one after another, so this too matters to the race detector alone.
Action decode_griddepcontrol(Statement& statement) {
  if (statement.require_any({"launch_dependents", "wait"}) != "wait") return no_effect();
  return [](Warp& warp, LaneMask lanes) {
    warp.block.ordering.wait_for_earlier_kernels(warp.index, lanes);
  };
}

Action decode_mbarrier_init_fence(Statement& statement) {
  statement.require("release");
  statement.require("cluster");
  return [](Warp& warp, LaneMask lanes) {
    warp.block.cluster.barrier.fence_mbarrier_init(warp, lanes);
  };
}

const Opcodes kAtomicOpcodes{
    {"atom", decode_atomic},
    {"red", decode_atomic},
    {"fence", decode_fence},
    {"membar", decode_fence},
    {"fence.proxy.async", decode_proxy_fence},
    {"fence.mbarrier_init", decode_mbarrier_init_fence},
    {"griddepcontrol", decode_griddepcontrol},
};

}  // namespace

}  // namespace workbook::simulator
