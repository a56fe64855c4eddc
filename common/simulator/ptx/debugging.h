/**
 * @file
 * @brief Finds the instructions that are there only for a `printf` or an `assert`.
 */
#pragma once

#include "simulator/ptx/program.h"

namespace workbook::simulator {

/**
 * @brief Spreads Instruction::only_debugs from the calls of `printf` and `assert` to all that
 * serves nothing else: their arguments, the loads behind those, and the branches round them.
 */
void mark_debugging(Program& program);

}  // namespace workbook::simulator
