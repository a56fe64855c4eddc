/**
 * @file
 * @brief Ways to tell the compiler what to keep in a register. None of them changes a value.
 */
#pragma once

namespace workbook {

/**
 * @brief Returns @p value, on which all lanes of the warp agree.
 *
 * The assembler then keeps it in a uniform register, and cannot work it out again in every
 * iteration of a loop, as it does with shared addresses.
 */
template <typename Value>
__device__ Value uniform(Value value) {
  return __shfl_sync(~0U, value, 0);
}

/// Hides where @p value came from, so that the compiler keeps it and does not compute it again.
__device__ inline void keep_in_register(float& value) { asm volatile("" : "+f"(value)); }

/// The thread's lane, read anew. So nothing that follows from it is kept in a register from before.
__device__ inline int fresh_lane() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

}  // namespace workbook
