/**
 * @file
 * @brief The mainloop with a halo, for steps 5 and 6 of chapter 17. Step 4 builds it by hand.
 */
#pragma once

#include "teaching/convolution/block.cuh"

namespace workbook::convolution::teaching {

/// A box of the input, and the weights of the @p kSide taps that lie one above the other in it.
template <int kSide>
struct HaloStage {
  Bf16 pixels[kPatch + kSide - 1][kPatch][kBlockK];  ///< The patch and its halo.
  Bf16 weights[kSide][kBlockN][kBlockK];             ///< For each of those taps.
};

/// Makes the map of the input in @p params, for a kernel of @p kSide by @p kSide taps.
template <int kSide>
cudaError_t make_halo_map(Params& params) {
  const Args& args = params.args;
  return make_tensor_map<Bf16, kRowBytes>(
      params.input, args.input.data,
      {{args.in_channels, 1, kBlockK},
       {args.input_size.width, args.input.pixel_stride, kPatch},
       {args.input_size.height, args.input.row_stride, kPatch + kSide - 1},
       {args.samples, args.input.sample_stride, 1}});
}

/// Where a tile's taps begin.
struct Origin {
  int y;    ///< The row that the first tap reads for the patch's first pixel.
  int x;    ///< Its column.
  int tap;  ///< The number of that tap in a row of the weight.
};

/// run_mainloop() for @p kSide by @p kSide taps, which follow one another in the weight.
template <int kSide>
__device__ __forceinline__ bool convolve_tile(Accumulator& acc, const Params& params,
                                              const Tile& tile, const Origin& origin) {
  using Stage = HaloStage<kSide>;
  const int channels = params.args.in_channels;
  const auto load = [&](Stage& stage, int k_tile, std::uint64_t* full) {
    const int channel = k_tile / kSide * kBlockK;
    const int dx = k_tile % kSide;
    tma_load(shared_address(stage.pixels), params.input,
             {channel, origin.x + dx, origin.y, tile.sample}, full);
    for (int dy = 0; dy < kSide; ++dy) {
      const int k = (origin.tap + dy * kSide + dx) * channels + channel;
      tma_load(shared_address(stage.weights[dy]), params.weight, {k, tile.channel}, full);
    }
  };
  const auto multiply = [&](const Stage& stage, int row) {
#pragma unroll
    for (int i = 0; i < kSide * 2 * kMTiles; ++i) {
      const int dy = i / (2 * kMTiles);
      const int k = i / kMTiles % 2 * kWgmmaK<Bf16>;
      const int m = i % kMTiles;
      wgmma<Bf16, kBlockN>(acc[m], descriptor_of(&stage.pixels[row + m * kMTileRows + dy][0][k]),
                           descriptor_of(&stage.weights[dy][0][k]), true);
    }
  };
  return run_mainloop<Stage>(acc, params.args, tile, channels / kBlockK * kSide, load, multiply);
}

}  // namespace workbook::convolution::teaching
