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
#include "kernels/convolution/thread_tile.cuh"

namespace workbook::convolution {

/// One thread's part of a narrow tile's addends and stores: two channels of kThreadPixels pixels.
template <typename T>
class NarrowEpilogue {
 public:
  static constexpr int kMinSubtiles = 1;  ///< The fewest in a tile.
  static constexpr int kMaxSubtiles = 1;  ///< The most.
  using Own = ThreadTile<T, 1>;           ///< Where the thread's pixels lie.
  using Acc = Accumulator<1>;             ///< Its part of a tile.

  /// Leaves the zeros of the accumulator, since its columns are yet to be summed.
  __device__ void start(Acc& /*acc*/, const Own& /*own*/) const {}

  /// Stores the tile. The whole warp must call it.
  __device__ void finish(Acc& acc, const Own& own, int /*parity*/) const {
    const Args& args = own.params.args;
    const bool is_folded = own.params.taps.columns < own.params.taps.rows;
#pragma unroll
    for (int i = 0; i < 2 * kThreadPixels; ++i) {
      const int pixel = i / 2;
      const auto& part = acc[pixel / 2];
      float y = part[i % 4];
      if (is_folded)
        y += from_right(part, 1, i % 4, own.lane) + from_right(part, 2, i % 4, own.lane);

      const int channel = own.tile.subtile * kNarrowChannels + own.lane % kQuad * 2 + i % 2;
      if (channel >= args.out_channels || !own.pixels.is_inside(pixel)) continue;
      if (args.bias.data) y += to_float(args.bias.of<T>(own.tile.sample)[channel]);
      if (args.embedding.data) y += to_float(args.embedding.of<T>(own.tile.sample)[channel]);
      if (args.residual.data)
        y += to_float(own.pixels.template in<T>(args.residual, pixel)[channel]);
      own.pixels.template in<T>(args.output, pixel)[channel] = from_float<T>(y);
    }
  }

 private:
  /// Tap @p dx of the pixel that lies @p dx to the right of the one of `part[index]`. A warp's 16
  /// rows of the accumulator are one row of the patch, and a lane has two that are 8 apart.
  template <int kCount>
  __device__ static float from_right(const float (&part)[kCount], int dx, int index, int lane) {
    const bool wraps = lane / kQuad < dx;
    const float offered = wraps ? part[4 * dx + index % 2 + 2] : part[4 * dx + index];
    return __shfl_sync(kAllLanes, offered, (lane + kQuad * dx) % kWarpSize);
  }
};

}  // namespace workbook::convolution
