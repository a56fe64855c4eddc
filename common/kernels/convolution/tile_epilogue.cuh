/**
 * @file
 * @brief What a consumer does before and after the convolution's mainloop. See chapter 17, step 7.
 */
#pragma once

#include "device/packed.cuh"
#include "device/reduce.cuh"
#include "device/registers.cuh"
#include "kernels/activation/functions.cuh"
#include "kernels/convolution/thread_tile.cuh"
#include "kernels/convolution/tile_statistics.cuh"

namespace workbook::convolution {

/// One thread's part of the addends, the norm and the stores of a tile of so many sub-tiles.
template <typename T, int kFewest, int kSubtiles>
class TileEpilogue {
 public:
  static constexpr int kMinSubtiles = kFewest;    ///< The fewest in a tile.
  static constexpr int kMaxSubtiles = kSubtiles;  ///< The most.
  using Own = ThreadTile<T, kSubtiles>;           ///< Where the thread's values belong.
  using Acc = Accumulator<kSubtiles>;             ///< Those values.

  /// Starts to load the addends, which arrive during the mainloop. The widest tiles leave no
  /// registers for them, so there they become the first value of @p acc.
  __device__ __forceinline__ void start(Acc& acc, const Own& own) {
    const Args& args = own.params.args;
    bias_ = own.load_by_quads(args.bias);
    embedding_ = own.load_by_quads(args.embedding);
#pragma unroll
    for (int pixel = 0; pixel < kThreadPixels; ++pixel) {
      const T* const source = own.pixels.template in<T>(args.residual, pixel) + own.channel;
      const bool exists = args.residual.data != nullptr && own.pixels.is_inside(pixel);
#pragma unroll
      for (int subtile = 0; subtile < kSubtiles; ++subtile) {
        residual_[pixel][subtile].load_if(exists && own.has(subtile), source + subtile * kSubtileN);
      }
    }
    if constexpr (kAddsFirst) add(acc, own);
  }

  /// Stores all results of the tile. The whole warpgroup must call it, with alternating @p parity.
  __device__ __forceinline__ void finish(Acc& acc, const Own& own, int parity) const {
    if constexpr (!kAddsFirst) add(acc, own);
    if (own.params.args.norm.is_on) normalise(acc, own);
    // The norm needs every register, so the addresses are worked out only now.
    store(acc, {own.params, own.tile, own.warp, fresh_lane()});
    if (own.params.args.statistics != nullptr) store_statistics(acc, own, parity);
  }

 private:
  static constexpr bool kAddsFirst = kSubtiles > 4;
  static constexpr int kSize = Own::kSize;
  using Floats = Own::Floats;

  __device__ __forceinline__ void add(Acc& acc, const Own& own) const {
    Floats sum = bias_.floats();
#pragma unroll
    for (int i = 0; i < kSize; ++i) sum[i] += embedding_.floats()[i];
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      // Without an embedding, half as many shuffles do. The widest tiles can afford no branch.
      const bool is_bias = !kAddsFirst && own.params.args.embedding.data == nullptr;
      const Floats addend =
          is_bias ? own.share(bias_, subtile) : gemm::shuffle_from_quad(sum, subtile, own.lane);
#pragma unroll
      for (int pixel = 0; pixel < kThreadPixels; ++pixel) {
        const Floats residual = residual_[pixel][subtile].floats();
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          float& y = Own::at(acc, pixel, subtile, i);
          y = kAddsFirst ? residual[i] + addend[i] : y + (residual[i] + addend[i]);
        }
      }
    }
  }

  /// A quad has all channels of its pixels. Those beyond the output are zeros.
  __device__ __forceinline__ static void normalise(Acc& acc, const Own& own) {
    const Params& params = own.params;
#pragma unroll
    for (int pixel = 0; pixel < kThreadPixels; ++pixel) {
      float sum = 0.0F;
#pragma unroll
      for (int subtile = 0; subtile < kSubtiles; ++subtile) {
        for (const float y : Own::vector_of(acc, pixel, subtile).values) sum = fmaf(y, y, sum);
      }
      sum += __shfl_xor_sync(kAllLanes, sum, 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      const float inverse = rsqrtf(fmaf(sum, params.inverse_channels, params.norm_epsilon));
      const float factor = inverse > params.max_factor ? params.max_factor : inverse;
#pragma unroll
      for (int i = 0; i < kSubtiles * kSize; ++i)
        Own::at(acc, pixel, i / kSize, i % kSize) *= factor;
    }

    const PixelNorm& norm = params.args.norm;
    apply(acc, own, norm.weight, [](float y, float weight) { return y * weight; });
    apply(acc, own, norm.scale, [](float y, float scale) { return fmaf(y, scale, y); });
    apply(acc, own, norm.shift, [](float y, float shift) { return y + shift; });
#pragma unroll
    for (auto& part : acc) {
#pragma unroll
      for (float& y : part) y = FastMath::silu(y);
    }
  }

  /// Replaces each value by `combine(value, its channel's operand)`, if there is an @p operand.
  template <typename Combine>
  __device__ __forceinline__ static void apply(Acc& acc, const Own& own, const PerChannel& operand,
                                               Combine combine) {
    if (operand.data == nullptr) return;
    const Packed<T> loaded = own.load_by_quads(operand);
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      const Floats values = own.share(loaded, subtile);
#pragma unroll
      for (int i = 0; i < kThreadPixels * kSize; ++i) {
        float& y = Own::at(acc, i / kSize, subtile, i % kSize);
        y = combine(y, values[i % kSize]);
      }
    }
  }

  __device__ __forceinline__ static void store(Acc& acc, const Own& own) {
#pragma unroll
    for (int pixel = 0; pixel < kThreadPixels; ++pixel) {
      T* const target = own.pixels.template in<T>(own.params.args.output, pixel) + own.channel;
      const bool is_inside = own.pixels.is_inside(pixel);
#pragma unroll
      for (int subtile = 0; subtile < kSubtiles; ++subtile) {
        if (subtile >= kFewest && subtile >= own.params.scheduler.subtiles) break;
        store_vector_if(is_inside && own.has(subtile), target + subtile * kSubtileN,
                        from_floats<T>(Own::vector_of(acc, pixel, subtile)));
      }
    }
  }

  Packed<T> bias_;
  Packed<T> embedding_;
  Packed<T> residual_[kThreadPixels][kSubtiles];
};

}  // namespace workbook::convolution
