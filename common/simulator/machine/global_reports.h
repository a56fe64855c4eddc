/**
 * @file
 * @brief Explains the mistakes that a kernel makes with global memory.
 */
#pragma once

#include <string>

#include "simulator/machine/global_history.h"

namespace workbook::simulator {

class Warp;

/// One of the two threads in a race.
struct Racer {
  const GlobalAccess& access;  ///< What it does.
  int lane;                    ///< Its lane.
};

/// Stops the kernel: @p own, which is in @p warp, races with @p other at @p address.
[[noreturn]] void report_global_race(const Warp& warp, std::uint64_t address, Racer own,
                                     Racer other);
/// Stops the kernel: in a dependent launch, @p access comes before `griddepcontrol.wait`.
[[noreturn]] void report_early_access(const Warp& warp, int lane, const GlobalAccess& access);
/// Stops the kernel: the instruction at @p pc reads the unwritten @p address. @p verb is such as
/// "reads", and @p use is a sentence that says where the value went, or is empty.
[[noreturn]] void report_unwritten_global(const Warp& warp, int lane, Pc pc, const char* verb,
                                          std::uint64_t address, const std::string& use);
/// Stops the kernel: its GlobalHistory is full.
[[noreturn]] void report_full_history(const Warp& warp, int lane);

}  // namespace workbook::simulator
