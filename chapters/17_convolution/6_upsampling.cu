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
  // TODO: The grid has at least a thread for each pair of an output and an input channel. Each
  // folded tap is the sum of the taps that read its pixel, added in fp32 and rounded once.
  // About 15 lines.
}

/// A block computes one phase of the outputs that a patch of the input becomes.
__global__ void __launch_bounds__(kThreads, 1) phase_kernel(const __grid_constant__ Params params) {
  const Args& args = params.args;
  const Tile tile(params);
  // TODO: Convolve the tile with its phase's folded taps, and store it. The functions of
  // teaching/convolution/ do both, given the right `Origin` and the right view of the output.
  // About 10 lines.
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
