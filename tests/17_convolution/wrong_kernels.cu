/**
 * @file
 * @brief A thread for each output, with a chosen mistake. With none, it is correct.
 */
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "device/elements.cuh"
#include "mistake.h"
#include "operators/convolution.h"
#include "operators/im2col.h"

namespace workbook {
namespace {

using Bf16 = __nv_bfloat16;

struct Mistakes {
  bool mirrored = makes_mistake("mirrored");
  bool swapped_axes = makes_mistake("swapped_axes");
  bool no_padding = makes_mistake("no_padding");
  bool wraps_round = makes_mistake("wraps_round");
  bool rounds_each_tap = makes_mistake("rounds_each_tap");
  bool taps_first = makes_mistake("taps_first");
};

/// Channel @p channel of a pixel, or zero outside an image of @p size.
__device__ float read(const ConstVideo& video, const Extent& size, int y, int x, int channel,
                      const Mistakes& makes) {
  const int flat = y * size.width + x;
  const bool is_inside = makes.wraps_round ? flat >= 0 && flat < size.pixels()
                                           : y >= 0 && y < size.height && x >= 0 && x < size.width;
  return is_inside ? to_float(video.at<Bf16>(static_cast<int>(blockIdx.z), 0, y, x)[channel])
                   : 0.0F;
}

__global__ void convolution_kernel(const convolution::Args args, const Mistakes makes) {
  const auto y = static_cast<int>(blockIdx.y);
  const auto x = static_cast<int>(blockIdx.x);
  const Bf16* const weights =
      static_cast<const Bf16*>(args.weight.data) + threadIdx.x * args.weight.out_stride;
  const int padding = makes.no_padding ? 0 : 1;
  float sum = to_float(args.bias.of<Bf16>(0)[threadIdx.x]);
  for (int tap = 0; tap < 9; ++tap) {
    const int own = makes.mirrored ? 8 - tap : makes.swapped_axes ? tap % 3 * 3 + tap / 3 : tap;
    for (int in = 0; in < args.in_channels; ++in) {
      sum += to_float(weights[own * args.in_channels + in]) *
             read(args.input, args.input_size, y + tap / 3 - padding, x + tap % 3 - padding, in,
                  makes);
    }
    if (makes.rounds_each_tap) sum = to_float(from_float<Bf16>(sum));
  }
  args.output.at<Bf16>(static_cast<int>(blockIdx.z), 0, y, x)[threadIdx.x] = from_float<Bf16>(sum);
}

__global__ void im2col_kernel(const im2col::Args args, const Mistakes makes) {
  const auto channel = static_cast<int>(threadIdx.x);
  const int top = static_cast<int>(blockIdx.y) * args.stride - args.padding;
  const int left = static_cast<int>(blockIdx.x) * args.stride - args.padding;
  const std::int64_t pixel = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  Bf16* const row = static_cast<Bf16*>(args.output) + pixel * 9 * args.channels;
  for (int tap = 0; tap < 9; ++tap) {
    row[makes.taps_first ? tap * args.channels + channel : channel * 9 + tap] = from_float<Bf16>(
        read(args.input, args.input_size, top + tap / 3, left + tap % 3, channel, makes));
  }
}

dim3 grid_of(const Extent& size, int samples) { return dim3(size.width, size.height, samples); }

}  // namespace

cudaError_t convolution::launch(const Args& args, cudaStream_t stream) {
  if (args.is_empty()) return cudaSuccess;
  convolution_kernel<<<grid_of(args.output_size, args.samples), args.out_channels, 0, stream>>>(
      args, Mistakes{});
  return cudaGetLastError();
}

cudaError_t im2col::launch(const Args& args, cudaStream_t stream) {
  if (args.samples == 0) return cudaSuccess;
  im2col_kernel<<<grid_of(args.output_size, args.samples), args.channels, 0, stream>>>(args,
                                                                                       Mistakes{});
  return cudaGetLastError();
}

}  // namespace workbook
