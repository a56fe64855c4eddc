/**
 * @file
 * @brief The 128-byte swizzle, in which TMA leaves a tile and `wgmma` reads it.
 *
 * A tile consists of swizzle atoms, each eight rows of 128 bytes. Within an atom, the 16-byte chunk
 * `c` of row `r` lies at position `c ^ r`. Chapter 8, step 4 builds the pattern by hand.
 */
#pragma once

namespace workbook {

/// Bytes in a row of a swizzle atom.
inline constexpr int kSwizzleBytes = 128;

/// Rows may also have half that width, with the chunk `c` of row `r` at `c ^ r / 2`. Chapter 17's
/// do.
template <int kRowBytes>
concept IsSwizzle = kRowBytes == kSwizzleBytes || kRowBytes == kSwizzleBytes / 2;

/// Bytes in a swizzle atom. The pattern follows the address, so a tile is aligned to this.
inline constexpr int kSwizzleAtomBytes = 8 * kSwizzleBytes;

/// Elements of type @p T in a row of a swizzle atom.
template <typename T>
inline constexpr int kSwizzleAtomWidth = kSwizzleBytes / static_cast<int>(sizeof(T));

}  // namespace workbook
