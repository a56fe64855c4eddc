/**
 * @file
 * @brief Lets a library that is not built for the H100 link without the kernels that use wgmma.
 *
 * The linker takes a weak definition only if there is no other. check_wgmma() keeps calls away.
 */
#include "operators/attention.h"
#include "operators/choose_blocks.h"
#include "operators/convolution.h"
#include "operators/gemm.h"
#include "operators/int8_attention.h"
#include "operators/int8_gemm.h"

namespace workbook {

[[gnu::weak]] cudaError_t gemm::launch(const Args& /*args*/, cudaStream_t /*stream*/) {
  return cudaErrorNoKernelImageForDevice;
}

[[gnu::weak]] cudaError_t int8_gemm::launch(const Args& /*args*/, cudaStream_t /*stream*/) {
  return cudaErrorNoKernelImageForDevice;
}

[[gnu::weak]] cudaError_t attention::launch(const Args& /*args*/, cudaStream_t /*stream*/) {
  return cudaErrorNoKernelImageForDevice;
}

[[gnu::weak]] cudaError_t int8_attention::launch(const Args& /*args*/, cudaStream_t /*stream*/) {
  return cudaErrorNoKernelImageForDevice;
}

[[gnu::weak]] cudaError_t choose_blocks::launch(const Args& /*args*/, cudaStream_t /*stream*/) {
  return cudaErrorNoKernelImageForDevice;
}

[[gnu::weak]] cudaError_t convolution::launch(const Args& /*args*/, cudaStream_t /*stream*/) {
  return cudaErrorNoKernelImageForDevice;
}

}  // namespace workbook
