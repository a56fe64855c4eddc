/**
 * @file
 * @brief Sana's attention, which has a ReLU in place of the softmax and so takes linear time.
 */
#pragma once

#include <cuda_runtime_api.h>

#include "operators/dtype.h"
#include "operators/heads.h"

namespace workbook::linear_attention {

/// The channels of every head.
inline constexpr int kHeadSize = 32;

/// For each head, in fp32: `output = q @ (k.T @ value) / (q @ sum(k) + epsilon)`, where `q` and `k`
/// are the ReLU of #query and of #key. Heads are aligned to 16 bytes, and no size is 0.
struct Args {
  DType dtype = DType::kBFloat16;  ///< bf16 or fp16.
  int batch = 0;                   ///< Samples.
  int heads = 0;                   ///< In each.
  int queries = 0;                 ///< Tokens of #query and of #output.
  int keys = 0;                    ///< Tokens of #key and of #value.
  float epsilon = 0.0F;            ///< See the formula.
  ConstHeads query;                ///< Before its ReLU.
  ConstHeads key;                  ///< Likewise.
  ConstHeads value;                ///< As it is.
  Heads output;                    ///< Overlaps no input.
};

/// Enqueues the operator on @p stream, and returns the launch status.
cudaError_t launch(const Args& args, cudaStream_t stream);

}  // namespace workbook::linear_attention
