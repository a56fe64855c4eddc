/**
 * @file
 * @brief The shape of the convolution's blocks and stages, and what the host works out for them.
 */
#pragma once

#include <cuda.h>

#include "device/hopper/pipeline.cuh"
#include "device/hopper/wgmma.cuh"
#include "kernels/convolution/tile_scheduler.cuh"
#include "kernels/gemm/params.cuh"
#include "operators/convolution.h"

namespace workbook::convolution {

// A block has the GEMM's roles and registers.
using gemm::kConsumerRegisters;
using gemm::kConsumers;
using gemm::kConsumerWarps;
using gemm::kProducerRegisters;
using gemm::kThreads;
using gemm::kWarpM;

inline constexpr int kBlockK = 32;             ///< Input channels in a k-tile.
inline constexpr int kRowBytes = 2 * kBlockK;  ///< Their size, which is that of the swizzle.
inline constexpr int kConsumerPixels = kPatchPixels / kConsumers;  ///< A consumer's rows of a tile.
inline constexpr int kMTiles = kConsumerPixels / kWgmmaM;  ///< The `wgmma` that cover those.
inline constexpr int kThreadPixels = 2 * kMTiles;          ///< A thread has channels of so many.
inline constexpr int kQuad = 4;                            ///< The lanes that share a pixel.
inline constexpr int kMaxStages = 8;                       ///< Narrow tiles have this many.
inline constexpr int kPipelineBytes = 220 * 1024;          ///< For all stages together.

/// The barriers of the stages.
using MainloopPipeline = Pipeline<kMaxStages>;

/// A consumer thread's elements of a tile of up to @p kSubtiles.
template <int kSubtiles>
using Accumulator = float[kMTiles][kSubtiles * kSubtileN * kWgmmaM / kWarpgroupSize];

/**
 * @brief The taps of one frame and one phase, as the kernel walks them.
 *
 * A k-tile is one box of the input. It serves #per_box taps that lie one above the other.
 */
struct Taps {
  int rows;     ///< 1 or 3, and 2 with upsampling.
  int columns;  ///< Likewise, but 1 if folds_columns().
  int per_box;  ///< #rows, or 1 with a stride of 2: neighbouring taps then read different pixels.

  /// Those of @p args.
  static Taps of(const Args& args) {
    const int side = args.upsamples ? 2 : args.kernel.width;
    return {side, folds_columns(args) ? 1 : side, args.stride.width == 1 ? side : 1};
  }
};

/// What the host has worked out for the kernel.
struct Params {
  CUtensorMap input;        ///< In boxes of a patch and its halo, by kBlockK channels.
  CUtensorMap cache;        ///< Likewise.
  CUtensorMap weight;       ///< In boxes of a tile's rows, which it permutes for the epilogue.
  Args args;                ///< The caller's.
  TileScheduler scheduler;  ///< Which block computes which tile.
  Taps taps;                ///< How K is walked.
  int channels;             ///< The weight's columns for each tap: whole k-tiles.
  int frame_k_tiles;        ///< K-tiles for each tap in time.
  int box_bytes;            ///< A stage holds so many bytes of the input,
  int tap_bytes;            ///< and then so many of the weight for each of Taps::per_box.
  int stage_bytes;          ///< All of those.
  int stages;               ///< As many as fit.
  float inverse_channels;   ///< For Args::norm: `1 / out_channels`,
  float norm_epsilon;       ///< what is added under the root,
  float max_factor;         ///< and the most that a pixel is multiplied by.
  float4* partials;         ///< For Args::statistics: a state for each entry, patch and consumer.
};

/// The taps in time that an output frame has. Those that would read only zeros are left out.
struct FrameTaps {
  int origin;  ///< The input frame of tap 0. The cache has the negative ones.
  int first;   ///< The first tap.
  int end;     ///< One after the last.

  /// Those of output frame @p frame.
  __device__ static FrameTaps of(const Args& args, int frame) {
    const int origin = frame * args.stride.frames - args.padding.frames;
    if (args.repeats_frames) return {origin, 0, args.kernel.frames};
    return {origin, max(-args.cache_frames - origin, 0),
            min(args.input_size.frames - origin, args.kernel.frames)};
  }
};

/// Where a consumer thread's pixels of a tile lie in the output.
class ThreadPixels {
 public:
  /// For @p lane of the block's @p warp.
  __device__ ThreadPixels(const Params& params, const Tile& tile, int warp, int lane)
      : params_(params),
        tile_(tile),
        first_(warp / kWarpgroupWarps * kConsumerPixels + warp % kWarpgroupWarps * kWarpM +
               lane / kQuad) {}

  /// Whether pixel @p i, below kThreadPixels, is part of the tile and of the output.
  __device__ bool is_inside(int i) const {
    const Extent& size = params_.args.output_size;
    return column(i) < params_.scheduler.patch_step && x(i) < size.width && y(i) < size.height;
  }

  /// The address of the first channel of pixel @p i in @p video.
  template <typename T, typename Void>
  __device__ auto* in(const BasicVideo<Void>& video, int i) const {
    return video.template at<T>(tile_.sample, tile_.frame, y(i), x(i));
  }

 private:
  __device__ int in_patch(int i) const { return first_ + i / 2 * kWgmmaM + i % 2 * 8; }
  __device__ int column(int i) const { return in_patch(i) & (params_.scheduler.patch_width() - 1); }
  __device__ int x(int i) const {
    return ((tile_.x + column(i)) << doubling()) + (tile_.phase & 1);
  }
  __device__ int y(int i) const {
    const int row = in_patch(i) >> params_.scheduler.width_shift;
    return ((tile_.y + row) << doubling()) + (tile_.phase >> 1);
  }
  __device__ int doubling() const { return params_.scheduler.phase_shift >> 1; }

  const Params& params_;
  const Tile& tile_;
  int first_;
};

}  // namespace workbook::convolution
