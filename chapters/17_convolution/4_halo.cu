/**
 * @file
 * @brief Convolution, step 4: one box with a halo serves three taps.
 *
 * The boxes of three taps that lie one above the other differ by a row each. So a box with two more
 * rows holds them all, and each tap's descriptor starts one row of pixels further on.
 */
#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "operators/convolution.h"
#include "teaching/convolution/block.cuh"

namespace workbook::convolution {
namespace {

using namespace teaching;

constexpr int kSide = 3;  // Of the kernel.
constexpr int kBoxRows = kPatch + kSide - 1;

/// One column of taps, for kBlockK input channels.
struct Stage {
  Bf16 pixels[kBoxRows][kPatch][kBlockK];
  Bf16 weights[kSide][kBlockN][kBlockK];
};

/// Starts the copies that fill @p stage with k-tile number @p k_tile. They count on @p full.
__device__ void load(Stage& stage, const Params& params, const Tile& tile, int k_tile,
                     std::uint64_t* full) {
  // TODO: Together, the k-tiles must cover each column of taps of each `kBlockK` input channels
  // once. A box of the input is a whole `pixels`, and one of the weight is one tap.
  // About 8 lines.
}

/// Issues the products of @p stage for the consumer whose pixels start at @p row of the patch.
__device__ __forceinline__ void multiply(Accumulator& acc, const Stage& stage, int row) {
  // TODO: Add all three taps. `acc[m]` has the `kMTileRows` rows of the patch that start at
  // `row + m * kMTileRows`. The mainloop does the fence, the commit and the wait.
  // About 8 lines.
}

__global__ void __launch_bounds__(kThreads, 1) halo_kernel(const __grid_constant__ Params params) {
  const Args& args = params.args;
  const Tile tile(params);
  Accumulator acc;
  const bool is_consumer = run_mainloop<Stage>(
      acc, args, tile, args.in_channels / kBlockK * kSide,
      [&](Stage& stage, int k_tile, std::uint64_t* full) {
        load(stage, params, tile, k_tile, full);
      },
      [&](const Stage& stage, int row) { multiply(acc, stage, row); });
  if (is_consumer) store_tile(acc, args, tile, args.output);
}

}  // namespace

cudaError_t launch(const Args& args, cudaStream_t stream) {
  if (args.is_empty()) return cudaSuccess;
  Params params{.args = args, .phases = 1};
  const cudaError_t status =
      make_tensor_map<Bf16, kRowBytes>(params.input, args.input.data,
                                       {{args.in_channels, 1, kBlockK},
                                        {args.input_size.width, args.input.pixel_stride, kPatch},
                                        {args.input_size.height, args.input.row_stride, kBoxRows},
                                        {args.samples, args.input.sample_stride, 1}});
  if (status != cudaSuccess) return status;
  return launch_tiles<Stage>(halo_kernel, params, args.weight.data, kSide * kSide, stream);
}

}  // namespace workbook::convolution
