/**
 * @file
 * @brief The arithmetic and the stores with which a row of attention's output leaves the registers.
 *
 * `acc[i]` is element `i` of a thread's accumulator, laid out as wgmma() describes. A thread has
 * columns of two rows, and `half` chooses one of them. The four lanes of a quad share a row.
 */
#pragma once

#include <cstdint>

#include "device/elements.cuh"
#include "device/fast_math.cuh"
#include "device/vector.cuh"

namespace workbook::attention {

/// The log-sum-exp in natural units, from a @p row_max in units of log2.
__device__ inline float log_sum_exp(float row_max, float row_sum) {
  return (row_max + __log2f(row_sum)) * (1.0F / kLog2E);
}

/// `1 / row_sum`, or 0 for a row whose keys are all masked.
__device__ inline float inverse_or_zero(float row_sum) {
  return row_sum == 0.0F ? 0.0F : fast_reciprocal(row_sum);
}

/// Transposes the 4 x 4 words of a quad: its lane `l` gets, as word `w`, word `l` of its lane `w`.
__device__ inline void transpose_quad(Vector<std::uint32_t>& words, int lane) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool is_upper = (lane & bit) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i & bit) != 0) continue;
      const std::uint32_t other = __shfl_xor_sync(~0U, is_upper ? words[i] : words[i + bit], bit);
      words[i] = is_upper ? other : words[i];
      words[i + bit] = is_upper ? words[i + bit] : other;
    }
  }
}

/// Stores a row of @p acc times @p factor at @p target, if @p exists, but only its first @p
/// columns, which are a multiple of 8. The whole warp must call it.
template <int kColumns, typename T, typename Accumulator>
__device__ void store_output_row(const Accumulator& acc, int half, float factor, bool exists,
                                 T* target, int lane, int columns = kColumns) {
  // A lane has two columns of every eight. The quad exchanges them, so that each stores 16 bytes.
#pragma unroll
  for (int group = 0; 32 * group < kColumns; ++group) {
    Vector<std::uint32_t> words = {};
#pragma unroll
    for (int i = 0; i < 4 && 32 * group + 8 * i < kColumns; ++i) {
      const int index = 16 * group + 4 * i + 2 * half;
      words[i] = ElementTraits<T>::pack(acc[index] * factor, acc[index + 1] * factor);
    }
    transpose_quad(words, lane);
    const int column = 32 * group + lane % 4 * 8;
    store_vector_if(exists && column < columns, reinterpret_cast<std::uint32_t*>(target + column),
                    words);
  }
}

/// Stores a row of @p acc unchanged at @p target, for the merge with other splits of the keys.
template <int kColumns, typename Accumulator>
__device__ void store_partial_row(const Accumulator& acc, int half, float* target, int lane) {
  const int first = lane % 4 * 2;
  float* const own = &target[first];
#pragma unroll
  for (int i = 0; i < kColumns / 8; ++i) {
    const int column = 8 * i;
    store_vector(&own[column], Vector<float, 2>{acc[4 * i + 2 * half], acc[4 * i + 2 * half + 1]});
  }
}

}  // namespace workbook::attention
