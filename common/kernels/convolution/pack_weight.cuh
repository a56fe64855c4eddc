/**
 * @file
 * @brief Rewrites a weight that the convolution cannot read in place. See chapter 17, step 7.
 *
 * The result is `[rows, frames, phases, Taps::rows, Taps::columns, channels]`. Zeros pad the rows
 * to whole sub-tiles, and the channels to whole k-tiles.
 */
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "device/elements.cuh"
#include "device/launch.cuh"
#include "device/predicated.cuh"
#include "kernels/convolution/params.cuh"

namespace workbook::convolution {

/// The argument of pack_kernel().
struct Packing {
  Args args;       ///< The result goes to its workspace.
  int rows;        ///< Of the result.
  int channels;    ///< Likewise.
  bool is_narrow;  ///< Whether a sub-tile has only kNarrowChannels output channels,
  bool is_folded;  ///< and whether folds_columns().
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
  if (channel >= packing.channels) return;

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
#pragma unroll
    for (int i = 0; i < 16; ++i) store(16, i, from_float<T>(sums[i / 4][i / 2 % 2][i % 2]));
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

/// Enqueues the rewriting of the weight of @p args, to so many @p rows and @p channels.
template <typename T>
cudaError_t pack_weight(const Args& args, int rows, int channels, cudaStream_t stream) {
  constexpr int kMaxThreads = 256;
  const std::int64_t chunks = ceil_div(channels, kMaxThreads);
  const auto threads = static_cast<unsigned>(ceil_div(channels, chunks * kWarpSize) * kWarpSize);
  return launch_pdl(pack_kernel<T>, ceil_div(channels, threads) * rows * args.kernel.frames,
                    threads, stream,
                    Packing{args, rows, channels, !has_vectors(args), folds_columns(args)});
}

}  // namespace workbook::convolution
