/**
 * @file
 * @brief Branches, calls and the end of a thread.
 *
 * Each function has its own registers, and a frame in the thread's local memory for its variables
 * and parameters. Only a recursive call has to save registers.
 */
#include <algorithm>

#include "simulator/instructions/library_calls.h"
#include "simulator/instructions/opcodes.h"
#include "simulator/machine/block.h"

namespace workbook::simulator {
namespace {

constexpr std::size_t kMaxCallDepth = 1024;
constexpr std::uint64_t kFrameAlignment = 256;

void take_label(Statement& statement) {
  statement.take("uni");
  statement.labels.push_back(statement.take_operand().name);
  statement.instruction().role = Role::kBranch;
  statement.instruction().ends_path = true;
}

Action decode_branch(Statement& statement) {
  take_label(statement);
  return [](Warp& warp, LaneMask lanes) { warp.jump(lanes, warp.instruction().targets.front()); };
}

Action decode_indexed_branch(Statement& statement) {
  const Slot index = statement.source(kU32);
  take_label(statement);
  return [=](Warp& warp, LaneMask lanes) {
    const std::vector<Pc>& targets = warp.instruction().targets;
    for_each_lane(lanes, [&](int lane) {
      const auto choice = from_bits<std::uint32_t>(warp[index][lane]);
      if (choice >= targets.size())
        warp.fail(FaultKind::kOutOfBounds, lane,
                  text("a `switch` has no case number ", choice, "."));
      warp.set_aside(lane_bit(lane), targets[choice]);
    });
  };
}

Action decode_exit(Statement& statement) {
  statement.instruction().role = Role::kBranch;
  statement.instruction().ends_path = true;
  return [](Warp& warp, LaneMask lanes) { warp.exit(lanes); };
}

Action decode_trap(Statement& statement) {
  statement.instruction().ends_path = true;
  return [](Warp& warp, LaneMask lanes) {
    warp.fail(FaultKind::kAssertion, first_lane(lanes),
              "the kernel ran `trap`, which stops it on purpose.");
  };
}

/// Takes `(param0, param1)`, if it is next.
std::vector<Extent> take_parameters(Statement& statement) {
  std::vector<Extent> extents;
  if (statement.operands_left() == 0 || statement.peek().kind != Operand::Kind::kList)
    return extents;
  for (const Operand& item : statement.take_operand().items) {
    const Symbol symbol = statement.symbols().find(item.name);
    if (symbol.space != Space::kCallParameter) reject("an argument is not a `.param` variable");
    extents.push_back({symbol.address.offset, symbol.bytes});
  }
  return extents;
}

const Routine& find_callee(Warp& warp, int lane, Bits address, const CallSite& site) {
  const Program& program = warp.launch.program;
  const auto callee = address - kFunctionWindow <= UINT32_MAX
                          ? program.routines.find(address - kFunctionWindow)
                          : program.routines.end();
  if (callee == program.routines.end() || callee->first == program.kernel ||
      !std::ranges::equal(site.arguments, callee->second.parameters, {}, &Extent::bytes,
                          &Extent::bytes) ||
      !std::ranges::equal(site.results, callee->second.results, {}, &Extent::bytes,
                          &Extent::bytes)) {
    warp.fail(FaultKind::kOutOfBounds, lane,
              "it calls through a pointer that is not a device function of the right type.");
  }
  return callee->second;
}

void enter(Warp& warp, int lane, const Routine& callee, const CallSite& site) {
  Thread& thread = warp.threads[lane];
  const std::uint64_t caller_frame = warp[site.frame][lane];
  const std::uint64_t frame = round_up(thread.local.size(), kFrameAlignment);
  if (thread.calls.size() == kMaxCallDepth || frame + callee.frame_bytes > h100::kMaxLocalBytes) {
    warp.fail(
        FaultKind::kEndlessLoop, lane,
        text("the stack overflows, ", thread.calls.size(), " calls deep. Does the recursion end?"));
  }
  Call call{warp.pc, &callee, thread.local.size()};
  if (!site.results.empty())
    call.result = {caller_frame + site.results[0].offset, site.results[0].bytes};
  if (std::ranges::find(thread.calls, &callee, &Call::callee) != thread.calls.end()) {
    for (Slot slot = callee.frame; slot < callee.end_slot; ++slot)
      call.saved_registers.push_back(warp[slot][lane]);
  }
  thread.calls.push_back(std::move(call));
  thread.local.resize(frame + callee.frame_bytes, kGarbage);
  std::byte* local = thread.local.data();
  for (std::size_t i = 0; i < site.arguments.size(); ++i) {
    std::copy_n(local + caller_frame + site.arguments[i].offset, site.arguments[i].bytes,
                local + frame + callee.parameters[i].offset);
  }
  warp[callee.frame][lane] = frame;
  warp.transfer(lane, callee.entry);
}

void leave(Warp& warp, int lane) {
  Thread& thread = warp.threads[lane];
  const Call call = std::move(thread.calls.back());
  thread.calls.pop_back();
  const Routine& callee = *call.callee;
  if (call.result.bytes != 0) {
    std::byte* local = thread.local.data();
    std::copy_n(local + warp[callee.frame][lane] + callee.results[0].offset, call.result.bytes,
                local + call.result.offset);
  }
  thread.local.resize(call.caller_top);
  for (Slot i = 0; i < call.saved_registers.size(); ++i)
    warp[callee.frame + i][lane] = call.saved_registers[i];
  warp.transfer(lane, call.site + 1);
}

Action decode_return(Statement& statement) {
  statement.take("uni");
  Symbols& symbols = statement.symbols();
  Action exit = decode_exit(statement);
  if (&symbols.routine() == &symbols.program().routines.at(symbols.program().kernel)) return exit;
  return [](Warp& warp, LaneMask lanes) {
    for_each_lane(lanes, [&](int lane) { leave(warp, lane); });
  };
}

Action decode_call(Statement& statement) {
  statement.take("uni");
  statement.instruction().role = Role::kBranch;
  Symbols& symbols = statement.symbols();
  CallSite site{symbols.routine().frame, take_parameters(statement)};
  if (const LibraryFunction library_function = find_library_function(statement.peek().name)) {
    statement.take_operand();
    site.arguments = take_parameters(statement);
    statement.instruction().only_debugs = true;
    return library_function(site);
  }
  const Slot target = statement.source(kB64);
  site.arguments = take_parameters(statement);
  if (statement.operands_left() != 0) {  // A prototype follows a call through a pointer.
    statement.take_operand();
    const std::vector<Function>& functions = symbols.program().module->functions;
    for (std::uint32_t index = 0; index < functions.size(); ++index) {
      if (functions[index].is_in_table && functions[index].is_defined &&
          !functions[index].is_kernel)
        symbols.require_function(index);
    }
  }
  return [=](Warp& warp, LaneMask lanes) {
    warp.block.spend(Block::kSharedAccessCost);
    for_each_lane(lanes, [&](int lane) {
      enter(warp, lane, find_callee(warp, lane, warp[target][lane], site), site);
    });
  };
}

const Opcodes kControlOpcodes{
    {"bra", decode_branch}, {"brx.idx", decode_indexed_branch},
    {"call", decode_call},  {"ret", decode_return},
    {"exit", decode_exit},  {"trap", decode_trap},
};

}  // namespace

}  // namespace workbook::simulator
