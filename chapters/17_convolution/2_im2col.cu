/**
 * @file
 * @brief Convolution, step 2: im2col, which turns a convolution into a GEMM.
 *
 * Each output pixel gets a row with everything that it reads, in the order of PyTorch's weight. The
 * rows are nine times as large as the input, so this loses wherever there are many pixels. Where
 * the weight is larger still, `ltx_kernels` runs it: the weight then needs no rearranging.
 */
#include <cuda_runtime.h>

#include <cstdint>

#include "device/grid.cuh"
#include "device/launch.cuh"
#include "device/vector.cuh"
#include "operators/im2col.h"

namespace workbook::im2col {
namespace {

constexpr int kThreads = 128;
using Bits = std::uint16_t;  // Nothing is computed, so bf16 and fp16 are alike.

/// Writes the kVideoVector channels from @p channel on of one output pixel to @p target.
__device__ void unfold(const Args& args, int sample, int y, int x, int channel, Bits* target) {
  // TODO: `target` must get 72 elements: the nine taps of the first channel, then those of the
  // second, and so on. Every load and every store must move 16 bytes.
  // About 16 lines.
}

/// A thread for each vector of channels of each output pixel.
__global__ void __launch_bounds__(kThreads) im2col_kernel(const Args args) {
  const std::int64_t thread = global_thread_index();
  const int vectors = args.channels / kVideoVector;
  const std::int64_t pixel = thread / vectors;
  const std::int64_t line = pixel / args.output_size.width;
  const std::int64_t sample = line / args.output_size.height;
  pdl_wait();
  if (sample >= args.samples) return;
  unfold(args, static_cast<int>(sample), static_cast<int>(line % args.output_size.height),
         static_cast<int>(pixel % args.output_size.width),
         static_cast<int>(thread % vectors) * kVideoVector,
         static_cast<Bits*>(args.output) + thread * kVideoVector * kTaps);
}

}  // namespace

cudaError_t launch(const Args& args, cudaStream_t stream) {
  if (args.channels % kVideoVector != 0 || !args.input.is_aligned() ||
      !Video{args.output}.is_aligned()) {
    return cudaErrorInvalidValue;
  }
  const std::int64_t threads =
      args.samples * args.output_size.pixels() * (args.channels / kVideoVector);
  if (threads == 0) return cudaSuccess;
  return launch_pdl(im2col_kernel, ceil_div(threads, kThreads), kThreads, stream, args);
}

}  // namespace workbook::im2col
