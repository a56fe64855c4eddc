/**
 * @file
 * @brief Convolution, step 5: the epilogue adds the residual, and measures what it stores.
 *
 * In a resnet, an add and a GroupNorm follow the convolution, and each reads its whole result
 * again. Here the add and the norm's first pass happen while the tile is still in registers.
 */
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "device/named_barrier.cuh"
#include "device/predicated.cuh"
#include "device/reduce.cuh"
#include "device/welford.cuh"
#include "kernels/convolution/statistics.cuh"
#include "operators/convolution.h"
#include "teaching/convolution/halo.cuh"

namespace workbook::convolution {
namespace {

using namespace teaching;

constexpr int kSide = 3;
constexpr int kTileEntries = kBlockN / kStatisticsChannels;

/// Adds the time vector and the residual to @p acc.
__device__ __forceinline__ void add_operands(Accumulator& acc, const Args& args, const Tile& tile) {
  // TODO: Add `args.embedding` and `args.residual`, either of which may be absent. Nothing may be
  // read for a `Place` that is not inside.
  // About 14 lines.
}

/// The state of four channels over this warp's pixels. The thread has two of those channels, in
/// `acc[m][first]` to `acc[m][first + 3]` for each `m`. The whole warp calls it.
__device__ __forceinline__ WelfordState warp_state(const Accumulator& acc, const Args& args,
                                                   const Tile& tile, int first) {
  WelfordState state;
  // TODO: Merge the values into `state` as they are stored: rounded, and only those inside. Lanes
  // 0 and 2 must end with the states of their four channels over all the warp's pixels.
  // About 11 lines.
  return state;
}

/// Leaves the tile's state of every four channels in the workspace, for merge_statistics().
__device__ __forceinline__ void store_partials(const Accumulator& acc, const Args& args,
                                               const Tile& tile) {
  __shared__ float4 of_warp[kConsumerWarps][kTileEntries];
  const int thread = static_cast<int>(threadIdx.x);
  const int lane = thread % kWarpSize;
#pragma unroll
  for (int first = 0; first < kAccSize; first += 4) {
    const WelfordState state = warp_state(acc, args, tile, first);
    if (lane == 0 || lane == 2) of_warp[thread / kWarpSize][first / 2 + lane / 2] = pack(state);
  }
  NamedBarrier{.id = 1, .threads = kConsumerWarps * kWarpSize}.sync();

  const int entries = args.out_channels / kStatisticsChannels;
  const int entry = tile.channel / kStatisticsChannels + thread;
  if (thread >= kTileEntries || entry >= entries) return;
  WelfordState total;
  for (const auto& states : of_warp) total = merge(total, unpack(states[thread]));
  const std::int64_t patches = gridDim.x / ceil_div(args.out_channels, kBlockN);
  static_cast<float4*>(args.workspace)[(tile.sample * entries + entry) * patches + tile.patch] =
      pack(total);
}

__global__ void __launch_bounds__(kThreads, 1) fused_kernel(const __grid_constant__ Params params) {
  const Args& args = params.args;
  const Tile tile(params);
  Accumulator acc;
  if (!convolve_tile<kSide>(acc, params, tile, {tile.y - 1, tile.x - 1, 0})) return;
  add_operands(acc, args, tile);
  store_tile(acc, args, tile, args.output);
  if (args.statistics != nullptr) store_partials(acc, args, tile);
}

}  // namespace

cudaError_t launch(const Args& args, cudaStream_t stream) {
  if (args.is_empty()) return cudaSuccess;
  Params params{.args = args, .phases = 1};
  if (const cudaError_t status = make_halo_map<kSide>(params)) return status;
  const cudaError_t status =
      launch_tiles<HaloStage<kSide>>(fused_kernel, params, args.weight.data, kSide * kSide, stream);
  if (status != cudaSuccess || args.statistics == nullptr) return status;
  return merge_statistics(args, count_patches(args), stream);
}

}  // namespace workbook::convolution
