/**
 * @file
 * @brief Convolution, step 1: a thread for each output.
 *
 * It is the formula as it stands. Every product costs two loads and no tensor core helps, so it is
 * hundreds of times slower than the card allows. Step 2 hands the products to a GEMM.
 */
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "device/elements.cuh"
#include "device/grid.cuh"
#include "operators/convolution.h"

namespace workbook::convolution {
namespace {

using Bf16 = __nv_bfloat16;
constexpr int kThreads = 256;

/// The sum of the products that make channel @p out of the pixel at row @p y and column @p x.
__device__ float sum_of_products(const Args& args, int sample, int y, int x, int out) {
  const Bf16* const weights =
      static_cast<const Bf16*>(args.weight.data) + out * args.weight.out_stride;
  float sum = 0.0F;
  // TODO: Add the products of all nine taps and all input channels to `sum`. A pixel outside the
  // image counts as zeros, and must not be read.
  // About 12 lines.
  return sum;
}

/// Neighbouring threads have neighbouring channels of one pixel, so their stores coalesce.
__global__ void __launch_bounds__(kThreads) direct_kernel(const Args args) {
  const std::int64_t index = global_thread_index();
  const std::int64_t pixel = index / args.out_channels;
  if (pixel >= args.output_size.pixels()) return;
  const auto sample = static_cast<int>(blockIdx.y);
  const auto y = static_cast<int>(pixel / args.output_size.width);
  const auto x = static_cast<int>(pixel % args.output_size.width);
  const auto out = static_cast<int>(index % args.out_channels);
  const float bias = to_float(args.bias.of<Bf16>(sample)[out]);
  args.output.at<Bf16>(sample, 0, y, x)[out] =
      from_float<Bf16>(bias + sum_of_products(args, sample, y, x, out));
}

}  // namespace

cudaError_t launch(const Args& args, cudaStream_t stream) {
  if (args.is_empty()) return cudaSuccess;
  const std::int64_t outputs = args.output_size.pixels() * args.out_channels;
  const dim3 blocks(static_cast<unsigned>(ceil_div(outputs, kThreads)), args.samples);
  direct_kernel<<<blocks, kThreads, 0, stream>>>(args);
  return cudaGetLastError();
}

}  // namespace workbook::convolution
