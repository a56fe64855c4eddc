/**
 * @file
 * @brief The masks of chapter 12's production kernel: how its producer reads them, and how its
 * consumers apply those that differ between queries.
 */
#pragma once

#include <cmath>
#include <cstdint>

#include "device/elements.cuh"
#include "device/fast_math.cuh"
#include "device/grid.cuh"
#include "device/hopper/swizzle.cuh"
#include "device/ldmatrix.cuh"
#include "device/packed.cuh"
#include "kernels/attention/params.cuh"
#include "operators/attention.h"

namespace workbook::attention {

/// What the mask adds to the scores of one tile of keys, in units of log2, spread over a warp.
/// A key beyond the last one gets -infinity.
template <typename T, int kBlockN>
class MaskBiases {
 public:
  /// Reads the biases of the keys from @p first on, which are all -infinity unless their tile
  /// @p is_kept. The whole warp must call it.
  __device__ MaskBiases(const Args& args, const WorkTile& tile, int first, bool is_kept, int lane) {
    const int keys = is_kept ? args.keys : 0;
    const KeyMask& mask = args.mask;
    const std::int64_t row = tile.sample * mask.batch_stride + tile.head * mask.head_stride;
    bool is_live = false;
    bool is_biased = false;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int key = first + i * kWarpSize + lane;
      values_[i] = key < keys && is_in_tile(i, lane) ? read(mask, row + key) : -INFINITY;
      is_live |= values_[i] != -INFINITY;
      is_biased |= values_[i] != 0.0F && is_in_tile(i, lane);
    }
    is_live_ = __any_sync(~0U, is_live);
    is_biased_ = __any_sync(~0U, is_biased);
  }

  /// Whether any key can get a probability above 0.
  __device__ bool is_live() const { return is_live_; }
  /// Whether any bias is not 0.
  __device__ bool is_biased() const { return is_biased_; }

  /// Writes them to @p row.
  __device__ void store(float (&row)[kBlockN], int lane) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (is_in_tile(i, lane)) row[i * kWarpSize + lane] = values_[i];
    }
  }

 private:
  static constexpr int kPerLane = ceil_div(kBlockN, kWarpSize);

  __device__ static bool is_in_tile(int i, int lane) {
    return i < kBlockN / kWarpSize || lane < kBlockN % kWarpSize;
  }

  __device__ static float read(const KeyMask& mask, std::int64_t index) {
    if (mask.data == nullptr) return 0.0F;
    if (mask.type == MaskType::kBool) {
      return static_cast<const std::uint8_t*>(mask.data)[index] != 0 ? 0.0F : -INFINITY;
    }
    const float bias = mask.type == MaskType::kFloat32
                           ? static_cast<const float*>(mask.data)[index]
                           : to_float(static_cast<const T*>(mask.data)[index]);
    // Rounded towards zero, a finite number stays finite. If all keys have the lowest, they count
    // alike.
    return __fmul_rz(bias, kLog2E);
  }

  float values_[kPerLane];
  bool is_live_;
  bool is_biased_;
};

/// The tiles of keys that Args::blocks keeps for one tile of queries, each by its first key. The
/// lanes of a warp, all of which make each call, look at 32 of them at a time.
template <typename Traits>
class KeptTiles {
 public:
  /// For the queries of @p tile.
  __device__ KeptTiles(const Args& args, const WorkTile& tile, int lane)
      : row_(Traits::kTakesBlocks ? args.blocks.row(tile.sample, tile.head, tile.query) : nullptr),
        lane_(lane) {}

  /// Whether the tile at @p first is kept.
  __device__ bool has(int first) const { return row_ == nullptr || row_[first / kBlockN] != 0; }

  /// The nearest kept tile from @p first on, in steps of @p kDirection tiles, or else @p limit.
  template <int kDirection>
  __device__ int find(int first, int limit) const {
    constexpr int kStep = kDirection * kBlockN;
    if (row_ == nullptr) return first;
    for (; kDirection * (limit - first) >= 0; first += kWarpSize * kStep) {
      const int own = first + lane_ * kStep;
      const unsigned found =
          __ballot_sync(~0U, own == limit || (kDirection * (limit - own) > 0 && has(own)));
      if (found != 0) return first + (__ffs(static_cast<int>(found)) - 1) * kStep;
    }
    return first;
  }

 private:
  static constexpr int kBlockN = Traits::kBlockN;

  const std::uint8_t* row_;
  int lane_;
};

/// Hides the keys that come after their query. This thread's first row sees up to @p last_column.
template <int kCount>
__device__ void mask_later_keys(float (&scores)[kCount], int last_column, int lane) {
  const int last = last_column - lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 > last) scores[i] = -INFINITY;
  }
}

/// Multiplies @p scores by @p scale_log2, and adds a tile of a ScoreBias in the same units. The
/// warp's 16 rows of it start at the shared address @p rows. The whole warp must call it.
template <typename T, int kCount>
__device__ void add_bias_tile(float (&scores)[kCount], float scale_log2, std::uint32_t rows,
                              int lane) {
#pragma unroll
  for (int k = 0; k < kCount / 8; ++k) {
    // A fragment of A has its elements just where eight elements of an accumulator are.
    Packed<T> entries;
    ldmatrix_swizzled(rows + lane % 16 * kSwizzleBytes, k, lane, entries.words.values);
    const Vector<float, 8> biases = entries.floats();
    // Rounded as in MaskBiases.
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      scores[8 * k + i] = __fmaf_rz(biases[i], kLog2E, scores[8 * k + i] * scale_log2);
    }
  }
}

}  // namespace workbook::attention
