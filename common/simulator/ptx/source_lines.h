/**
 * @file
 * @brief Follows `.loc` directives to the line of the kernel's own source file.
 */
#pragma once

#include <array>
#include <map>

#include "simulator/ptx/module.h"
#include "simulator/ptx/program.h"

namespace workbook::simulator {

/// Knows which source line the next instruction belongs to.
class SourceLines {
 public:
  explicit SourceLines(const Module& module) : module_(module) {}  ///< Reads paths from @p module.

  void read_loc(TokenReader& reader);            ///< Reads what follows `.loc`.
  void begin_function() { current_ = {}; }       ///< Forgets the previous function's last line.
  Location current() const { return current_; }  ///< The line of the next instruction.
  Location first() const { return first_; }      ///< The line that declares the kernel.
  /// Whether the next instruction is inlined from libcu++'s `cuda::memcpy_async`.
  bool is_in_memcpy_async() const { return is_in_memcpy_async_; }

 private:
  using Position = std::array<std::uint64_t, 3>;  // File, line and column.

  Location locate(const Position& position) const;

  const Module& module_;
  Location first_;
  Location current_;
  std::map<Position, Location> blamed_;           // The line that each position last counted as.
  std::map<Position, bool> within_memcpy_async_;  // Whether each position last was.
  bool is_in_memcpy_async_ = false;
};

}  // namespace workbook::simulator
