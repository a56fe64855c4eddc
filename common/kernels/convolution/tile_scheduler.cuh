/**
 * @file
 * @brief The convolution's tile scheduler: which block computes which tile. See chapter 17, step 7.
 *
 * A tile is a patch of kPatchPixels pixels of one frame, times some sub-tiles of output channels.
 */
#pragma once

#include <cstdint>

#include "device/divisor.cuh"
#include "device/grid.cuh"
#include "operators/convolution.h"

namespace workbook::convolution {

/// M of a tile.
inline constexpr int kPatchPixels = 256;
/// The weight's rows in a sub-tile, and as many output channels unless the tile is narrow.
inline constexpr int kSubtileN = 32;
/// The fewest sub-tiles in a tile that is not narrow. Reading the patch takes as long as these do.
inline constexpr int kMinSubtiles = 2;
/// The sub-tiles in the widest tile.
inline constexpr int kMaxSubtiles = kMaxNormChannels / kSubtileN;
/// The output channels of a narrow tile, which has one sub-tile. See narrow_epilogue.cuh.
inline constexpr int kNarrowChannels = 8;

/// The sub-tiles that cover all output channels.
inline int count_subtiles(const Args& args) {
  return static_cast<int>(
      ceil_div(args.out_channels, has_vectors(args) ? kSubtileN : kNarrowChannels));
}

/// Whether the three taps of a row lie side by side in N. See narrow_epilogue.cuh.
inline bool folds_columns(const Args& args) {
  return !has_vectors(args) && args.kernel.width == 3 && args.stride.width == 1 && !args.upsamples;
}

/// The part of the output that a block computes at one time.
struct Tile {
  int sample;   ///< In the batch.
  int frame;    ///< Of the output.
  int y;        ///< The patch's first row. With upsampling, a patch counts the input's pixels.
  int x;        ///< Its first column.
  int phase;    ///< With upsampling: `2 * row + column` in each square of four outputs. Else 0.
  int subtile;  ///< The first of its sub-tiles.
  int patch;    ///< Numbers the patches, frames and phases of a sample.
};

/**
 * @brief The tiles of one launch. Block `b` takes `first + b`, `first + b + blocks` and so on.
 *
 * The two blocks of a cluster take the same tile at two places, so they need the same weights.
 */
struct TileScheduler {
  std::uint32_t first = 0;   ///< The number of the first tile.
  std::uint32_t end = 0;     ///< One after that of the last.
  int width_shift = 4;       ///< A patch is `1 << width_shift` pixels wide.
  int patch_step = 16;       ///< Columns from one patch to the next.
  int phase_shift = 0;       ///< There are `1 << phase_shift` phases.
  int cluster_shift = 0;     ///< A cluster has `1 << cluster_shift` blocks: 1 or 2.
  int subtiles = 1;          ///< In a tile.
  int patches = 1;           ///< The values of Tile::patch.
  Divisor n_tiles{1};        ///< Tiles along the output channels.
  Divisor frames{1};         ///< Of the output.
  Divisor patch_columns{1};  ///< Patches side by side.
  Divisor places{1};         ///< Patches in a frame.

  __host__ __device__ int patch_width() const { return 1 << width_shift; }  ///< In pixels.
  __host__ __device__ int patch_height() const { return kPatchPixels >> width_shift; }  ///< Too.
  __host__ __device__ int cluster_blocks() const { return 1 << cluster_shift; }         ///< 1 or 2.

  /// Tile number @p index. Those that read the same pixels follow one another, to find them in L2.
  __device__ Tile tile(std::uint32_t index) const {
    const std::uint32_t number = n_tiles.quotient(index >> cluster_shift);
    const std::uint32_t phase = number & ((1U << phase_shift) - 1);
    const std::uint32_t turn = frames.quotient(number >> phase_shift);
    // First frames may have fewer taps. Moved on by `turn`, they do not all go to one block.
    const std::uint32_t frame = frames.remainder((number >> phase_shift) + turn);
    const std::uint32_t in_batch = (turn << cluster_shift) + (index & cluster_shift);
    const std::uint32_t place = places.remainder(in_batch);
    return {.sample = static_cast<int>(places.quotient(in_batch)),
            .frame = static_cast<int>(frame),
            .y = static_cast<int>(patch_columns.quotient(place)) * patch_height(),
            .x = static_cast<int>(patch_columns.remainder(place)) * patch_step,
            .phase = static_cast<int>(phase),
            .subtile = static_cast<int>(n_tiles.remainder(index >> cluster_shift)) * subtiles,
            .patch = static_cast<int>(((place * frames.value() + frame) << phase_shift) + phase)};
  }
};

/// The scheduler of all tiles, for one shape of patch and tiles of @p subtiles. Its `end` is 0 if
/// they are too many.
inline TileScheduler make_scheduler(const Args& args, int width_shift, int subtiles) {
  TileScheduler scheduler{.width_shift = width_shift,
                          .patch_step = (1 << width_shift) - (folds_columns(args) ? 2 : 0),
                          .phase_shift = args.upsamples ? 2 : 0,
                          .subtiles = subtiles};
  const int factor = args.upsamples ? 2 : 1;
  const std::int64_t columns = ceil_div(args.output_size.width / factor, scheduler.patch_step);
  const std::int64_t rows = ceil_div(args.output_size.height / factor, scheduler.patch_height());
  const std::int64_t n_tiles = ceil_div(count_subtiles(args), subtiles);
  const std::int64_t frames = std::int64_t{args.output_size.frames} << scheduler.phase_shift;
  std::int64_t tiles = 1;
  for (const std::int64_t count : {columns, rows, frames, n_tiles, std::int64_t{args.samples}}) {
    tiles *= count;
    if (tiles >= Divisor::kLimit / 2) return scheduler;
  }
  scheduler.end = static_cast<std::uint32_t>(tiles);
  scheduler.n_tiles = Divisor(static_cast<std::uint32_t>(n_tiles));
  scheduler.frames = Divisor(args.output_size.frames);
  scheduler.patch_columns = Divisor(static_cast<std::uint32_t>(columns));
  scheduler.places = Divisor(static_cast<std::uint32_t>(columns * rows));
  scheduler.patches = static_cast<int>(columns * rows * frames);
  // A narrow tile has next to no weights.
  if (has_vectors(args) && columns * rows * args.samples % 2 == 0) scheduler.cluster_shift = 1;
  return scheduler;
}

}  // namespace workbook::convolution
