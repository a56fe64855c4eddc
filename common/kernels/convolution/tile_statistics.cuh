/**
 * @file
 * @brief A consumer's share of GroupNorm's statistics. See chapter 17, steps 5 and 7.
 *
 * A shuffle passes through shared memory's crossbar, which the other consumer's `wgmma` keep busy.
 * So there are as few as possible: at each level of the reduction, a lane gives half its states
 * away.
 */
#pragma once

#include <cstdint>

#include "device/fast_math.cuh"
#include "device/named_barrier.cuh"
#include "device/reduce.cuh"
#include "device/welford.cuh"
#include "kernels/convolution/thread_tile.cuh"

namespace workbook::convolution {

/// The lanes of a warp that have the same channels.
inline constexpr int kPixelLanes = kWarpSize / kQuad;

/// Merges each of @p states, which have one count, over those lanes. Quad `q` gets number `q`.
__device__ __forceinline__ WelfordState merge_and_scatter(WelfordState (&states)[kPixelLanes],
                                                          int lane) {
#pragma unroll
  for (int half = kPixelLanes / 2; half > 0; half /= 2) {
    const bool is_upper = (lane & (half * kQuad)) != 0;
    const auto swap = [&](float value) { return __shfl_xor_sync(kAllLanes, value, half * kQuad); };
    const float count = states[0].count;
    const float other_count = swap(count);
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const WelfordState kept = is_upper ? states[i + half] : states[i];
      const WelfordState given = is_upper ? states[i] : states[i + half];
      states[i] =
          merge({count, kept.mean, kept.m2}, {other_count, swap(given.mean), swap(given.m2)});
    }
  }
  return states[0];
}

/// The state of four of a thread's channels, from @p first of @p subtile on, as they are stored.
template <typename T, int kSubtiles>
__device__ __forceinline__ WelfordState thread_state(Accumulator<kSubtiles>& acc,
                                                     const bool (&is_inside)[kThreadPixels],
                                                     int subtile, int first) {
  // Distances from one of the values do not cancel, as in chapter 9. If the first pixel is outside,
  // so are the others.
  float count = 0.0F;
  float pivot = 0.0F;
  float sum = 0.0F;
  float squares = 0.0F;
#pragma unroll
  for (int pixel = 0; pixel < kThreadPixels; ++pixel) {
    const auto values = ThreadTile<T, kSubtiles>::vector_of(acc, pixel, subtile);
    Packed<T> rounded = {};
#pragma unroll
    for (int i = first; i < first + kStatisticsChannels; i += 2) {
      rounded.words[i / 2] = ElementTraits<T>::pack(values[i], values[i + 1]);
    }
    const auto stored = rounded.floats();
    if (!is_inside[pixel]) continue;
    if (pixel == 0) pivot = stored[first];
    count += kStatisticsChannels;
#pragma unroll
    for (int i = first; i < first + kStatisticsChannels; ++i) {
      sum += stored[i] - pivot;
      squares = fmaf(stored[i] - pivot, stored[i] - pivot, squares);
    }
  }
  const float offset = sum * fast_reciprocal(fmaxf(count, 1.0F));
  return {count, pivot + offset, squares - sum * offset};
}

/// Leaves the consumer's state of every four channels in Params::partials. The whole warpgroup
/// calls it, with alternating @p parity.
template <typename T, int kSubtiles>
__device__ __forceinline__ void store_statistics(Accumulator<kSubtiles>& acc,
                                                 const ThreadTile<T, kSubtiles>& own, int parity) {
  constexpr int kSubtileEntries = kSubtileN / kStatisticsChannels;
  constexpr int kVectorEntries = kSubtileEntries / kQuad;
  // With two buffers, one barrier for each tile is enough.
  __shared__ float2 of_warp[2][kConsumerWarps][kSubtiles * kSubtileEntries];  // The mean and m2.
  __shared__ float counts[2][kConsumerWarps];
  const Params& params = own.params;
  bool is_inside[kThreadPixels];
#pragma unroll
  for (int pixel = 0; pixel < kThreadPixels; ++pixel)
    is_inside[pixel] = own.pixels.is_inside(pixel);

  // Each warp reduces its pixels, for four sub-tiles at a time.
#pragma unroll
  for (int first = 0; first < kSubtiles * kVectorEntries; first += kPixelLanes) {
    WelfordState states[kPixelLanes];
#pragma unroll
    for (int i = first; i < min(first + kPixelLanes, kSubtiles * kVectorEntries); ++i) {
      states[i - first] = thread_state<T, kSubtiles>(acc, is_inside, i / kVectorEntries,
                                                     i % kVectorEntries * kStatisticsChannels);
    }
    const WelfordState state = merge_and_scatter(states, own.lane);
    const int index = first + own.lane / kQuad;
    const int vector = index / kVectorEntries * kQuad + own.lane % kQuad;
    if (index < kSubtiles * kVectorEntries) {
      of_warp[parity][own.warp][vector * kVectorEntries + index % kVectorEntries] = {state.mean,
                                                                                     state.m2};
    }
    if (index == 0 && vector == 0) counts[parity][own.warp] = state.count;
  }

  // One thread for each entry merges the consumer's warps.
  const int consumer = own.warp / kWarpgroupWarps;
  NamedBarrier{.id = 2U + consumer, .threads = kWarpgroupSize}.sync();
  const int thread = own.warp % kWarpgroupWarps * kWarpSize + own.lane;
  const int entry = own.tile.subtile * kSubtileEntries + thread;
  const int entries = params.args.out_channels / kStatisticsChannels;
  if (thread >= params.scheduler.subtiles * kSubtileEntries || entry >= entries) return;
  WelfordState total;
#pragma unroll
  for (int i = 0; i < kWarpgroupWarps; ++i) {
    const int warp = consumer * kWarpgroupWarps + i;
    const float2 found = of_warp[parity][warp][thread];
    total = merge(total, {counts[parity][warp], found.x, found.y});
  }
  const std::int64_t row = std::int64_t{own.tile.sample} * entries + entry;
  const std::int64_t patch = row * params.scheduler.patches + own.tile.patch;
  params.partials[patch * kConsumers + consumer] = pack(total);
}

}  // namespace workbook::convolution
