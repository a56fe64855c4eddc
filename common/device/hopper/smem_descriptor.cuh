/**
 * @file
 * @brief Descriptors of `wgmma`'s operands in shared memory. Chapter 11, step 7 builds one by hand.
 *
 * The operands lie as TMA leaves them, swizzled.
 */
#pragma once

#include <cstdint>

#include "device/hopper/swizzle.cuh"

namespace workbook {

/// The descriptor of the K-major tile at the shared @p address, whose rows have @p kRowBytes. Each
/// `wgmma` along K lies 32 bytes on.
template <int kRowBytes = kSwizzleBytes>
  requires IsSwizzle<kRowBytes>
__device__ std::uint64_t make_smem_descriptor(std::uint32_t address) {
  // Both offsets count units of 16 bytes. A K-major swizzled operand ignores the leading one.
  constexpr std::uint64_t kLeadingByteOffset = 1;
  constexpr std::uint64_t kStrideByteOffset = 8 * kRowBytes / 16;
  constexpr std::uint64_t kSwizzleMode = kRowBytes == kSwizzleBytes ? 1 : 2;
  return (address & 0x3ffff) / 16 | kLeadingByteOffset << 16 | kStrideByteOffset << 32 |
         kSwizzleMode << 62;
}

/**
 * @brief The descriptor of an MN-major operand, whose rows run along N, such as attention's values.
 * @param address Of its first row. Each `wgmma` along K lies 16 rows on.
 * @param leading_byte_offset From there to the swizzle atom that has the next 128 bytes of the row.
 */
__device__ inline std::uint64_t make_mn_major_smem_descriptor(std::uint32_t address,
                                                              std::uint32_t leading_byte_offset) {
  const std::uint32_t low = (address & 0x3ffff) / 16 | leading_byte_offset / 16 << 16;
  return make_smem_descriptor(0) >> 32 << 32 | low;
}

/// @p descriptor, moved on by @p units of 16 bytes. Unlike a plain sum, it needs no carry.
__device__ inline std::uint64_t advance_descriptor(std::uint64_t descriptor, std::uint32_t units) {
  return descriptor >> 32 << 32 | (static_cast<std::uint32_t>(descriptor) + units);
}

}  // namespace workbook
