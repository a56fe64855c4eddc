/**
 * @file
 * @brief What a consumer does before and after the convolution's mainloop. See chapter 17, step 7.
 */
#pragma once

#include <cstdint>

#include "device/named_barrier.cuh"
#include "device/packed.cuh"
#include "device/reduce.cuh"
#include "device/welford.cuh"
#include "kernels/activation/functions.cuh"
#include "kernels/convolution/params.cuh"
#include "kernels/gemm/tile_epilogue.cuh"

namespace workbook::convolution {

/**
 * @brief One thread's part of a tile's addends, norm, statistics and stores.
 *
 * As in the GEMM, the permuted weight leaves the thread one vector of adjacent channels in each
 * sub-tile. It has them for kThreadPixels pixels.
 */
template <typename T, int kFewest, int kSubtiles>
class TileEpilogue {
 public:
  static constexpr int kMinSubtiles = kFewest;    ///< The fewest in a tile.
  static constexpr int kMaxSubtiles = kSubtiles;  ///< The most.
  using Acc = Accumulator<kSubtiles>;             ///< The thread's part of a tile.

  /// For @p lane of the block's @p warp.
  __device__ TileEpilogue(const Params& params, const Tile& tile, int warp, int lane)
      : params_(params),
        args_(params.args),
        tile_(tile),
        pixels_(params, tile, warp, lane),
        warp_(warp),
        lane_(lane),
        channel_(tile.subtile * kSubtileN + lane % kQuad * kSize) {}

  /// Sets @p acc to the bias, the embedding and the residual. No register is in use yet, so all the
  /// loads can be in flight at once.
  __device__ __forceinline__ void start(Acc& acc) const {
    Packed<T> residual[kThreadPixels][kSubtiles];
#pragma unroll
    for (int pixel = 0; pixel < kThreadPixels; ++pixel) {
      const T* const source = pixels_.in<T>(args_.residual, pixel) + channel_;
      const bool exists = args_.residual.data != nullptr && pixels_.is_inside(pixel);
#pragma unroll
      for (int subtile = 0; subtile < kSubtiles; ++subtile) {
        residual[pixel][subtile].load_if(exists && has(subtile), source + subtile * kSubtileN);
      }
    }
    // Each quad of lanes loads one sub-tile's addends, and hands them to the others.
    const int own = lane_ / kQuad;
    Floats addend = load(args_.bias, own).floats();
    const Floats embedding = load(args_.embedding, own).floats();
#pragma unroll
    for (int i = 0; i < kSize; ++i) addend[i] += embedding[i];
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      const Floats shared = from_quad(addend, subtile);
#pragma unroll
      for (int pixel = 0; pixel < kThreadPixels; ++pixel) {
        const Floats values = residual[pixel][subtile].floats();
#pragma unroll
        for (int i = 0; i < kSize; ++i) at(acc, pixel, subtile, i) = values[i] + shared[i];
      }
    }
  }

  /// Stores all results of the tile. The whole warpgroup must call it, with alternating @p parity.
  __device__ __forceinline__ void finish(Acc& acc, int parity) const {
    if (args_.output.data != nullptr) store(acc, args_.output, [](float y) { return y; });
    if (args_.norm.output.data != nullptr) {
      store_norm(acc);
    } else if (args_.statistics != nullptr) {
      store_statistics(acc, parity);
    }
  }

 private:
  static constexpr int kSize = kVectorSize<T>;
  static constexpr int kUnits = kSize / kStatisticsChannels;  // Entries of statistics in a vector.
  static_assert(kQuad * kSize == kSubtileN, "A quad stores a sub-tile's row, a vector per lane.");
  using Floats = Vector<float, kSize>;

  /// Channel @p i of the thread's vector.
  __device__ static float& at(Acc& acc, int pixel, int subtile, int i) {
    return acc[pixel / 2][subtile * 2 * kSize + i / 2 * 4 + pixel % 2 * 2 + i % 2];
  }

  __device__ static Floats vector_of(Acc& acc, int pixel, int subtile) {
    Floats values;
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = at(acc, pixel, subtile, i);
    return values;
  }

  __device__ bool is_in_tile(int subtile) const {
    return subtile < kFewest || subtile < params_.scheduler.subtiles;
  }

  /// Whether the tile and the output have the thread's vector of @p subtile.
  __device__ bool has(int subtile) const {
    return is_in_tile(subtile) && channel_ + subtile * kSubtileN < args_.out_channels;
  }

  __device__ Packed<T> load(const PerChannel& operand, int subtile) const {
    Packed<T> packed;
    packed.load_if(operand.data != nullptr && has(subtile),
                   operand.of<T>(tile_.sample) + channel_ + subtile * kSubtileN);
    return packed;
  }

  template <typename Word, int kWords>
  __device__ Vector<Word, kWords> from_quad(const Vector<Word, kWords>& values, int quad) const {
    return gemm::shuffle_from_quad(values, quad, lane_);
  }

  template <typename Activation>
  __device__ __forceinline__ void store(Acc& acc, const Video& video, Activation activate) const {
#pragma unroll
    for (int pixel = 0; pixel < kThreadPixels; ++pixel) {
      T* const target = pixels_.in<T>(video, pixel) + channel_;
      const bool is_inside = pixels_.is_inside(pixel);
#pragma unroll
      for (int subtile = 0; subtile < kSubtiles; ++subtile) {
        if (!is_in_tile(subtile)) break;
        Floats values = vector_of(acc, pixel, subtile);
#pragma unroll
        for (float& y : values.values) y = activate(y);
        store_vector_if(is_inside && has(subtile), target + subtile * kSubtileN,
                        from_floats<T>(values));
      }
    }
  }

  /// A quad has all channels of its pixels. Those beyond the output are zeros.
  __device__ __forceinline__ void store_norm(Acc& acc) const {
    const PixelNorm& norm = args_.norm;
#pragma unroll
    for (int pixel = 0; pixel < kThreadPixels; ++pixel) {
      float sum = 0.0F;
#pragma unroll
      for (int subtile = 0; subtile < kSubtiles; ++subtile) {
        if (!is_in_tile(subtile)) break;
        for (const float y : vector_of(acc, pixel, subtile).values) sum = fmaf(y, y, sum);
      }
      sum += __shfl_xor_sync(kAllLanes, sum, 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      const float inverse = rsqrtf(fmaf(sum, params_.inverse_channels, params_.norm_epsilon));
      const float factor = inverse > params_.max_factor ? params_.max_factor : inverse;
#pragma unroll
      for (int i = 0; i < kSubtiles * kSize; ++i) at(acc, pixel, i / kSize, i % kSize) *= factor;
    }

    // Each quad loads one sub-tile's operands, as in start().
    const int own = lane_ / kQuad;
    const Floats weight = load(norm.weight, own).floats();
    const Floats scale = load(norm.scale, own).floats();
    const Floats shift = load(norm.shift, own).floats();
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float own_gain = (norm.weight.data != nullptr ? weight[i] : 1.0F) * (1.0F + scale[i]);
#pragma unroll
      for (int subtile = 0; subtile < kSubtiles; ++subtile) {
        const auto operands = from_quad(Vector<float, 2>{own_gain, shift[i]}, subtile);
#pragma unroll
        for (int pixel = 0; pixel < kThreadPixels; ++pixel) {
          float& y = at(acc, pixel, subtile, i);
          y = fmaf(y, operands[0], operands[1]);
        }
      }
    }
    store(acc, norm.output, [](float y) { return FastMath::silu(y); });
  }

  /// Leaves the consumer's Welford state of every four channels in Params::partials.
  __device__ __forceinline__ void store_statistics(Acc& acc, int parity) const {
    constexpr int kTileUnits = kSubtiles * kQuad * kUnits;
    // With two buffers, one barrier for each tile is enough.
    __shared__ float2 of_warp[2][kConsumerWarps][kTileUnits];  // The mean and m2.
    __shared__ float counts[2][kConsumerWarps];

    // A pixel counts once in each lane of its quad, and that is the number of channels in an entry.
    bool is_inside[kThreadPixels];
    int values = 0;
#pragma unroll
    for (int pixel = 0; pixel < kThreadPixels; ++pixel) {
      is_inside[pixel] = pixels_.is_inside(pixel);
      values += __popc(__ballot_sync(kAllLanes, is_inside[pixel]));
    }
    const float inverse_count = fast_reciprocal(static_cast<float>(max(values, 1)));
    if (lane_ == 0) counts[parity][warp_] = static_cast<float>(values);

#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      if (!is_in_tile(subtile)) break;
      // Distances from one of the warp's values do not cancel, as in chapter 9.
      float pivots[kUnits];
      float sums[kUnits] = {};
      float squares[kUnits] = {};
#pragma unroll
      for (int pixel = 0; pixel < kThreadPixels; ++pixel) {
        const Floats y = rounded(vector_of(acc, pixel, subtile));
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          const int unit = i / kStatisticsChannels;
          if (pixel == 0 && i % kStatisticsChannels == 0) {
            pivots[unit] = __shfl_sync(kAllLanes, y[i], lane_ % kQuad);
          }
          const float distance = is_inside[pixel] ? y[i] - pivots[unit] : 0.0F;
          sums[unit] += distance;
          squares[unit] = fmaf(distance, distance, squares[unit]);
        }
      }
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) {
#pragma unroll
        for (int distance = kQuad; distance < kWarpSize; distance *= 2) {
          sums[unit] += __shfl_xor_sync(kAllLanes, sums[unit], distance);
          squares[unit] += __shfl_xor_sync(kAllLanes, squares[unit], distance);
        }
        const float offset = sums[unit] * inverse_count;
        if (lane_ < kQuad) {
          of_warp[parity][warp_][(subtile * kQuad + lane_) * kUnits + unit] = {
              pivots[unit] + offset, squares[unit] - sums[unit] * offset};
        }
      }
    }

    // One thread for each entry merges the consumer's warps.
    const int consumer = warp_ / kWarpgroupWarps;
    NamedBarrier{.id = 2U + consumer, .threads = kWarpgroupSize}.sync();
    const int unit = warp_ % kWarpgroupWarps * kWarpSize + lane_;
    const int entry = tile_.subtile * kQuad * kUnits + unit;
    const int entries = args_.out_channels / kStatisticsChannels;
    if (unit >= params_.scheduler.subtiles * kQuad * kUnits || entry >= entries) return;
    WelfordState total;
#pragma unroll
    for (int i = 0; i < kWarpgroupWarps; ++i) {
      const float count = counts[parity][consumer * kWarpgroupWarps + i];
      const float2 found = of_warp[parity][consumer * kWarpgroupWarps + i][unit];
      if (count > 0.0F) total = merge(total, {count, found.x, found.y});
    }
    const std::int64_t row = std::int64_t{tile_.sample} * entries + entry;
    const std::int64_t patch = row * params_.scheduler.patches.value() + tile_.patch;
    params_.partials[patch * kConsumers + consumer] = pack(total);
  }

  /// What @p values are once they have been stored.
  __device__ static Floats rounded(const Floats& values) {
    Packed<T> packed;
#pragma unroll
    for (int i = 0; i < kSize; i += 2) {
      packed.words[i / 2] = ElementTraits<T>::pack(values[i], values[i + 1]);
    }
    return packed.floats();
  }

  const Params& params_;
  const Args& args_;
  const Tile& tile_;
  ThreadPixels pixels_;
  int warp_;
  int lane_;
  int channel_;  // The first of the thread's vector in the tile's first sub-tile.
};

}  // namespace workbook::convolution
