/**
 * @file
 * @brief Works backwards from the calls of `printf` and `assert`.
 */
#include "simulator/ptx/debugging.h"

#include <algorithm>

namespace workbook::simulator {
namespace {

/// The arguments of a call reach it through local memory and parameters, on the call's own line.
void mark_arguments(std::vector<Instruction>& code) {
  std::vector<Location> calls;
  for (const Instruction& instruction : code) {
    if (instruction.only_debugs) calls.push_back(instruction.where);
  }
  for (Instruction& instruction : code) {
    if (instruction.role == Role::kIgnore && instruction.where.line != 0 &&
        std::ranges::count(calls, instruction.where) > 0)
      instruction.only_debugs = true;
  }
}

/// The first instruction that does real work, for a thread that is at @p pc.
Pc next_real_work(const std::vector<Instruction>& code, Pc pc) {
  // An endless loop of prints has none, so the walk is bounded.
  for (std::size_t step = 0; step < code.size(); ++step) {
    const Instruction& instruction = code[pc];
    const bool always_jumps = instruction.guard == kZeroSlot && instruction.targets.size() == 1;
    if (!always_jumps && !instruction.only_debugs) break;
    pc = always_jumps ? instruction.targets.front() : pc + 1;
  }
  return pc;
}

/// Whether the instruction at @p pc is a branch whose two sides differ only in their debugging.
bool skips_only_debugging(const std::vector<Instruction>& code, Pc pc) {
  const Instruction& branch = code[pc];
  return branch.guard != kZeroSlot && branch.targets.size() == 1 &&
         next_real_work(code, branch.targets.front()) == next_real_work(code, pc + 1);
}

/// Who reads a register. Real work outweighs debugging.
enum class Reader { kNobody, kDebugging, kRealWork };

std::vector<Reader> find_readers(const Program& program) {
  std::vector<Reader> readers(program.slots, Reader::kNobody);
  for (const Instruction& instruction : program.code) {
    const Reader reader = instruction.only_debugs ? Reader::kDebugging : Reader::kRealWork;
    readers[instruction.guard] = std::max(readers[instruction.guard], reader);
    for (const Slot slot : instruction.reads) readers[slot] = std::max(readers[slot], reader);
  }
  return readers;
}

}  // namespace

void mark_debugging(Program& program) {
  std::vector<Instruction>& code = program.code;
  if (std::ranges::none_of(code, &Instruction::only_debugs)) return;
  mark_arguments(code);
  for (bool has_spread = true; has_spread;) {
    has_spread = false;
    const std::vector<Reader> readers = find_readers(program);
    for (Pc pc = 0; pc < code.size(); ++pc) {
      if (code[pc].only_debugs) continue;
      Reader reader = Reader::kNobody;
      for (const Slot slot : code[pc].writes) reader = std::max(reader, readers[slot]);
      if (reader == Reader::kDebugging || skips_only_debugging(code, pc))
        code[pc].only_debugs = has_spread = true;
    }
  }
}

}  // namespace workbook::simulator
