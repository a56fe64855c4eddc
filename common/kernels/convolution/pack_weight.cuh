/**
 * @file
 * @brief Rewrites a weight that the convolution cannot read in place. See chapter 17, step 7.
 *
 * The result is `[rows, frames, phases, Taps::rows, Taps::columns, channels]`. Zeros pad the rows
 * to whole sub-tiles, and the channels to whole k-tiles.
 *
 * Upsampling sums up to four taps, which can overflow fp16. If one sum does, a second launch stores
 * a quarter of each, and the convolution walks K four times. Always scaling would cost the smallest
 * weights two bits, since they are subnormal.
 */
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "device/elements.cuh"
#include "device/launch.cuh"
#include "device/predicated.cuh"
#include "kernels/convolution/params.cuh"

namespace workbook::convolution {

/// The most taps that upsampling sums.
inline constexpr int kFoldedTaps = 4;

/// The word of the workspace that is not 0 if a sum has overflowed. Null if none can.
inline int* overflow_of(const Args& args) {
  if (!folds_in_fp16(args)) return nullptr;
  return reinterpret_cast<int*>(static_cast<char*>(args.workspace) + weight_workspace_bytes(args) -
                                sizeof(float4));
}

/// How often the convolution must add the products of the weight that pack_weight() has left.
template <typename T>
__device__ int count_passes(const Params& params) {
  if constexpr (!std::is_same_v<T, __half>) return 1;
  return params.overflow != nullptr && *params.overflow != 0 ? kFoldedTaps : 1;
}

/// The argument of pack_kernel().
struct Packing {
  Args args;       ///< The result goes to its workspace.
  int channels;    ///< Of the result.
  bool is_narrow;  ///< Whether a sub-tile has only kNarrowChannels output channels,
  bool is_folded;  ///< and whether folds_columns().
  int* overflow;   ///< See overflow_of().
  bool is_second;  ///< Whether this is the launch that mends an overflow.
};

/// The tap of a 2x2 kernel on the input that tap @p tap of a 3x3 becomes, in the @p phase 0 or 1.
__host__ __device__ constexpr int phase_tap(int phase, int tap) {
  return (phase + tap + 1) / 2 - phase;
}

/// A thread rewrites the taps of one row, frame and channel.
template <typename T>
__global__ void pack_kernel(const Packing packing) {
  const Args& args = packing.args;
  const auto chunks = static_cast<unsigned>(ceil_div(packing.channels, blockDim.x));
  const auto channel = static_cast<int>(blockIdx.x % chunks * blockDim.x + threadIdx.x);
  const auto plane = static_cast<int>(blockIdx.x / chunks);
  const int row = plane / args.kernel.frames;
  // A lane of the epilogue gets 8 adjacent rows. In a narrow tile, they are 2 channels times 4
  // taps.
  const int out = packing.is_narrow ? row / 8 * 2 + row % 2 : row;
  const int own_column = row % 8 / 2;
  pdl_wait();
  if (channel >= packing.channels || (packing.is_second && *packing.overflow == 0)) return;

  const Weight& weight = args.weight;
  const T* const source = static_cast<const T*>(weight.data) + out * weight.out_stride +
                          plane % args.kernel.frames * weight.frame_stride +
                          channel * weight.in_stride;
  const bool exists = out < args.out_channels && channel < args.in_channels;
  T taps[3][3];
#pragma unroll
  for (int i = 0; i < 9; ++i) {
    const T* const tap = source + i / 3 * weight.row_stride + i % 3 * weight.column_stride;
    taps[i / 3][i % 3] = load_if(exists && (i == 0 || args.kernel.width == 3), tap);
  }

  const auto store = [&](int count, int index, T value) {
    const std::int64_t tap = std::int64_t{plane} * count + index;
    static_cast<T*>(args.workspace)[tap * packing.channels + channel] = value;
  };
  if (args.upsamples) {
    float sums[4][2][2] = {};
#pragma unroll
    for (int i = 0; i < 4 * 9; ++i) {
      const int phase = i / 9;
      const int dy = i % 9 / 3;
      const int dx = i % 3;
      sums[phase][phase_tap(phase / 2, dy)][phase_tap(phase % 2, dx)] += to_float(taps[dy][dx]);
    }
    const float share = packing.is_second ? 1.0F / kFoldedTaps : 1.0F;
    bool overflows = false;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float sum = sums[i / 4][i / 2 % 2][i % 2];
      const T rounded = from_float<T>(sum * share);
      overflows |= isfinite(sum) && isinf(to_float(rounded));
      store(16, i, rounded);
    }
    if (overflows && packing.overflow != nullptr) atomicOr(packing.overflow, 1);
  } else if (packing.is_folded) {
#pragma unroll
    for (int dy = 0; dy < 3; ++dy) {
      store(3, dy, own_column == 0 ? taps[dy][0] : own_column == 1 ? taps[dy][1] : taps[dy][2]);
    }
  } else if (args.kernel.width == 3) {
#pragma unroll
    for (int i = 0; i < 9; ++i) store(9, i, taps[i / 3][i % 3]);
  } else {
    store(1, 0, taps[0][0]);
  }
}

/// Enqueues the rewriting of the weight of @p args.
template <typename T>
cudaError_t pack_weight(const Args& args, cudaStream_t stream) {
  constexpr int kMaxThreads = 256;
  const int channels = padded_channels(args);
  const std::int64_t chunks = ceil_div(channels, kMaxThreads);
  const auto threads = static_cast<unsigned>(ceil_div(channels, chunks * kWarpSize) * kWarpSize);
  const std::int64_t blocks =
      ceil_div(channels, threads) * count_subtiles(args) * kSubtileN * args.kernel.frames;
  int* const overflow = overflow_of(args);
  const auto pack = [&](bool is_second) {
    return launch_pdl(
        pack_kernel<T>, blocks, threads, stream,
        Packing{args, channels, !has_vectors(args), folds_columns(args), overflow, is_second});
  };
  if (overflow == nullptr) return pack(false);
  cudaError_t status = cudaMemsetAsync(overflow, 0, sizeof(int), stream);
  if (status == cudaSuccess) status = pack(false);
  return status == cudaSuccess ? pack(true) : status;
}

}  // namespace workbook::convolution
