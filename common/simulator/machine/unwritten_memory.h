/**
 * @file
 * @brief Which bytes of the allocations nothing has written yet.
 */
#pragma once

#include <cstdint>
#include <map>
#include <vector>

namespace workbook::simulator {

/// A bit for each byte that is unwritten. All other memory counts as written, and costs nothing.
class UnwrittenMemory {
 public:
  using Bits = std::uint16_t;                        ///< Those of one chunk, lowest byte first.
  static constexpr std::uint64_t kChunkBytes = 16;   ///< The widest access of a thread.
  static constexpr std::uint64_t kPageBytes = 2048;  ///< See bits_of_page().

  /// The bits of the @p bytes bytes at @p address, which lie in one chunk.
  static Bits mask(std::uint64_t address, std::uint32_t bytes) {
    return static_cast<Bits>(((1U << bytes) - 1) << address % kChunkBytes);
  }

  /// Adds an allocation, all unwritten. It starts at a page, and shares none with other memory.
  void add(std::uint64_t address, std::uint64_t bytes);
  void remove(std::uint64_t address) { allocations_.erase(address); }  ///< Undoes add().
  /// Sets the state of a range. Does nothing unless it lies in an allocation.
  void mark(std::uint64_t address, std::uint64_t bytes, bool is_unwritten);
  /// Gives the range at @p to the state of that at @p from.
  void copy(std::uint64_t to, std::uint64_t from, std::uint64_t bytes);
  /// The bits of each chunk of the page that starts at @p address. Null means that all are clear.
  Bits* bits_of_page(std::uint64_t address);

 private:
  struct Allocation {
    std::uint64_t begin = 0;
    std::uint64_t bytes = 0;
    std::vector<Bits> bits;  // For whole pages. Empty once one call has written all of it.
  };

  Allocation* find(std::uint64_t address, std::uint64_t bytes);

  std::map<std::uint64_t, Allocation> allocations_;  // By address.
};

}  // namespace workbook::simulator
