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
using MainloopPipeline = Pipeline<kMaxStages, /*kBlocks=*/2>;

/// The input channels, rounded up to whole k-tiles.
inline int padded_channels(const Args& args) {
  return static_cast<int>(ceil_div(args.in_channels, kBlockK)) * kBlockK;
}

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
  const int* overflow;      ///< See overflow_of().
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

}  // namespace workbook::convolution
