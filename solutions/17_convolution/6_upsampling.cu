/**
 * @file
 * @brief Convolution, step 6: nearest upsampling, folded into the weights.
 *
 * After doubling, the nine taps of an output see only 2x2 different pixels of the small image.
 * Which taps meet which pixel depends on the output's phase: whether its row and its column are
 * even or odd. So four 2x2 convolutions of the small image give the result, with 4/9 of the
 * products.
 */
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "operators/convolution.h"
#include "teaching/convolution/halo.cuh"

namespace workbook::convolution {
namespace {

using namespace teaching;

constexpr int kSide = 2;
constexpr int kPhases = 4;  // Phase `2 * (y % 2) + x % 2` has the output at row y and column x.
constexpr int kFoldedTaps = kPhases * kSide * kSide;
constexpr int kFoldThreads = 256;

/// Writes the workspace as `[out_channels, kPhases, kSide, kSide, in_channels]`.
__global__ void __launch_bounds__(kFoldThreads) fold_kernel(const Args args) {
  // EXERCISE: The grid has at least a thread for each pair of an output and an input channel. Each
  // EXERCISE: folded tap is the sum of the taps that read its pixel, added in fp32 and rounded once.
  const std::int64_t channels = args.in_channels;
  const std::int64_t out = global_thread_index() / channels;
  const std::int64_t in = global_thread_index() % channels;
  if (out >= args.out_channels) return;
  const Bf16* const taps = static_cast<const Bf16*>(args.weight.data) + out * 9 * channels + in;
  Bf16* const folded = static_cast<Bf16*>(args.workspace) + out * kFoldedTaps * channels + in;
#pragma unroll
  for (int phase = 0; phase < kPhases; ++phase) {
    float sums[kSide][kSide] = {};
#pragma unroll
    for (int tap = 0; tap < 9; ++tap) {
      // An even output has its taps 1 and 2 on one pixel, and an odd one its taps 0 and 1.
      sums[tap / 3 > phase / 2][tap % 3 > phase % 2] += to_float(taps[tap * channels]);
    }
#pragma unroll
    for (int i = 0; i < kSide * kSide; ++i) {
      folded[(phase * kSide * kSide + i) * channels] = from_float<Bf16>(sums[i / 2][i % 2]);
    }
  }
  // END EXERCISE
}

/// A block computes one phase of the outputs that a patch of the input becomes.
__global__ void __launch_bounds__(kThreads, 1) phase_kernel(const __grid_constant__ Params params) {
  const Args& args = params.args;
  const Tile tile(params);
  // EXERCISE: Convolve the tile with its phase's folded taps, and store it. The functions of
  // EXERCISE: teaching/convolution/ do both, given the right `Origin` and the right view of the output.
  const int odd_y = tile.phase / 2;
  const int odd_x = tile.phase % 2;
  const Origin origin{tile.y - 1 + odd_y, tile.x - 1 + odd_x, tile.phase * kSide * kSide};
  Accumulator acc;
  if (!convolve_tile<kSide>(acc, params, tile, origin)) return;
  Video output = args.output;
  output.data = output.at<Bf16>(0, 0, odd_y, odd_x);
  output.row_stride *= 2;
  output.pixel_stride *= 2;
  store_tile(acc, args, tile, output);
  // END EXERCISE
}

}  // namespace

cudaError_t launch(const Args& args, cudaStream_t stream) {
  if (args.is_empty()) return cudaSuccess;
  Params params{.args = args, .phases = kPhases};
  if (const cudaError_t status = make_halo_map<kSide>(params)) return status;
  const std::int64_t pairs = std::int64_t{args.out_channels} * args.in_channels;
  fold_kernel<<<static_cast<unsigned>(ceil_div(pairs, kFoldThreads)), kFoldThreads, 0, stream>>>(
      args);
  return launch_tiles<HaloStage<kSide>>(phase_kernel, params, args.workspace, kFoldedTaps, stream);
}

}  // namespace workbook::convolution
