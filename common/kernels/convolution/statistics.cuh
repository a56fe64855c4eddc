/**
 * @file
 * @brief GroupNorm's statistics of a convolution's output. Chapter 17, step 5 builds them by hand.
 *
 * Each consumer leaves a Welford state for every four channels of its pixels, and a second kernel
 * merges those. Both work in a fixed order, so the result has the same bits in every run.
 */
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "device/launch.cuh"
#include "device/welford.cuh"
#include "operators/convolution.h"

namespace workbook::convolution {

/// The argument of merge_kernel().
struct Merging {
  const float4* partials;  ///< `[entries, count]`
  int count;               ///< Partial results of each entry.
  float4* statistics;      ///< `[entries]`
};

/// A block merges the partial results of one entry.
template <int kMergeThreads>
__global__ void __launch_bounds__(kMergeThreads) merge_kernel(const Merging merging) {
  const float4* const own = merging.partials + std::int64_t{blockIdx.x} * merging.count;
  pdl_wait();
  WelfordState total;
#pragma unroll 8
  for (int i = static_cast<int>(threadIdx.x); i < merging.count; i += kMergeThreads) {
    total = merge(total, unpack(own[i]));
  }
  total = block_welford(total);
  if (threadIdx.x == 0) merging.statistics[blockIdx.x] = pack(total);
}

/// Where the workspace of @p args has the partial results.
inline float4* partials_of(const Args& args) {
  return reinterpret_cast<float4*>(static_cast<char*>(args.workspace) +
                                   weight_workspace_bytes(args));
}

/// Enqueues the merging of @p count partial results for each entry of Args::statistics.
static inline cudaError_t merge_statistics(const Args& args, int count, cudaStream_t stream) {
  constexpr int kMergeThreads = 256;
  const std::int64_t entries = std::int64_t{args.samples} * args.out_channels / kStatisticsChannels;
  return launch_pdl(merge_kernel<kMergeThreads>, entries, kMergeThreads, stream,
                    Merging{partials_of(args), count, args.statistics});
}

}  // namespace workbook::convolution
