/**
 * @file
 * @brief The operator of chapter 9: the norms of convolutional networks, with SiLU.
 */
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include "operators/dtype.h"

namespace workbook::group_norm {

/// The most channels that a step takes. It leaves room to count them in an `int`.
inline constexpr int kChannelLimit = 1 << 30;

/// Args::statistics describes so many adjacent channels together.
inline constexpr int kStatisticsChannels = 4;

/// Which values share their statistics, and what `norm(x)` does with them.
enum class Norm {
  kGroup,       ///< `(x - mean) / sqrt(variance + epsilon)` over all pixels of a group's channels.
  kChannelRms,  ///< `x / sqrt(mean(x^2) + epsilon)` over the channels of one pixel.
  kChannelLength,  ///< `x / max(sqrt(sum(x^2)), epsilon) * sqrt(channels)`, over the same.
};

/**
 * @brief A view of `[samples, channels, pixels]`. The pixels of all frames count as one axis.
 * @tparam Void `void`, or `const void` for an input.
 */
template <typename Void>
struct BasicImages {
  /// @p T, made const if the view is.
  template <typename T>
  using Element = std::conditional_t<std::is_const_v<Void>, const T, T>;

  Void* data = nullptr;             ///< The first element.
  std::int64_t sample_stride = 0;   ///< Elements from one sample to the next.
  std::int64_t channel_stride = 0;  ///< From one channel to the next: 1 if channels-last.
  std::int64_t pixel_stride = 0;    ///< From one pixel to the next: 1 if channels-first.

  /// The address of an element, as a @p T.
  template <typename T>
  __host__ __device__ Element<T>* at(std::int64_t sample, std::int64_t channel,
                                     std::int64_t pixel) const {
    return static_cast<Element<T>*>(data) + sample * sample_stride + channel * channel_stride +
           pixel * pixel_stride;
  }
};

using Images = BasicImages<void>;             ///< Images that are written.
using ConstImages = BasicImages<const void>;  ///< Images that are only read.

/// One value for each channel. They are adjacent.
struct PerChannel {
  const void* data = nullptr;      ///< Null if there is no such operand.
  DType dtype = DType::kBFloat16;  ///< Either Args::dtype or fp32.
  std::int64_t sample_stride = 0;  ///< Elements from sample to sample: 0 if they share the values.

  /// The values of @p sample, which must have type @p T.
  template <typename T>
  __host__ __device__ const T* of(std::int64_t sample) const {
    return static_cast<const T*>(data) + sample * sample_stride;
  }
};

/**
 * @brief `output = silu(norm(input + table + embedding) * weight * (1 + scale) + bias)`.
 *
 * An operand whose data is null is left out of the formula. #output may be exactly the same view as
 * #input; it overlaps nothing else. Any size may be 0.
 *
 * Teaching steps get bf16 tensors, aligned and without gaps, #silu, a #weight and a #bias, and no
 * other operand. Steps 1 to 3 get Norm::kGroup channels-first, and step 4 channels-last. Step 5
 * gets Norm::kChannelRms channels-last.
 */
struct Args {
  DType dtype = DType::kBFloat16;  ///< The type of #input and #output.
  Norm norm = Norm::kGroup;        ///< Which norm.
  std::int64_t samples = 0;        ///< The batch size.
  int channels = 0;                ///< At most kChannelLimit.
  std::int64_t pixels = 0;         ///< Pixels in a channel of a sample.
  int groups = 1;                  ///< At least 1, and divides #channels. Only for Norm::kGroup.
  float epsilon = 0.0F;            ///< See Norm.
  bool silu = false;               ///< Whether SiLU is applied.
  ConstImages input;               ///< What is normalised.
  Images output;                   ///< The result.
  PerChannel table;                ///< Added before the norm, in fp32: a convolution's bias.
  PerChannel embedding;            ///< Added likewise: the time vector.
  PerChannel weight;               ///< Multiplies after the norm.
  PerChannel scale;                ///< Multiplies by `1 + scale`. Not allowed with Norm::kGroup.
  PerChannel bias;                 ///< Is added after both.
  /// workspace_entries() entries of garbage, free for any use. The production step needs none
  /// if max_splits() is 1.
  float4* workspace = nullptr;
  /// Optional, for Norm::kGroup with no #table or #embedding: the Welford states of #input, as
  /// chapter 17's convolution leaves them. Groups then have a multiple of kStatisticsChannels.
  const float4* statistics = nullptr;

  /// Whether there is nothing to compute.
  bool is_empty() const { return samples == 0 || channels == 0 || pixels == 0; }

  /// Channels in a group.
  __host__ __device__ int group_channels() const { return channels / groups; }

  /// Elements in a group of a sample.
  __host__ __device__ std::int64_t group_size() const { return group_channels() * pixels; }
};

/// The most chunks that a group may be split into. A small group must be left whole.
inline int max_splits(const Args& args) {
  if (args.norm != Norm::kGroup || args.group_size() <= 4096) return 1;
  return static_cast<int>(std::min<std::int64_t>(args.group_size() / 256, 4096));
}

/// The length of Args::workspace: an entry for each chunk of each group, and one for each group.
inline std::int64_t workspace_entries(const Args& args) {
  return args.samples * args.groups * (max_splits(args) + 1);
}

/// Whether the sizes, the types and the choice of operands in @p args are as Args describes.
inline bool is_valid(const Args& args) {
  for (const PerChannel& given : {args.table, args.embedding, args.weight, args.scale, args.bias}) {
    if (given.data && given.dtype != args.dtype && given.dtype != DType::kFloat32) return false;
  }
  if (args.samples < 0 || args.pixels < 0 || args.channels < 0 || args.channels > kChannelLimit) {
    return false;
  }
  if (args.norm == Norm::kChannelRms || args.norm == Norm::kChannelLength) return true;
  if (args.norm != Norm::kGroup || args.groups < 1 || args.channels % args.groups != 0 ||
      args.scale.data) {
    return false;
  }
  if (args.statistics == nullptr) return args.workspace || args.is_empty() || max_splits(args) == 1;
  return !args.table.data && !args.embedding.data &&
         args.group_channels() % kStatisticsChannels == 0;
}

/**
 * @brief Enqueues the operator on @p stream. Each step defines this function.
 * @return The launch status, or `cudaErrorInvalidValue` for arguments that the step cannot take.
 *         Faults inside the kernel surface when @p stream is synchronised.
 */
cudaError_t launch(const Args& args, cudaStream_t stream);

}  // namespace workbook::group_norm
