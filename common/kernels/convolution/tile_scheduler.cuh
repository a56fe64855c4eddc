/**
 * @file
 * @brief The convolution's tile scheduler: which block computes which tile. See chapter 17, step 7.
 *
 * A tile is a patch of kPatchPixels pixels of one frame, times some sub-tiles of output channels.
 */
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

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

/// The tiles of one convolution, in order. Block `b` takes numbers `b`, `b + blocks` and so on.
struct TileScheduler {
  std::int64_t tiles = 0;    ///< In all.
  int width_shift = 4;       ///< A patch is `1 << width_shift` pixels wide.
  int patch_step = 16;       ///< Columns from one patch to the next.
  int phase_shift = 0;       ///< There are `1 << phase_shift` phases.
  int subtiles = 1;          ///< In a tile.
  Divisor n_tiles{1};        ///< Tiles along the output channels.
  Divisor frames{1};         ///< Of the output.
  Divisor patch_columns{1};  ///< Patches side by side.
  Divisor patches{1};        ///< The values of Tile::patch.

  __host__ __device__ int patch_width() const { return 1 << width_shift; }  ///< In pixels.
  __host__ __device__ int patch_height() const { return kPatchPixels >> width_shift; }  ///< Too.

  /// Tile number @p index. Those that read the same pixels follow one another, to find them in L2.
  __device__ Tile tile(std::uint32_t index) const {
    const std::uint32_t number = n_tiles.quotient(index);
    const std::uint32_t patch = patches.remainder(number);
    const std::uint32_t place = frames.quotient(patch >> phase_shift);
    return {.sample = static_cast<int>(patches.quotient(number)),
            // First frames may have fewer taps. Turned by `place`, they do not all go to one block.
            .frame = static_cast<int>(frames.remainder((patch >> phase_shift) + place)),
            .y = static_cast<int>(patch_columns.quotient(place)) * patch_height(),
            .x = static_cast<int>(patch_columns.remainder(place)) * patch_step,
            .phase = static_cast<int>(patch & ((1U << phase_shift) - 1)),
            .subtile = static_cast<int>(n_tiles.remainder(index)) * subtiles,
            .patch = static_cast<int>(patch)};
  }
};

/// The scheduler for one shape of patch and tiles of @p subtiles. Its `tiles` is 0 if they are too
/// many.
inline TileScheduler make_scheduler(const Args& args, int width_shift, int subtiles) {
  TileScheduler scheduler{.width_shift = width_shift,
                          .patch_step = (1 << width_shift) - (folds_columns(args) ? 2 : 0),
                          .phase_shift = args.upsamples ? 2 : 0,
                          .subtiles = subtiles};
  const int factor = args.upsamples ? 2 : 1;
  const std::int64_t columns = ceil_div(args.output_size.width / factor, scheduler.patch_step);
  const std::int64_t rows = ceil_div(args.output_size.height / factor, scheduler.patch_height());
  const std::int64_t n_tiles =
      ceil_div(args.out_channels, has_vectors(args) ? subtiles * kSubtileN : kNarrowChannels);
  const std::int64_t frames = std::int64_t{args.output_size.frames} << scheduler.phase_shift;
  std::int64_t tiles = 1;
  for (const std::int64_t count : {columns, rows, frames, n_tiles, std::int64_t{args.samples}}) {
    tiles *= count;
    if (tiles >= Divisor::kLimit / 2) return scheduler;
  }
  scheduler.tiles = tiles;
  scheduler.n_tiles = Divisor(static_cast<std::uint32_t>(n_tiles));
  scheduler.frames = Divisor(args.output_size.frames);
  scheduler.patch_columns = Divisor(static_cast<std::uint32_t>(columns));
  scheduler.patches = Divisor(static_cast<std::uint32_t>(columns * rows * frames));
  return scheduler;
}

/// The time that a tile of @p subtiles takes. The unit is the time of one sub-tile's products.
inline float tile_cost(const Args& args, int subtiles) {
  // Every tile reads its patch, however narrow it is. Without a halo, it also loads it for each
  // tap.
  const bool has_halo = args.kernel.height == 3 && args.stride.height == 1;
  return static_cast<float>(subtiles) + (has_halo ? 0.4F : 1.2F);
}

/// The scheduler that should finish first with so many @p blocks.
inline TileScheduler choose_scheduler(const Args& args, int blocks) {
  constexpr int kSquare = 4;
  TileScheduler best = make_scheduler(args, kSquare, 1);
  if (!has_vectors(args) || best.tiles == 0) return best;

  // The patch that overhangs the image least. A narrower one has less halo, and so wins a tie.
  int width_shift = kSquare;
  for (const int shift : {3, 5}) {
    const TileScheduler other = make_scheduler(args, shift, 1);
    if (other.tiles > 0 && other.tiles < best.tiles + (shift < kSquare ? 1 : 0)) {
      best = other;
      width_shift = shift;
    }
  }

  // The width that loses least to wave quantisation. A norm needs all of a pixel in one tile.
  const int needed =
      std::max(static_cast<int>(ceil_div(args.out_channels, kSubtileN)), kMinSubtiles);
  float min_cost = std::numeric_limits<float>::infinity();
  for (int subtiles = args.norm.is_on ? needed : kMinSubtiles;
       subtiles <= std::min(needed, kMaxSubtiles); ++subtiles) {
    const TileScheduler other = make_scheduler(args, width_shift, subtiles);
    const float cost =
        static_cast<float>(ceil_div(other.tiles, blocks)) * tile_cost(args, subtiles);
    if (cost < min_cost) {
      min_cost = cost;
      best = other;
    }
  }
  return best;
}

}  // namespace workbook::convolution
