/**
 * @file
 * @brief What the simulator keeps in the 128 opaque bytes of a `CUtensorMap`.
 */
#pragma once

#include <array>
#include <cstdint>

namespace workbook::simulator {

/// A tensor, and the box in which it is moved. Axis 0 is the innermost.
struct TensorMap {
  static constexpr std::uint32_t kSignature = 0x7e4503a9;  ///< Tells a map from other bytes.
  static constexpr unsigned kMaxRank = 5;                  ///< The most axes.
  static constexpr unsigned kChunkBytes = 16;  ///< The unit of alignment and of swizzling.

  std::uint32_t signature = kSignature;           ///< kSignature.
  std::uint8_t rank = 0;                          ///< The number of axes.
  std::uint8_t element_bytes = 0;                 ///< The size of an element.
  std::uint8_t swizzle_bytes = 0;                 ///< The span of the swizzle, or 0 for none.
  bool is_modelled = true;                        ///< False for a valid map that cannot be run.
  std::uint64_t address = 0;                      ///< The tensor's first element.
  std::array<std::uint64_t, kMaxRank> sizes{};    ///< In elements.
  std::array<std::uint64_t, kMaxRank> strides{};  ///< In bytes.
  std::array<std::uint16_t, kMaxRank> box{};      ///< In elements that are moved.
  std::array<std::uint8_t, kMaxRank> skips{};     ///< Elements left out after each of those.
};

/// Where a swizzle of @p span bytes, or none for 0, puts the shared @p address. It XORs the number
/// of a chunk within its span with the low bits of the number of its 128-byte line.
constexpr std::uint32_t swizzle(std::uint32_t address, std::uint32_t span) {
  if (span == 0) return address;
  return address ^ (address / 128 * TensorMap::kChunkBytes & (span - 1));
}

}  // namespace workbook::simulator
