/**
 * @file
 * @brief Which host addresses a kernel may touch, and what reports call them.
 */
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace workbook::simulator {

/// A range of memory that kernels may access.
struct Region {
  std::uint64_t begin = 0;    ///< Its first address.
  std::uint64_t end = 0;      ///< One past its last.
  std::string buffer;         ///< Its name in counts: that of its NamedBuffer, or empty.
  std::string description;    ///< Its name in faults.
  bool is_read_only = false;  ///< Constant memory and kernel parameters are.
};

/// Finds the Region of an address. Where regions overlap, the smallest counts, and then the last.
class MemoryMap {
 public:
  /// A stretch of addresses that all count as one region.
  struct Segment {
    std::uint64_t begin = 0;         ///< Its first address.
    std::uint64_t end = 0;           ///< One past its last.
    const Region* region = nullptr;  ///< The region.

    /// Whether it holds all @p bytes bytes at @p address.
    bool holds(std::uint64_t address, std::uint64_t bytes) const {
      return address >= begin && address < end && bytes <= end - address;
    }
  };

  explicit MemoryMap(std::vector<Region> regions);  ///< Maps @p regions.
  MemoryMap(const MemoryMap&) = delete;
  MemoryMap& operator=(const MemoryMap&) = delete;

  /// The segment at @p address, if all @p bytes bytes from there are accessible. Else null.
  const Segment* find(std::uint64_t address, std::uint64_t bytes) const;
  /// Such as "byte 64 of `output`", for an accessible @p address.
  std::string describe_address(std::uint64_t address) const;
  /// Says where an inaccessible range lies, such as "4 bytes past the end of `output`".
  std::string explain(std::uint64_t address, std::uint64_t bytes) const;

 private:
  std::vector<Region> regions_;
  std::vector<Segment> segments_;
};

/// Says how the @p bytes bytes at @p address miss the nearest of @p regions.
std::string describe_miss(const std::vector<Region>& regions, std::int64_t address,
                          std::uint64_t bytes);

}  // namespace workbook::simulator
