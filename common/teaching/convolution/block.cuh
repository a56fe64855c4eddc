/**
 * @file
 * @brief What steps 3 to 6 of chapter 17 share: the tile, the roles of the warps, and the stores.
 *
 * A block computes one tile, as in chapter 11, step 8: a producer fills the stages, and two
 * consumer warpgroups run the GEMM's mainloop on them.
 */
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "device/elements.cuh"
#include "device/grid.cuh"
#include "device/hopper/pipeline.cuh"
#include "device/hopper/tensor_map.cuh"
#include "device/hopper/tma.cuh"
#include "device/registers.cuh"
#include "kernels/gemm/mainloop.cuh"
#include "operators/convolution.h"

namespace workbook::convolution::teaching {

using Bf16 = __nv_bfloat16;  ///< The type of every tensor.

inline constexpr int kPatch = 16;    ///< A tile has a square patch of pixels with this side,
inline constexpr int kBlockN = 128;  ///< and so many output channels.
inline constexpr int kBlockK = 32;   ///< Input channels in a k-tile.
inline constexpr int kRowBytes = kBlockK * sizeof(Bf16);  ///< Their size, and that of the swizzle.
inline constexpr int kConsumerWarps = 8;                  ///< One more warpgroup is the producer.
inline constexpr int kThreads = kConsumerWarps * kWarpSize + kWarpgroupSize;  ///< In a block.
inline constexpr int kMTiles = 2;  ///< The `wgmma` that cover a consumer's pixels.
inline constexpr int kMTileRows = kWgmmaM / kPatch;  ///< The rows of the patch in each of them.
inline constexpr int kAccSize = kBlockN / 2;         ///< A thread's elements of each of them.

/// A consumer thread's part of a tile.
using Accumulator = float[kMTiles][kAccSize];

/// What the host hands to a kernel.
struct Params {
  CUtensorMap input;   ///< With the axes channel, x, y and sample.
  CUtensorMap weight;  ///< A matrix with a row for each output channel, in boxes of kBlockN rows.
  Args args;           ///< The caller's.
  int phases;  ///< Tiles for each patch and kBlockN channels: 4 with upsampling, and else 1.
};

/// This block's tile. Its patch counts the pixels of the input.
struct Tile {
  /// Reads it from the block's index.
  __device__ explicit Tile(const Params& params) {
    const auto n_tiles = static_cast<int>(ceil_div(params.args.out_channels, kBlockN));
    const auto columns = static_cast<int>(ceil_div(params.args.input_size.width, kPatch));
    const auto index = static_cast<int>(blockIdx.x);
    channel = index % n_tiles * kBlockN;
    phase = index / n_tiles % params.phases;
    patch = index / n_tiles / params.phases;
    x = patch % columns * kPatch;
    y = patch / columns * kPatch;
    sample = static_cast<int>(blockIdx.y);
  }

  int channel;  ///< The first output channel.
  int phase;    ///< Below Params::phases.
  int patch;    ///< The patch's number in its sample.
  int x;        ///< The patch's first column.
  int y;        ///< Its first row.
  int sample;   ///< In the batch.
};

/// Where `acc[m][i]` of a consumer thread belongs.
struct Place {
  /// In @p tile.
  __device__ Place(const Tile& tile, int m, int i) {
    const int warp = static_cast<int>(threadIdx.x) / kWarpSize;
    const int lane = static_cast<int>(threadIdx.x) % kWarpSize;
    y = tile.y + (warp / kWarpgroupWarps * kMTiles + m) * kMTileRows + warp % kWarpgroupWarps;
    x = tile.x + lane / 4 + i / 2 % 2 * 8;
    channel = tile.channel + i / 4 * 8 + lane % 4 * 2 + i % 2;
    first_of_32_ = tile.channel + i / 16 * 32;
  }

  /// Whether it exists. A tile may overhang the image, and the channels.
  __device__ bool is_inside(const Args& args) const {
    return y < args.input_size.height && x < args.input_size.width &&
           first_of_32_ < args.out_channels;
  }

  int y;        ///< The pixel's row.
  int x;        ///< Its column.
  int channel;  ///< The output channel.

 private:
  int first_of_32_;  // Channels exist in multiples of 32, so a thread needs only four such tests.
};

/// As many stages of type @p Stage as fit, and their barriers.
template <typename Stage>
struct SharedStorage {
  static constexpr int kStages = 212 * 1024 / int{sizeof(Stage)};  ///< How many.

  Stage stages[kStages];       ///< Each is aligned for the swizzle.
  Pipeline<kStages> pipeline;  ///< Their barriers.
};

/// The descriptor of the rows of kRowBytes that start at @p first.
__device__ inline std::uint64_t descriptor_of(const Bf16* first) {
  return make_smem_descriptor<kRowBytes>(shared_address(first));
}

/**
 * @brief Sets @p acc to the bias plus the products of so many @p k_tiles. All threads call it.
 * @param load `load(stage, k_tile, full)` starts the copies that fill a Stage.
 * @param multiply `multiply(stage, row)` issues its `wgmma` for the consumer that starts at this
 *        row of the patch.
 * @return Whether the thread is a consumer. If not, it has no more to do.
 */
template <typename Stage, typename Load, typename Multiply>
__device__ __forceinline__ bool run_mainloop(Accumulator& acc, const Args& args, const Tile& tile,
                                             int k_tiles, const Load& load,
                                             const Multiply& multiply) {
  constexpr int kStages = SharedStorage<Stage>::kStages;
  extern __shared__ __align__(kSwizzleAtomBytes) unsigned char memory[];
  auto& smem = *reinterpret_cast<SharedStorage<Stage>*>(memory);
  const int warp = uniform(static_cast<int>(threadIdx.x) / kWarpSize);
  if (threadIdx.x < kStages) smem.pipeline.init(threadIdx.x, kConsumerWarps);
  __syncthreads();

  if (warp >= kConsumerWarps) {
    warpgroup_reg_dealloc<gemm::kProducerRegisters>();
    if (warp > kConsumerWarps || !elect_one()) return false;
    PipelineProducer producer = smem.pipeline.producer();
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      const int stage = producer.acquire();
      load(smem.stages[stage], k_tile, producer.expect_tx(stage, sizeof(Stage)));
    }
    return false;
  }
  warpgroup_reg_alloc<gemm::kConsumerRegisters>();
#pragma unroll
  for (int i = 0; i < kAccSize; ++i) {
    const int channel = min(Place(tile, 0, i).channel, args.out_channels - 1);
    acc[0][i] = acc[1][i] = to_float(args.bias.of<Bf16>(tile.sample)[channel]);
  }
  gemm::BasicMainloop mainloop(smem.pipeline.consumer(static_cast<int>(threadIdx.x) % kWarpSize));
  const int row = warp / kWarpgroupWarps * kMTiles * kMTileRows;
  for (auto& part : acc) fence_operand(part);
  mainloop.run(k_tiles, [&](int stage) { multiply(smem.stages[stage], row); });
  mainloop.drain();
  for (auto& part : acc) fence_operand(part);
  return true;
}

/// Rounds @p acc, and stores it to @p output, which has the height and width of the input.
__device__ inline void store_tile(const Accumulator& acc, const Args& args, const Tile& tile,
                                  const Video& output) {
#pragma unroll
  for (int m = 0; m < kMTiles; ++m) {
#pragma unroll
    for (int i = 0; i < kAccSize; i += 2) {
      // As an offset from one of two addresses, so that the others need no registers.
      const Place first(tile, m, i % 4);
      Bf16* const target = output.at<Bf16>(tile.sample, 0, first.y, first.x) + first.channel +
                           std::int64_t{i / 4} * 8;
      const std::uint32_t pair = ElementTraits<Bf16>::pack(acc[m][i], acc[m][i + 1]);
      if (Place(tile, m, i).is_inside(args)) *reinterpret_cast<std::uint32_t*>(target) = pair;
    }
  }
}

/// The patches that cover one image.
inline int count_patches(const Args& args) {
  return static_cast<int>(ceil_div(args.input_size.height, kPatch) *
                          ceil_div(args.input_size.width, kPatch));
}

/// Makes the map of a @p weight of so many @p taps, and launches a block for each tile.
template <typename Stage>
cudaError_t launch_tiles(void (*kernel)(Params), Params& params, const void* weight, int taps,
                         cudaStream_t stream) {
  const Args& args = params.args;
  const std::int64_t k = std::int64_t{taps} * args.in_channels;
  cudaError_t status = make_tensor_map<Bf16, kRowBytes>(
      params.weight, weight, {{k, 1, kBlockK}, {args.out_channels, k, kBlockN}});
  if (status != cudaSuccess) return status;
  constexpr int kBytes = sizeof(SharedStorage<Stage>);
  status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  if (status != cudaSuccess) return status;
  const auto n_tiles = static_cast<int>(ceil_div(args.out_channels, kBlockN));
  const dim3 blocks(n_tiles * params.phases * count_patches(args), args.samples);
  kernel<<<blocks, kThreads, kBytes, stream>>>(params);
  return cudaGetLastError();
}

}  // namespace workbook::convolution::teaching
