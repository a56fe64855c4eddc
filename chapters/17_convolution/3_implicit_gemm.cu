/**
 * @file
 * @brief Convolution, step 3: an implicit GEMM, whose k-tiles TMA cuts straight from the image.
 *
 * Step 2's matrix is never built. The 256 rows that one tap contributes to it are a box of the
 * image, shifted by that tap. Still slow: every pixel travels from L2 nine times.
 */
#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "operators/convolution.h"
#include "teaching/convolution/block.cuh"

namespace workbook::convolution {
namespace {

using namespace teaching;

constexpr int kTaps = 9;

/// One tap of kBlockK input channels.
struct Stage {
  Bf16 pixels[kPatch][kPatch][kBlockK];
  Bf16 weights[kBlockN][kBlockK];
};

/// Describes the input to TMA, in boxes that are a Stage::pixels.
cudaError_t make_input_map(CUtensorMap& map, const Args& args) {
  // TODO: The map has four axes: channel, x, y and sample. Whatever a box covers beyond an edge
  // of its image must arrive as zeros. Its rows have `kRowBytes`.
  // About 5 lines.
  return cudaErrorNotYetImplemented;
}

/// Starts the copies that fill @p stage with k-tile number @p k_tile. They count on @p full.
__device__ void load(Stage& stage, const Params& params, const Tile& tile, int k_tile,
                     std::uint64_t* full) {
  // TODO: Together, the k-tiles must cover each tap of each `kBlockK` input channels once, in any
  // order. The weight's map has the axes `tap * in_channels + channel` and output channel.
  // About 6 lines.
}

/// Issues the products of @p stage for the consumer whose pixels start at @p row of the patch.
__device__ __forceinline__ void multiply(Accumulator& acc, const Stage& stage, int row) {
#pragma unroll
  for (int k = 0; k < kBlockK; k += kWgmmaK<Bf16>) {
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      wgmma<Bf16, kBlockN>(acc[m], descriptor_of(&stage.pixels[row + m * kMTileRows][0][k]),
                           descriptor_of(&stage.weights[0][k]), true);
    }
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    implicit_gemm_kernel(const __grid_constant__ Params params) {
  const Args& args = params.args;
  const Tile tile(params);
  Accumulator acc;
  const bool is_consumer = run_mainloop<Stage>(
      acc, args, tile, args.in_channels / kBlockK * kTaps,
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
  if (const cudaError_t status = make_input_map(params.input, args)) return status;
  return launch_tiles<Stage>(implicit_gemm_kernel, params, args.weight.data, kTaps, stream);
}

}  // namespace workbook::convolution
