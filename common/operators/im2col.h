/**
 * @file
 * @brief The operator of chapter 17, step 2: it unfolds images, so that a GEMM can convolve them.
 */
#pragma once

#include <cuda_runtime_api.h>

#include "operators/video.h"

namespace workbook::im2col {

/// The taps of a 3x3 kernel.
inline constexpr int kTaps = 9;

/**
 * @brief `output[sample][y][x][channel][dy][dx]` is the input at row `y * stride + dy - padding`
 * and column `x * stride + dx - padding`, or zero if that lies outside.
 *
 * A pixel of the output thus has the order of one output channel of PyTorch's contiguous weight.
 * The elements are any 16-bit type. Both tensors are aligned to 16 bytes, and do not overlap.
 */
struct Args {
  int samples = 0;         ///< The batch size. It may be 0.
  int channels = 0;        ///< A multiple of 8.
  Extent input_size;       ///< Of one frame.
  Extent output_size;      ///< Likewise.
  int stride = 1;          ///< 1 or 2.
  int padding = 1;         ///< 0 or 1, above the input and on its left.
  ConstVideo input;        ///< With any aligned strides.
  void* output = nullptr;  ///< Without gaps.
};

/**
 * @brief Enqueues the operator on @p stream.
 * @return The launch status, or `cudaErrorInvalidValue` for arguments that the step cannot take.
 */
cudaError_t launch(const Args& args, cudaStream_t stream);

}  // namespace workbook::im2col
