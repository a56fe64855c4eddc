/**
 * @file
 * @brief The interpreter's main loop.
 *
 * Warps take turns. Within a warp the lanes of lowest rank run, so the others wait for them where
 * the paths join. Only when spinning lanes get nowhere may the others overtake them.
 */
#include "simulator/machine/scheduler.h"

#include <algorithm>

namespace workbook::simulator {
namespace {

using State = Path::State;

constexpr std::uint64_t kWorkPerTurn = 1 << 14;
/// Turns of spinning after which other lanes overtake, even though other warps are busy.
constexpr int kTurnsBeforeOvertaking = 256;
/// Rounds in which threads only poll, and nothing changes, before that is called a deadlock.
constexpr int kIdleRoundsBeforeDeadlock = 1 << 12;

/// Lanes inside a call go first, because the others wait for them after it.
bool goes_before(const Path& a, const Path& b) {
  if (a.depth != b.depth) return a.depth > b.depth;
  return a.rank != b.rank ? a.rank < b.rank : a.state < b.state;
}

/// Picks the lanes to run. Returns the rank at which they must stop to meet others, if any can run.
std::optional<std::uint32_t> choose_lanes(Warp& warp, bool may_overtake) {
  const Path* best = nullptr;
  for (const Path& path : warp.paths) {
    const bool competes =
        path.state == State::kReady || (path.state == State::kSpinning && !may_overtake);
    if (competes && (best == nullptr || goes_before(path, *best))) best = &path;
  }
  if (best == nullptr || best->state != State::kReady) return std::nullopt;

  const Path chosen = *best;
  std::uint32_t meeting_rank = UINT32_MAX;
  std::erase_if(warp.paths, [&](const Path& path) {
    if (path.state > State::kSpinning || path.depth != chosen.depth) return false;
    if (path.pc == chosen.pc && path.rank == chosen.rank) {
      warp.running |= path.lanes;
      return true;
    }
    if (path.rank > chosen.rank) meeting_rank = std::min(meeting_rank, path.rank);
    return false;
  });
  warp.next_pc = chosen.pc;
  return meeting_rank;
}

/// Runs the chosen lanes until they part, wait, reach @p meeting_rank or use up the turn.
void run_lanes(Warp& warp, std::uint32_t meeting_rank, std::uint64_t end_of_turn) {
  Block& block = warp.block;
  const bool uses_wgmma = warp.launch.program.uses_wgmma;
  warp.interrupted = false;
  while (true) {
    warp.pc = warp.next_pc++;
    const Instruction& instruction = warp.instruction();
    LaneMask lanes = warp.running;
    if (instruction.guard != kZeroSlot) {
      const LaneMask holds = warp.true_lanes(instruction.guard);
      lanes &= instruction.guard_negated ? ~holds : holds;
    }
    if (uses_wgmma) warp.wgmmas.follow(warp, instruction, lanes);
    if (warp.poison.any()) [[unlikely]]
      warp.poison.follow(warp, instruction, lanes);
    if (lanes != 0) instruction.action(warp, lanes);
    block.instructions += instruction.only_debugs ? 0 : 1;
    ++block.work;
    if (warp.interrupted) break;

    const Instruction& next = warp.code[warp.next_pc];
    if (next.rank > instruction.rank) {
      if (next.rank >= meeting_rank) break;
    } else if (next.lap_rank >= meeting_rank || warp.has_polled || block.work >= end_of_turn) {
      break;
    }
  }
  if (warp.running != 0) warp.set_aside(warp.running, warp.next_pc);
}

/// What a warp did with its turn, from least to most.
enum class Turn { kNothing, kRanUntilWait, kRanOutOfTime };

Turn take_turn(Warp& warp, bool all_idle) {
  Block& block = warp.block;
  const bool was_spinning = warp.lanes_in(State::kSpinning) != 0;
  warp.turns_spinning = was_spinning ? warp.turns_spinning + 1 : 0;
  for (Path& path : warp.paths) {
    if (path.state == State::kSpinning) path.state = State::kReady;
  }
  const bool is_starving =
      warp.turns_spinning % kTurnsBeforeOvertaking == kTurnsBeforeOvertaking - 1;
  const std::uint64_t progress = block.progress;
  const std::uint64_t end_of_turn = block.work + kWorkPerTurn;

  Turn turn = Turn::kNothing;
  while (block.work < end_of_turn) {
    // After any progress the spinning lanes look again first, and so the warp stays together.
    const auto meeting_rank =
        choose_lanes(warp, is_starving || (all_idle && block.progress == progress));
    if (!meeting_rank) break;
    run_lanes(warp, *meeting_rank, end_of_turn);
    if (warp.lanes_in(State::kSpinning) != 0) warp.has_polled = false;
    warp.collectives.settle(warp);
    block.barriers.settle(warp);
    block.cluster.barrier.settle();
    turn = block.work < end_of_turn ? Turn::kRanUntilWait : Turn::kRanOutOfTime;
  }
  // A warp that polls is probably waiting for the guilty one, so it is blamed last.
  const std::uint64_t patience = block.launch.options.patience * (was_spinning ? 2 : 1);
  const bool is_overdue = block.work - block.work_at_advance > patience;
  if (is_overdue && turn != Turn::kNothing && warp.alive != 0) report_endless_loop(warp);
  return turn;
}

bool has_ended(const Block& block) { return block.barriers.has_block_ended(); }

}  // namespace

void run_cluster(Cluster& cluster) {
  for (int idle_rounds = 0; !std::ranges::all_of(cluster.blocks, has_ended);) {
    Turn most = Turn::kNothing;
    bool has_progressed = false;
    bool has_advanced = false;
    for (Block& block : cluster.blocks) {
      const std::uint64_t progress = block.progress;
      const std::uint64_t advance = block.work_at_advance;
      for (Warp& warp : block.warps) most = std::max(most, take_turn(warp, idle_rounds > 0));
      has_progressed = has_progressed || block.progress != progress;
      has_advanced = has_advanced || block.work_at_advance != advance;
    }
    // A block may wait for, or work for, another for as long as that one is getting somewhere.
    if (has_advanced && cluster.size > 1) {
      for (Block& block : cluster.blocks) block.work_at_advance = block.work;
    }
    idle_rounds = has_progressed || most == Turn::kRanOutOfTime ? 0 : idle_rounds + 1;
    if (most == Turn::kNothing || idle_rounds > kIdleRoundsBeforeDeadlock) report_deadlock(cluster);
  }
  for (Block& block : cluster.blocks) block.copies.finish();
}

}  // namespace workbook::simulator
