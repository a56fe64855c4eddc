/**
 * @file
 * @brief On your own, from an empty file.
 *
 * common/operators/convolution.h says what `launch` must compute. It gets what steps 1, 3 and 4
 * get: bf16 images without gaps, a channels-last 3x3 weight, a stride and a padding of 1, a bias,
 * and channels in multiples of 32.
 *
 * Any correct kernel passes. The lesson says what the two higher levels ask for. You may include
 * the headers of common/device/, and docs/instructions.md spells out the PTX that you may need.
 */
#include <cuda_runtime.h>

#include "operators/convolution.h"

namespace workbook::convolution {

cudaError_t launch(const Args& args, cudaStream_t stream) {
  // TODO: Write the kernel, choose its tiles, and launch it on `stream`.
  return cudaSuccess;
}

}  // namespace workbook::convolution
