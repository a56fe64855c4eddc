/**
 * @file
 * @brief The strides of tensors of shape `[N, C, ...]`.
 */
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "tensor/operand.h"

namespace ltx_kernels {

/// The axis of the channels. Those after it count pixels.
inline constexpr std::size_t kChannelAxis = 1;

/// The distance from each pixel to the next, if there are several and it is always the same.
std::optional<std::int64_t> pixel_stride(const Operand& operand);

/// The strides of a tensor of @p input's shape without gaps. `_operators/layout.py` mirrors them.
std::vector<std::int64_t> dense_strides(const Operand& input, bool channels_last);

/// Requires @p statistics to be a contiguous and aligned fp32 `[N, C / 4, 4]` for @p images.
void check_statistics_of(const Operand& statistics, const Operand& images);

}  // namespace ltx_kernels
