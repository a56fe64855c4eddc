/**
 * @file
 * @brief The epilogue for few output channels, as in a decoder's last layer. See chapter 17,
 * step 7.
 *
 * With three channels, the time goes into moving the input, and N is nearly empty. So the three
 * taps of a row become columns of one product, and a single box serves all nine taps. Each pixel's
 * result is then the sum of three neighbours' columns, and a patch of 16 columns yields 14.
 *
 * It also serves whatever vectors cannot store, eight channels at a time.
 */
#pragma once

#include "device/elements.cuh"
#include "device/reduce.cuh"
#include "kernels/convolution/params.cuh"

namespace workbook::convolution {

/// One thread's part of a narrow tile's addends and stores: two channels of kThreadPixels pixels.
template <typename T>
class NarrowEpilogue {
 public:
  static constexpr int kMinSubtiles = 1;  ///< The fewest in a tile.
  static constexpr int kMaxSubtiles = 1;  ///< The most.
  using Acc = Accumulator<1>;             ///< The thread's part of a tile.

  /// For @p lane of the block's @p warp.
  __device__ NarrowEpilogue(const Params& params, const Tile& tile, int warp, int lane)
      : params_(params), tile_(tile), pixels_(params, tile, warp, lane), lane_(lane) {}

  /// Leaves the zeros of the accumulator, since its columns are yet to be summed.
  __device__ void start(Acc& /*acc*/) const {}

  /// Stores the tile. The whole warp must call it.
  __device__ void finish(Acc& acc, int /*parity*/) const {
    const Args& args = params_.args;
    const bool is_folded = params_.taps.columns < params_.taps.rows;
#pragma unroll
    for (int i = 0; i < 2 * kThreadPixels; ++i) {
      const int pixel = i / 2;
      const auto& own = acc[pixel / 2];
      float y = own[i % 4];
      if (is_folded) y += from_right(own, 1, i % 4) + from_right(own, 2, i % 4);

      const int channel = tile_.subtile * kNarrowChannels + lane_ % kQuad * 2 + i % 2;
      if (channel >= args.out_channels || !pixels_.is_inside(pixel)) continue;
      if (args.bias.data) y += to_float(args.bias.of<T>(tile_.sample)[channel]);
      if (args.embedding.data) y += to_float(args.embedding.of<T>(tile_.sample)[channel]);
      if (args.residual.data) y += to_float(pixels_.in<T>(args.residual, pixel)[channel]);
      pixels_.in<T>(args.output, pixel)[channel] = from_float<T>(y);
    }
  }

 private:
  /// Tap @p dx of the pixel that lies @p dx to the right of the one of `own[index]`. A warp's 16
  /// rows of the accumulator are one row of the patch, and a lane has two that are 8 apart.
  template <int kCount>
  __device__ float from_right(const float (&own)[kCount], int dx, int index) const {
    const bool wraps = lane_ / kQuad < dx;
    const float offered = wraps ? own[4 * dx + index % 2 + 2] : own[4 * dx + index];
    return __shfl_sync(kAllLanes, offered, (lane_ + kQuad * dx) % kWarpSize);
  }

  const Params& params_;
  const Tile& tile_;
  ThreadPixels pixels_;
  int lane_;
};

}  // namespace workbook::convolution
