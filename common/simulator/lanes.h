/**
 * @file
 * @brief A warp's 32 lanes: masks of them, and registers that hold one value for each.
 */
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace workbook::simulator {

inline constexpr int kWarpSize = 32;  ///< Lanes in a warp.

using LaneMask = std::uint32_t;                     ///< Bit i stands for lane i.
inline constexpr LaneMask kAllLanes = 0xffffffffU;  ///< The whole warp.

/// One register of a warp. A narrow value lies in the low bits, and readers ignore the others.
using Lanes = std::array<std::uint64_t, kWarpSize>;

/// An index into a warp's registers. Constants have slots too, so all operands are read alike.
using Slot = std::uint32_t;
inline constexpr Slot kZeroSlot = 0;     ///< Always holds zero.
inline constexpr Slot kDiscardSlot = 1;  ///< Takes the results that nobody wants.

/// The mask of @p lane alone.
constexpr LaneMask lane_bit(int lane) { return LaneMask{1} << lane; }
/// Whether @p lanes includes @p lane.
constexpr bool has_lane(LaneMask lanes, int lane) { return ((lanes >> lane) & 1U) != 0; }
/// The lowest of @p lanes, which must not be empty.
constexpr int first_lane(LaneMask lanes) { return std::countr_zero(lanes); }

/// Calls @p visit with each of @p lanes, lowest first.
template <typename Visit>
inline void for_each_lane(LaneMask lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(first_lane(lanes));
}

/// Like for_each_lane(), with a second, faster loop for a whole warp. For short, hot bodies.
template <typename Visit>
[[gnu::always_inline]] inline void for_each_lane_fast(LaneMask lanes, Visit visit) {
  if (lanes != kAllLanes) return for_each_lane(lanes, visit);
#pragma GCC unroll 4
  for (int lane = 0; lane < kWarpSize; ++lane) visit(lane);
}

/// Those of @p lanes for which @p test holds.
template <typename Test>
inline LaneMask lanes_where(LaneMask lanes, Test test) {
  LaneMask found = 0;
  for_each_lane_fast(lanes, [&](int lane) { found |= LaneMask{test(lane)} << lane; });
  return found;
}

/// Whether all 32 lanes take part, and each of @p addresses is @p bytes past the one before it.
inline bool is_dense(const Lanes& addresses, LaneMask lanes, std::uint64_t bytes) {
  if (lanes != kAllLanes || addresses.back() - addresses.front() != (kWarpSize - 1) * bytes)
    return false;
  std::uint64_t differences = 0;
  for (int lane = 1; lane < kWarpSize - 1; ++lane)
    differences |= addresses[lane] - addresses[lane - 1] - bytes;
  return differences == 0;
}

/// Reads a register's bits as a @p Value.
template <typename Value>
constexpr Value from_bits(std::uint64_t bits) {
  if constexpr (std::is_same_v<Value, float>) {
    return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  } else if constexpr (std::is_same_v<Value, double>) {
    return std::bit_cast<double>(bits);
  } else if constexpr (std::is_same_v<Value, bool>) {
    return (bits & 1U) != 0;
  } else {
    return static_cast<Value>(bits);
  }
}

/// The register bits for @p value. Signed integers are sign-extended.
template <typename Value>
constexpr std::uint64_t to_bits(Value value) {
  if constexpr (std::is_same_v<Value, float>) {
    return std::bit_cast<std::uint32_t>(value);
  } else if constexpr (std::is_same_v<Value, double>) {
    return std::bit_cast<std::uint64_t>(value);
  } else {
    return static_cast<std::uint64_t>(value);
  }
}

/// The @p bytes bytes at @p data, at most 8, as register bits.
inline std::uint64_t load_bits(const std::byte* data, unsigned bytes) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, data, bytes);
  return bits;
}

/// Writes the low @p bytes bytes of @p bits to @p data.
inline void store_bits(std::byte* data, unsigned bytes, std::uint64_t bits) {
  std::memcpy(data, &bits, bytes);
}

/// A mask of the low @p count bits, for any count from 0 up.
constexpr std::uint64_t low_bits(unsigned count) {
  return count >= 64 ? ~std::uint64_t{0} : (std::uint64_t{1} << count) - 1;
}

/// Rounds @p value up to a multiple of @p step.
constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t step) {
  return (value + step - 1) / step * step;
}

}  // namespace workbook::simulator
