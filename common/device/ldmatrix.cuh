/**
 * @file
 * @brief Loads from shared memory in the tensor cores' layout. Chapter 11, step 6 builds it by
 * hand.
 */
#pragma once

#include <cstdint>

namespace workbook {

/**
 * @brief Loads four matrices of 8 x 8 elements, of 16 bits each. The whole warp must call it.
 * @param row_address The shared address of row `lane % 8` of matrix `lane / 8`.
 * @param words Receives, of each matrix, the two elements from `[lane / 4, 2 * (lane % 4)]`.
 */
__device__ inline void ldmatrix_x4(std::uint32_t row_address, std::uint32_t (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

/// Loads the A fragment of k-step @p k, from 0 to 3, out of 16 rows with the 128-byte swizzle.
/// @p row is the shared address of row `lane % 16`.
__device__ inline void ldmatrix_swizzled(std::uint32_t row, int k, int lane,
                                         std::uint32_t (&words)[4]) {
  const int chunk = (k * 2 + lane / 16) ^ (lane % 8);
  ldmatrix_x4(row + chunk * 16, words);
}

/// Like ldmatrix_x4(), but each matrix arrives transposed, as attention's values must.
__device__ inline void ldmatrix_x4_trans(std::uint32_t row_address, std::uint32_t (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

}  // namespace workbook
