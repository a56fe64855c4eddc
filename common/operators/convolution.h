/**
 * @file
 * @brief The operator of chapter 17: the convolution of channels-last images and videos.
 */
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

#include "operators/dtype.h"
#include "operators/group_norm.h"
#include "operators/video.h"

namespace workbook::convolution {

/// The longest axis that a step takes. It leaves room to count in an `int`.
inline constexpr int kSideLimit = 1 << 24;

using group_norm::kStatisticsChannels;

/// The most output channels with a PixelNorm: one tile must hold all of a pixel.
inline constexpr int kMaxNormChannels = 192;

/// A view of `[out_channels, frames, height, width, in_channels]`, in elements.
struct Weight {
  const void* data = nullptr;      ///< The first element.
  std::int64_t out_stride = 0;     ///< From one output channel to the next.
  std::int64_t frame_stride = 0;   ///< From one tap to the next in time.
  std::int64_t row_stride = 0;     ///< The same downwards.
  std::int64_t column_stride = 0;  ///< The same to the right.
  std::int64_t in_stride = 0;      ///< From one input channel to the next.
};

/// One value for each output channel. They are adjacent, and have the type Args::dtype.
struct PerChannel {
  const void* data = nullptr;      ///< Null if there is no such operand.
  std::int64_t sample_stride = 0;  ///< Elements from sample to sample: 0 if they share the values.

  /// The values of @p sample, as @p T.
  template <typename T>
  __host__ __device__ const T* of(int sample) const {
    return static_cast<const T*>(data) + sample * sample_stride;
  }
};

/// Turns each pixel's unrounded `y` into `silu(rms(y) * weight * (1 + scale) + shift)`.
struct PixelNorm {
  bool is_on = false;    ///< Whether there is a norm.
  float epsilon = 0.0F;  ///< `rms(y)` is `y / sqrt(mean(y^2) + epsilon)`,
  bool clamps = false;   ///< or if this is set `y / max(sqrt(sum(y^2)), epsilon) * sqrt(channels)`.
  PerChannel weight;     ///< Optional.
  PerChannel scale;      ///< Optional.
  PerChannel shift;      ///< Optional.
};

/**
 * @brief `y = convolve(input, weight) + bias + embedding + residual`, summed in fp32.
 *
 * Along each axis, tap `d` of output `i` reads the input at `i * stride + d - padding`. Whatever
 * lies outside the input, on either side, is zero. An image is a video of one frame. An operand
 * whose data is null is left out. No result overlaps another, or any operand.
 *
 * The kernel is 1x1 or 3x3 in space, with a stride of 1 or 2 and a padding of at most half its
 * size. It spans up to 3 frames, with a stride of 1 or 2, and every output frame reads some input
 * frame. The pixels of #input and #cache are aligned to 16 bytes, and none of their strides is 0.
 *
 * Teaching steps get bf16 images without gaps, a channels-last 3x3 weight, a stride and a padding
 * of 1, a #bias, and channels in multiples of 32. Step 5 may also get an #embedding, a #residual
 * and #statistics. Step 6 always #upsamples.
 */
struct Args {
  DType dtype = DType::kBFloat16;  ///< bf16 or fp16: the type of every tensor but #statistics.
  int samples = 0;                 ///< The batch size. It may be 0.
  int in_channels = 1;             ///< At least 1.
  int out_channels = 0;            ///< It may be 0.
  Extent input_size;               ///< At least 1 on each axis.
  Extent output_size;              ///< It may be 0 on any axis.
  Extent kernel{1, 3, 3};          ///< The taps along each axis.
  Extent stride;                   ///< The same for height and width.
  Extent padding{0, 1, 1};         ///< Before the input's start. #output_size decides the rest.
  /// Each pixel of the padded input first becomes a square of four, and half of the outermost
  /// squares is cut off. Only for 3x3 with a stride of 1, and an even height and width of the
  /// output. Weights that meet one input pixel are summed, and rounded to #dtype.
  bool upsamples = false;
  bool repeats_frames = false;  ///< The first and the last frame pad in time, and not zeros.
  int cache_frames = 0;         ///< Frames of #cache. At most `padding.frames`.
  ConstVideo input;             ///< What is convolved.
  ConstVideo cache;             ///< The frames just before #input. They take the padding's place.
  Weight weight;                ///< With any strides.
  PerChannel bias;              ///< Optional.
  PerChannel embedding;         ///< Optional: a UNet's time vector.
  ConstVideo residual;          ///< Optional.
  Video output;                 ///< `y`, or what #norm makes of it.
  PixelNorm norm;               ///< Optional. It needs has_vectors().
  /// Optional, and not together with #norm: `[samples, out_channels / kStatisticsChannels]` Welford
  /// states of the rounded #output, as `{count, mean, m2, 0}`. It needs has_vectors().
  float4* statistics = nullptr;
  void* workspace = nullptr;  ///< workspace_bytes() of garbage, aligned to 256, free for any use.

  /// Whether there is nothing to compute.
  bool is_empty() const { return samples == 0 || out_channels == 0 || output_size.pixels() == 0; }
};

/// Whether 16-byte vectors, more than one for a pixel, can move all that has Args::out_channels.
inline bool has_vectors(const Args& args) {
  const auto is_aligned = [](const PerChannel& given) {
    return ConstVideo{given.data, given.sample_stride}.is_aligned();
  };
  return args.out_channels > kVideoVector && args.out_channels % kVideoVector == 0 &&
         args.output.is_aligned() && args.residual.is_aligned() && is_aligned(args.bias) &&
         is_aligned(args.embedding) && is_aligned(args.norm.weight) &&
         is_aligned(args.norm.scale) && is_aligned(args.norm.shift);
}

/// Whether the weight is channels-last without gaps, and both its channel counts are multiples of
/// 32. The production step then reads it in place, and otherwise copies it to the workspace.
inline bool has_ready_weight(const Args& args) {
  const Weight& weight = args.weight;
  const Extent& taps = args.kernel;
  const std::int64_t row = std::int64_t{taps.width} * args.in_channels;
  return !args.upsamples && has_vectors(args) && args.in_channels % 32 == 0 &&
         args.out_channels % 32 == 0 && weight.in_stride == 1 &&
         ConstVideo{weight.data}.is_aligned() &&
         (taps.width == 1 ||
          (weight.column_stride == args.in_channels && weight.row_stride == row)) &&
         (taps.frames == 1 || weight.frame_stride == taps.height * row) &&
         weight.out_stride == taps.pixels() * args.in_channels;
}

/// Whether upsampling sums weights in fp16, where a sum can overflow although the result does not.
inline bool folds_in_fp16(const Args& args) {
  return args.upsamples && args.dtype == DType::kFloat16;
}

/// The bytes at the start of Args::workspace that are meant for a rearranged weight. If
/// folds_in_fp16(), they end with one more `float4`, to say whether a sum has overflowed.
inline std::int64_t weight_workspace_bytes(const Args& args) {
  if (has_ready_weight(args)) return 0;
  const auto padded = [](std::int64_t count, int unit) { return (count + unit - 1) / unit * 32; };
  const std::int64_t taps =
      args.upsamples ? std::int64_t{16} * args.kernel.frames : args.kernel.pixels();
  return padded(args.out_channels, has_vectors(args) ? 32 : kVideoVector) * taps *
             padded(args.in_channels, 32) * size_of(args.dtype) +
         (folds_in_fp16(args) ? static_cast<std::int64_t>(sizeof(float4)) : 0);
}

/// The most partial results that a step may keep of each entry of Args::statistics: two for each
/// square of 16x16 pixels, or with upsampling eight for each of 32x32.
inline std::int64_t max_partials(const Args& args) {
  const int side = args.upsamples ? 32 : 16;
  const auto squares = [&](std::int64_t length) { return (length + side - 1) / side; };
  const Extent& size = args.output_size;
  return (args.upsamples ? 8 : 2) * squares(size.height) * squares(size.width) * size.frames;
}

/// The size of Args::workspace: room for the weight, and then for those partial results.
inline std::int64_t workspace_bytes(const Args& args) {
  const std::int64_t entries =
      args.statistics ? std::int64_t{args.samples} * args.out_channels / kStatisticsChannels : 0;
  return weight_workspace_bytes(args) +
         entries * max_partials(args) * static_cast<std::int64_t>(sizeof(float4));
}

/// Whether the sizes, the strides and the padding of @p args are as Args describes.
inline bool has_valid_geometry(const Args& args) {
  const auto within = [](int value, int low, int high) { return value >= low && value <= high; };
  const Extent& in = args.input_size;
  const Extent& out = args.output_size;
  const int side = args.kernel.width;
  const bool doubles = side == 3 && args.stride.width == 1 && (out.height | out.width) % 2 == 0;
  return std::min({args.samples, args.out_channels, out.frames, out.height, out.width}) >= 0 &&
         std::min({args.in_channels, in.frames, in.height, in.width}) >= 1 &&
         std::max({args.samples, args.in_channels, args.out_channels, in.frames, in.height,
                   in.width, out.frames, out.height, out.width}) <= kSideLimit &&
         (side == 1 || side == 3) && args.kernel.height == side &&
         within(args.kernel.frames, 1, 3) && within(args.stride.frames, 1, 2) &&
         within(args.stride.width, 1, 2) && args.stride.height == args.stride.width &&
         within(args.padding.height, 0, side / 2) && within(args.padding.width, 0, side / 2) &&
         within(args.padding.frames, 0, args.kernel.frames - 1) &&
         within(args.cache_frames, 0, args.padding.frames) &&
         (out.frames - 1) * args.stride.frames - args.padding.frames < in.frames &&
         (doubles || !args.upsamples);
}

/// Whether all of @p args is as Args describes.
inline bool is_valid(const Args& args) {
  if (!has_valid_geometry(args)) return false;
  if (args.is_empty()) return true;
  const bool has_norm = args.norm.is_on;
  return args.input.is_aligned() && args.cache.is_aligned() && args.output.data != nullptr &&
         (!has_norm ||
          (has_vectors(args) && !args.statistics && args.out_channels <= kMaxNormChannels)) &&
         (!args.statistics || has_vectors(args)) && (args.workspace || workspace_bytes(args) == 0);
}

/**
 * @brief Enqueues the operator on @p stream. Every step but the second defines this function.
 * @return The launch status, or `cudaErrorInvalidValue` for arguments that the step cannot take.
 */
cudaError_t launch(const Args& args, cudaStream_t stream);

}  // namespace workbook::convolution
