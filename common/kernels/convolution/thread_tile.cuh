/**
 * @file
 * @brief Which pixels and channels of a convolution's tile a consumer thread has in its
 * accumulator.
 */
#pragma once

#include "device/packed.cuh"
#include "kernels/convolution/params.cuh"
#include "kernels/gemm/tile_epilogue.cuh"

namespace workbook::convolution {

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

/**
 * @brief A thread's part of a tile of at most @p kSubtiles.
 *
 * As in the GEMM, the permuted weight leaves it one vector of adjacent channels in each sub-tile.
 */
template <typename T, int kSubtiles>
struct ThreadTile {
  static constexpr int kSize = kVectorSize<T>;  ///< Channels in that vector.
  using Acc = Accumulator<kSubtiles>;           ///< The thread's values.
  using Floats = Vector<float, kSize>;          ///< One vector of them.
  static_assert(kQuad * kSize == kSubtileN, "A quad stores a sub-tile's row, a vector per lane.");

  /// For @p lane of the block's @p warp.
  __device__ ThreadTile(const Params& params, const Tile& tile, int warp, int lane)
      : params(params),
        tile(tile),
        pixels(params, tile, warp, lane),
        warp(warp),
        lane(lane),
        channel(tile.subtile * kSubtileN + lane % kQuad * kSize) {}

  /// Channel @p i of a vector.
  __device__ static float& at(Acc& acc, int pixel, int subtile, int i) {
    return acc[pixel / 2][subtile * 2 * kSize + i / 2 * 4 + pixel % 2 * 2 + i % 2];
  }

  /// A whole vector.
  __device__ static Floats vector_of(Acc& acc, int pixel, int subtile) {
    Floats values;
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = at(acc, pixel, subtile, i);
    return values;
  }

  /// Whether the tile and the output have the thread's vector of @p subtile.
  __device__ bool has(int subtile) const {
    return subtile < params.scheduler.subtiles &&
           channel + subtile * kSubtileN < params.args.out_channels;
  }

  /// Starts to load @p operand, or gives zeros. Each quad of lanes loads one sub-tile's values.
  __device__ Packed<T> load_by_quads(const PerChannel& operand) const {
    const int subtile = lane / kQuad;
    Packed<T> packed;
    packed.load_if(operand.data != nullptr && has(subtile),
                   operand.of<T>(tile.sample) + channel + subtile * kSubtileN);
    return packed;
  }

  /// The thread's vector of @p subtile, from what load_by_quads() has given the whole warp.
  __device__ Floats share(const Packed<T>& loaded, int subtile) const {
    return Packed<T>{gemm::shuffle_from_quad(loaded.words, subtile, lane)}.floats();
  }

  const Params& params;  ///< The kernel's.
  const Tile& tile;      ///< The block's.
  ThreadPixels pixels;   ///< The thread's.
  int warp;              ///< In the block.
  int lane;              ///< In the warp.
  int channel;           ///< The first of the thread's vector in the tile's first sub-tile.
};

}  // namespace workbook::convolution
