/**
 * @file
 * @brief The one driver function that is offered, and the runtime call that hands it out.
 */
#include <cuda.h>

#include <cstdio>
#include <cstring>
#include <string_view>

#include "simulator/runtime/device.h"
#include "simulator/tensor_map.h"

namespace workbook::simulator {
namespace {

constexpr unsigned kFirstVersionWithMaps = 12000;
constexpr std::uint64_t kMapAlignment = 64;
constexpr std::uint64_t kMaxSize = std::uint64_t{1} << 32;
constexpr std::uint64_t kStrideLimit = std::uint64_t{1} << 40;
constexpr unsigned kMaxBoxSide = 256;
constexpr unsigned kMaxElementStride = 8;

/// By `CUtensorMapDataType`. The packed types that follow these need a later card than the H100.
constexpr std::uint8_t kElementBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};

static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

/// The driver says only that some argument is wrong. A learner also needs to know which.
CUresult refuse(const char* rule) {
  std::fprintf(stderr, "cuTensorMapEncodeTiled: %s.\n", rule);
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult encode_tiled(CUtensorMap* result, CUtensorMapDataType type, cuuint32_t rank, void* address,
                      const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                      const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                      CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                      CUtensorMapFloatOOBfill fill) {
  if (result == nullptr || sizes == nullptr || box == nullptr || element_strides == nullptr ||
      (rank > 1 && strides == nullptr))
    return refuse("a pointer is null");
  if (reinterpret_cast<std::uint64_t>(result) % kMapAlignment != 0)
    return refuse("the map must be aligned to 64 bytes");
  if (type >= std::size(kElementBytes) || interleave > CU_TENSOR_MAP_INTERLEAVE_32B ||
      swizzle > CU_TENSOR_MAP_SWIZZLE_128B || promotion > CU_TENSOR_MAP_L2_PROMOTION_L2_256B ||
      fill > CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA)
    return refuse("the type or one of the modes does not exist on an H100");
  const bool is_interleaved = interleave != CU_TENSOR_MAP_INTERLEAVE_NONE;
  if (rank < (is_interleaved ? 3 : 1) || rank > TensorMap::kMaxRank)
    return refuse("the rank must be from 1 to 5, and at least 3 with interleaving");
  const bool fills_with_nan = fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  if (fills_with_nan && type < CU_TENSOR_MAP_DATA_TYPE_FLOAT16)
    return refuse("only a floating-point type can be filled with NaN");
  const unsigned alignment = interleave == CU_TENSOR_MAP_INTERLEAVE_32B ? 32 : 16;
  if (alignment == 32 && swizzle != CU_TENSOR_MAP_SWIZZLE_32B)
    return refuse("32-byte interleaving needs the 32-byte swizzle");

  TensorMap map{
      .rank = static_cast<std::uint8_t>(rank),
      .element_bytes = kElementBytes[type],
      .swizzle_bytes =
          static_cast<std::uint8_t>(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : 16 << swizzle),
      .is_modelled = !is_interleaved && !fills_with_nan && type <= CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
      .address = reinterpret_cast<std::uint64_t>(address)};
  if (map.address % alignment != 0)
    return refuse("the tensor must be aligned to 16 bytes (32 with 32-byte interleaving)");
  for (unsigned axis = 0; axis < rank; ++axis) {
    if (sizes[axis] == 0 || sizes[axis] > kMaxSize) return refuse("a size must be from 1 to 2^32");
    if (box[axis] == 0 || box[axis] > kMaxBoxSide)
      return refuse("a side of the box must be from 1 to 256");
    if (element_strides[axis] == 0 || element_strides[axis] > kMaxElementStride)
      return refuse("an element stride must be from 1 to 8");
    map.sizes[axis] = sizes[axis];
    map.skips[axis] = static_cast<std::uint8_t>(element_strides[axis] - 1);
    map.box[axis] = static_cast<std::uint16_t>((box[axis] - 1) / element_strides[axis] + 1);
    map.strides[axis] = axis == 0 ? map.element_bytes : strides[axis - 1];
    if (axis > 0 && (map.strides[axis] % alignment != 0 || map.strides[axis] >= kStrideLimit))
      return refuse("a stride is in bytes, and must be a multiple of 16 below 2^40");
  }
  const unsigned row_bytes = box[0] * map.element_bytes;
  if (!is_interleaved && row_bytes % TensorMap::kChunkBytes != 0)
    return refuse("a row of the box must be a multiple of 16 bytes");
  if (!is_interleaved && map.swizzle_bytes != 0 && row_bytes > map.swizzle_bytes)
    return refuse("a row of the box may not be wider than the swizzle");
  if (element_strides[0] != 1) map.is_modelled = false;

  *result = {};
  std::memcpy(result->opaque, &map, sizeof(map));
  return CUDA_SUCCESS;
}

}  // namespace
}  // namespace workbook::simulator

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned version,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* status) {
  using namespace workbook::simulator;
  if (symbol == nullptr || function == nullptr) return finish_call(cudaErrorInvalidValue);
  cudaDriverEntryPointQueryResult found = cudaDriverEntryPointSymbolNotFound;
  if (std::string_view(symbol) == "cuTensorMapEncodeTiled") {
    found = version >= kFirstVersionWithMaps ? cudaDriverEntryPointSuccess
                                             : cudaDriverEntryPointVersionNotSufficent;
  }
  *function =
      found == cudaDriverEntryPointSuccess ? reinterpret_cast<void*>(&encode_tiled) : nullptr;
  if (status != nullptr) *status = found;
  return cudaSuccess;
}
