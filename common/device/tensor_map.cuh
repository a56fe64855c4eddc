/**
 * @file
 * @brief Tensor maps, and the copies that use them. Chapter 8, step 5 builds them by hand.
 *
 * They need compute capability 9.0. A kernel takes a map as a `const __grid_constant__` parameter.
 */
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "device/mbarrier.cuh"

namespace workbook {

/// One axis of a tensor map.
struct Axis {
  std::int64_t size = 0;    ///< Elements along it. Those beyond are loaded as zeros.
  std::int64_t stride = 0;  ///< Elements from one to the next. 1 on the first axis.
  int box = 0;              ///< Elements along it that one copy moves, at most 256.
};

/**
 * @brief Describes 16-bit elements at @p data, to be copied to and from 128-byte swizzled tiles.
 * @param axes The innermost first, whose box is 64. @p data and the strides are 16-byte aligned.
 */
template <int kRank>
cudaError_t describe_tensor(CUtensorMap& map, const void* data, const Axis (&axes)[kRank]) {
  // Asking for the driver's function saves linking the driver.
  static const auto encode = [] {
    constexpr unsigned kCuda12 = 12000;  // The version whose signature we expect.
    void* function = nullptr;
    cudaDriverEntryPointQueryResult found{};
    const cudaError_t status = cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function,
                                                                kCuda12, cudaEnableDefault, &found);
    const bool is_found = status == cudaSuccess && found == cudaDriverEntryPointSuccess;
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(is_found ? function : nullptr);
  }();
  if (encode == nullptr) return cudaErrorNotSupported;

  cuuint64_t sizes[kRank];
  cuuint64_t stride_bytes[kRank];
  cuuint32_t box[kRank];
  cuuint32_t skip_nothing[kRank];
  for (int i = 0; i < kRank; ++i) {
    sizes[i] = axes[i].size;
    stride_bytes[i] = axes[i].stride * sizeof(std::uint16_t);
    box[i] = axes[i].box;
    skip_nothing[i] = 1;
  }
  const auto fill_map = [&] {
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, const_cast<void*>(data), sizes,
                  stride_bytes + 1, box, skip_nothing, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = fill_map();
  // The runtime gives a new thread its context at the first call that needs one. The driver does
  // not.
  if (result == CUDA_ERROR_INVALID_CONTEXT) {
    int device = 0;
    if (const cudaError_t status = cudaGetDevice(&device)) return status;
    if (const cudaError_t status = cudaSetDevice(device)) return status;
    result = fill_map();
  }
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

/// Describes a matrix whose rows are @p stride elements apart, in boxes of `[box_rows, 64]`.
inline cudaError_t describe_matrix(CUtensorMap& map, const void* data, std::int64_t rows,
                                   std::int64_t columns, std::int64_t stride, int box_rows) {
  return describe_tensor(map, data, {{columns, 1, 64}, {rows, stride, box_rows}});
}

/**
 * @brief True in one lane of the warp, all of which must call it.
 *
 * Unlike `lane == 0`, it tells the assembler that one lane is left, which saves a loop round each
 * copy that this lane starts.
 */
__device__ inline bool elect_one() {
  int is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(is_elected));
  return is_elected != 0;
}

/// Fetches @p map into the copy engine's cache, ahead of its first use.
__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/**
 * @brief Starts to fetch the box of a matrix that begins at `[row, column]`.
 * @param tile A shared address.
 * @pre The current phase of @p barrier expects the bytes of the whole box, even at an edge.
 */
__device__ inline void start_box_load(std::uint32_t tile, const CUtensorMap& map, int row,
                                      int column, std::uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];"
      :
      : "r"(tile), "l"(&map), "r"(column), "r"(row), "r"(shared_address(barrier))
      : "memory");
}

/// Like start_box_load(), to the same @p tile and @p barrier in each block whose bit is in @p
/// ranks.
__device__ inline void start_box_multicast(std::uint32_t tile, const CUtensorMap& map, int row,
                                           int column, std::uint64_t* barrier,
                                           std::uint16_t ranks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
      :
      : "r"(tile), "l"(&map), "r"(column), "r"(row), "r"(shared_address(barrier)), "h"(ranks)
      : "memory");
}

/// The proxy fence. It orders the ordinary loads and stores of shared memory that came before it
/// ahead of what the copy engine and the tensor cores do there after it.
__device__ inline void fence_for_async_reads() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace workbook
