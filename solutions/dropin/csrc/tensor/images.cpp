/**
 * @file
 * @brief Reads and makes the strides of images.
 */
#include "tensor/images.h"

#include <algorithm>

#include "operators/group_norm.h"
#include "tensor/checks.h"

namespace ltx_kernels {

std::optional<std::int64_t> pixel_stride(const Operand& operand) {
  std::optional<std::int64_t> stride;
  std::int64_t pixels = 1;
  for (std::size_t axis = operand.sizes.size() - 1; axis > kChannelAxis; --axis) {
    if (operand.sizes[axis] == 1) continue;
    if (!stride) stride = operand.strides[axis];
    if (operand.strides[axis] != *stride * pixels) return std::nullopt;
    pixels *= operand.sizes[axis];
  }
  return stride;
}

std::vector<std::int64_t> dense_strides(const Operand& input, bool channels_last) {
  std::vector<std::int64_t> strides(input.sizes.size());
  std::int64_t stride = 1;
  const auto place = [&](std::size_t axis) {
    strides[axis] = stride;
    stride *= std::max<std::int64_t>(input.sizes[axis], 1);
  };
  if (channels_last) place(kChannelAxis);
  for (std::size_t axis = strides.size() - 1; axis > kChannelAxis; --axis) place(axis);
  if (!channels_last) place(kChannelAxis);
  place(0);
  return strides;
}

void check_statistics_of(const Operand& statistics, const Operand& images) {
  using workbook::group_norm::kStatisticsChannels;
  check_same_device(statistics, images);
  const std::int64_t channels = images.sizes[kChannelAxis];
  const std::int64_t shape[] = {images.sizes[0], channels / kStatisticsChannels, 4};
  if (statistics.dtype != workbook::DType::kFloat32) reject("statistics must be fp32");
  if (channels % kStatisticsChannels != 0 || !std::ranges::equal(statistics.sizes, shape) ||
      !statistics.tensor.is_contiguous() || is_misaligned(statistics, 4, 4)) {
    reject("statistics must be a contiguous and aligned [N, C / 4, 4] for ", images.name,
           " of shape ", shape_of(images), ", but its shape is ", shape_of(statistics));
  }
}

}  // namespace ltx_kernels
