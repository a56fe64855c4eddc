/**
 * @file
 * @brief The shape of the tiled GEMM's blocks and stages, and what the host works out for them.
 *
 * Chapter 11, step 11 and chapter 15, step 7 share it.
 */
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "device/hopper/pipeline.cuh"
#include "device/hopper/swizzle.cuh"
#include "device/hopper/wgmma.cuh"
#include "device/launch.cuh"
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/segments.cuh"
#include "kernels/gemm/tile_scheduler.cuh"
#include "operators/gemm.h"

namespace workbook::gemm {

inline constexpr int kClusterBlocks = 2;  ///< They share the weight's boxes.
inline constexpr int kConsumers = 2;      ///< Warpgroups. One more is the producer.
inline constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;  ///< The block's first warps.
inline constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;   ///< In a block.
/// A block starts with 168 registers for each thread, and 24 + 240 + 240 is 3 * 168.
inline constexpr int kProducerRegisters = 24;
inline constexpr int kConsumerRegisters = 240;  ///< See kProducerRegisters.

inline constexpr int kBlockM = kConsumers * kWgmmaM;      ///< A block's rows of a tile.
inline constexpr int kWarpM = kWgmmaM / kWarpgroupWarps;  ///< A consumer warp's.
/// K of a k-tile, whose rows thus have kSwizzleBytes in any type.
template <typename T>
inline constexpr int kBlockK = kSwizzleAtomWidth<T>;
/// A consumer thread's elements of the widest tile.
inline constexpr int kAccSize = kWgmmaM * kMaxBoxes * kSubtileN / kWarpgroupSize;
static_assert(kClusterBlocks * kBlockM == kClusterM);

/// A stage holds one k-tile: so many bytes of the block's input, and then the weight's boxes.
inline constexpr int kInputBytes = kBlockM * kSwizzleBytes;
inline constexpr int kBoxBytes = kSubtileN * kSwizzleBytes;  ///< One of those boxes.
inline constexpr int kMaxStages = 8;                         ///< Narrow tiles have this many.
inline constexpr int kPipelineBytes = 224 * 1024;            ///< For all stages together.

/// The barriers of the stages.
using MainloopPipeline = Pipeline<kMaxStages, kClusterBlocks>;

/// The two operands of a segment of K.
struct SegmentMaps {
  CUtensorMap input;   ///< In boxes of kBlockM rows.
  CUtensorMap weight;  ///< In boxes of kSubtileN rows, which it permutes for TileEpilogue.
};

/// What the host has worked out for the kernel.
struct Params {
  SegmentMaps maps[kSegments];     ///< Those of the segments that are not empty.
  int segment_k_tiles[kSegments];  ///< Their lengths.
  int segments;                    ///< Their number.
  Args args;                       ///< The caller's.
  TileScheduler scheduler;         ///< Which cluster computes which tile.
  Divisor gate_span{1};            ///< Gate::span.
  int k_tiles;                     ///< Of the mainloop, in which the consumers are staggered.
  int stages;                      ///< As many as fit.
  int stage_bytes;                 ///< For the widest tile of #scheduler.
  int lag;  ///< K-tiles that the second consumer leaves until the first has ended its tile, or 0.
};

/**
 * @brief Chooses the tiles and the stages for operands of type @p T, and launches @p kernel.
 * @param params A Params or a class derived from it, which already has its segments, its `k_tiles`
 *        and its `args`.
 */
template <typename T, typename KernelParams>
cudaError_t launch_tiles(void (*kernel)(KernelParams), KernelParams& params, cudaStream_t stream) {
  int multiprocessors = 0;
  if (const cudaError_t status = count_multiprocessors(multiprocessors)) return status;
  const Args& args = params.args;
  const int boxes_per_subtile = weight_rows_per_column(args.epilogue);
  params.scheduler = choose_scheduler<T>(args.rows, args.columns, args.depth, boxes_per_subtile,
                                         multiprocessors / kClusterBlocks);
  params.gate_span = Divisor(args.gate.span);
  params.stage_bytes = kInputBytes + params.scheduler.tile_subtiles * boxes_per_subtile * kBoxBytes;
  params.stages = std::min(kPipelineBytes / params.stage_bytes, kMaxStages);
  // With fewer k-tiles, the first consumer could end two tiles before the second has waited once.
  params.lag = params.k_tiles > params.stages ? params.stages - 1 : 0;

  constexpr int kSharedBytes = kPipelineBytes + kSwizzleAtomBytes;  // Room to align the stages.
  const cudaError_t status = allow_shared_bytes(kernel, kSharedBytes);
  if (status != cudaSuccess) return status;
  return launch_pdl(kernel, std::int64_t{params.scheduler.clusters} * kClusterBlocks, kThreads,
                    stream, params, kClusterBlocks, kSharedBytes);
}

}  // namespace workbook::gemm
