/**
 * @file
 * @brief What the scheduler needs to know about a function's branches.
 */
#pragma once

#include <vector>

#include "simulator/ptx/program.h"

namespace workbook::simulator {

/**
 * @brief Ranks the instructions from @p entry to the end of @p code, so that warps reconverge.
 *
 * Every instruction ranks below all that can follow it, loops aside, and a whole loop ranks below
 * its exits. Running the lowest-ranked lanes first therefore makes the others wait where the paths
 * join, wherever the compiler placed the blocks.
 */
void rank_instructions(std::vector<Instruction>& code, Pc entry);

/// Whether a branch soon after @p read depends on the value that it read, as in a spin-wait.
bool decides_branch(const std::vector<Instruction>& code, Pc read);

/// Whether any instruction from @p entry on takes a result of @p read.
bool is_result_used(const std::vector<Instruction>& code, Pc entry, Pc read);

/// Whether a branch goes back over @p pc, as one must if it is in a loop.
bool may_repeat(const std::vector<Instruction>& code, Pc pc);

}  // namespace workbook::simulator
