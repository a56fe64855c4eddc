/**
 * @file
 * @brief Chooses the convolution's tiles so that they fill the card. See chapter 17, step 7.
 */
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "kernels/convolution/tile_scheduler.cuh"

namespace workbook::convolution {

/// The tiles of one convolution. A last wave that would leave many SMs idle gets narrower ones.
struct Schedule {
  TileScheduler bulk;  ///< The first launch. Its `end` is 0 if the tiles are too many.
  TileScheduler tail;  ///< The second. Its `end` is 0 if there is none.
};

/// Whether no output pixel reads any input pixel but the one in its own place.
inline bool is_pointwise(const Args& args) {
  return args.kernel.width == 1 && args.stride.width == 1 &&
         args.input_size.height == args.output_size.height &&
         args.input_size.width == args.output_size.width;
}

/// @p args with each frame as one long row, where that means the same. No patch then overhangs but
/// the last.
inline Args with_joined_rows(Args args) {
  const std::int64_t width = args.input_size.width;
  const std::int64_t pixels = width * args.input_size.height;
  const auto has_no_gap = [&](const auto& video) {
    return video.data == nullptr || video.row_stride == width * video.pixel_stride;
  };
  if (is_pointwise(args) && has_vectors(args) && pixels <= kSideLimit && has_no_gap(args.input) &&
      has_no_gap(args.cache) && has_no_gap(args.residual) && has_no_gap(args.output)) {
    args.input_size.height = args.output_size.height = 1;
    args.input_size.width = args.output_size.width = static_cast<int>(pixels);
  }
  return args;
}

/// The TileScheduler::width_shift of the patch that overhangs the image least.
inline int choose_width_shift(const Args& args) {
  constexpr int kOneRow = 8;
  static_assert(1 << kOneRow == kPatchPixels);
  if (is_pointwise(args) && args.input_size.height == 1) return kOneRow;
  // A narrower patch has less halo, and so wins a tie.
  return std::min({3, 4, 5}, [&](int a, int b) {
    // Too many tiles count as 0, which wraps round to the largest number.
    return make_scheduler(args, a, 1).end - 1 < make_scheduler(args, b, 1).end - 1;
  });
}

/// The time of a launch with so many @p blocks. The unit is the time of one sub-tile's products.
inline float cost_of(const Args& args, const TileScheduler& scheduler, int blocks) {
  // Every tile reads its patch, however narrow it is. Without a halo, it also loads it for each
  // tap.
  const bool has_halo = args.kernel.height == 3 && args.stride.height == 1;
  const float tile = static_cast<float>(scheduler.subtiles) + (has_halo ? 0.4F : 1.2F);
  return static_cast<float>(ceil_div(scheduler.end - scheduler.first, blocks)) * tile;
}

/// @p wide for the patches that fill whole waves of @p blocks, and @p narrow for the others.
inline Schedule with_tail(TileScheduler wide, TileScheduler narrow, int blocks) {
  const int shift = wide.cluster_shift;
  const std::uint32_t patches = wide.n_tiles.quotient((wide.end - wide.end % blocks) >> shift)
                                << shift;
  wide.end = patches * wide.n_tiles.value();
  narrow.first = patches * narrow.n_tiles.value();
  return {wide, narrow};
}

/// The schedule that should finish first with so many @p blocks.
inline Schedule choose_schedule(const Args& args, int blocks) {
  constexpr int kSquare = 4;
  if (!has_vectors(args)) return {make_scheduler(args, kSquare, 1), {}};
  const int width_shift = choose_width_shift(args);
  if (make_scheduler(args, width_shift, 1).end == 0) return {};

  // A norm needs all of a pixel in one tile.
  const int needed = std::max(count_subtiles(args), kMinSubtiles);
  if (args.norm.is_on) return {make_scheduler(args, width_shift, needed), {}};

  // A second launch takes about as long as a sub-tile's products over so much of K.
  constexpr float kLaunchDepth = 2000.0F;
  const std::int64_t taps =
      args.upsamples ? std::int64_t{4} * args.kernel.frames : args.kernel.pixels();
  const float launch_cost = kLaunchDepth / static_cast<float>(taps * args.in_channels);
  Schedule best;
  float min_cost = std::numeric_limits<float>::infinity();
  const auto consider = [&](const Schedule& schedule, float cost) {
    if (cost >= min_cost) return;
    min_cost = cost;
    best = schedule;
  };
  for (int subtiles = kMinSubtiles; subtiles <= std::min(needed, kMaxSubtiles); ++subtiles) {
    const TileScheduler wide = make_scheduler(args, width_shift, subtiles);
    consider({wide, {}}, cost_of(args, wide, blocks));
    if (wide.end < static_cast<std::uint32_t>(blocks) || wide.end % blocks == 0) continue;
    for (int fewer = kMinSubtiles; fewer < subtiles; ++fewer) {
      const Schedule split = with_tail(wide, make_scheduler(args, width_shift, fewer), blocks);
      if (split.bulk.end == 0) continue;
      consider(split,
               cost_of(args, split.bulk, blocks) + cost_of(args, split.tail, blocks) + launch_cost);
    }
  }
  return best;
}

}  // namespace workbook::convolution
