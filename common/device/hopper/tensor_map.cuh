/**
 * @file
 * @brief Tensor maps, which tell TMA the shape of a tensor. Chapter 8, step 5 builds one by hand.
 *
 * A kernel takes a map as a `const __grid_constant__` parameter, and gives it to those of tma.cuh.
 */
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "device/hopper/swizzle.cuh"

namespace workbook {

/// One axis of a tensor map.
struct Axis {
  std::int64_t size = 0;    ///< Elements along it. Those beyond are loaded as zeros.
  std::int64_t stride = 0;  ///< Elements from one to the next. 1 on the first axis.
  int box = 0;              ///< Elements along it that one copy moves, at most 256.
  int step = 1;             ///< A copy takes every `step`-th element. `box * step` is at most 256.
};

/// The type of a tensor map for elements of type @p T. A copy only moves bits, so the size decides.
template <typename T>
consteval CUtensorMapDataType tensor_map_type() {
  static_assert(sizeof(T) == 1 || sizeof(T) == 2 || sizeof(T) == 4);
  if (sizeof(T) == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  return sizeof(T) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

/**
 * @brief Describes the elements of type @p T at @p data, for copies to and from swizzled tiles.
 *
 * It takes some 60 ns, and a launch takes 4 us, so no caller keeps a map.
 * @tparam kRowBytes The width of the swizzle, and of a box.
 * @param axes The innermost first, whose box has @p kRowBytes. @p data and the strides are
 *        multiples of 16 bytes.
 */
template <typename T, int kRowBytes = kSwizzleBytes, int kRank>
  requires IsSwizzle<kRowBytes>
cudaError_t make_tensor_map(CUtensorMap& map, const void* data, const Axis (&axes)[kRank]) {
  constexpr CUtensorMapSwizzle kSwizzle =
      kRowBytes == kSwizzleBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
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
  cuuint32_t element_strides[kRank];
  for (int i = 0; i < kRank; ++i) {
    sizes[i] = axes[i].size;
    stride_bytes[i] = axes[i].stride * sizeof(T);
    box[i] = axes[i].box * axes[i].step;
    element_strides[i] = axes[i].step;
  }
  const auto fill_map = [&] {
    return encode(&map, tensor_map_type<T>(), kRank, const_cast<void*>(data), sizes,
                  stride_bytes + 1, box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, kSwizzle,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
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

/// Describes a matrix whose rows are @p stride elements apart, in boxes one swizzle atom wide.
template <typename T>
cudaError_t make_matrix_map(CUtensorMap& map, const void* data, std::int64_t rows,
                            std::int64_t columns, std::int64_t stride, int box_rows) {
  return make_tensor_map<T>(map, data,
                            {{columns, 1, kSwizzleAtomWidth<T>}, {rows, stride, box_rows}});
}

}  // namespace workbook
