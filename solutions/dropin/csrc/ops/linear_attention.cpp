/**
 * @file
 * @brief The operator of Sana's linear attention, which only our forward for Sana calls.
 */
#include "operators/linear_attention.h"

#include <torch/csrc/stable/library.h>

#include <utility>

#include "runtime/backend.h"
#include "tensor/checks.h"
#include "tensor/heads.h"
#include "tensor/operand.h"

namespace ltx_kernels {
namespace {

using workbook::linear_attention::kHeadSize;

Tensor linear_attention(Tensor query_tensor, Tensor key_tensor, Tensor value_tensor,
                        double epsilon) {
  const Operand query("query", std::move(query_tensor), Access::kRead);
  const Operand key("key", std::move(key_tensor), Access::kRead);
  const Operand value("value", std::move(value_tensor), Access::kRead);
  check_input(query, kHeadSize);
  check_same_kind(key, query);
  check_matches(value, key);
  if (query.sizes.size() != kAxes || key.sizes.size() != kAxes || size_of(query.dtype) != 2 ||
      query.width() != kHeadSize || key.width() != kHeadSize || query.count() == 0 ||
      key.count() == 0 || key.sizes[kBatch] != query.sizes[kBatch] ||
      key.sizes[kHeads] != query.sizes[kHeads]) {
    reject("linear attention takes 16-bit [B, S, H, 32], not ", shape_of(query), " and ",
           shape_of(key));
  }
  check_head_size(query, kHeadSize);
  check_head_size(key, kHeadSize);
  Operand output = allocate_contiguous(query);
  const StagedHeads queries(query);
  const StagedHeads keys(key);
  const StagedHeads values(value);
  const workbook::linear_attention::Args args{
      .dtype = query.dtype,
      .batch = static_cast<int>(query.sizes[kBatch]),
      .heads = static_cast<int>(query.sizes[kHeads]),
      .queries = static_cast<int>(query.sizes[kTokens]),
      .keys = static_cast<int>(key.sizes[kTokens]),
      .epsilon = static_cast<float>(epsilon),
      .query = queries.heads(),
      .key = keys.heads(),
      .value = values.heads(),
      .output = {output.data, output.strides[kBatch], output.strides[kTokens],
                 output.strides[kHeads]}};
  backend::launch(
      query.device, {&queries.operand(), &keys.operand(), &values.operand(), &output},
      [&args](cudaStream_t stream) { return workbook::linear_attention::launch(args, stream); });
  return std::move(output.tensor);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ltx_kernels, library) {
  library.def("linear_attention(Tensor query, Tensor key, Tensor value, float eps) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(ltx_kernels, CompositeExplicitAutograd, library) {
  library.impl("linear_attention", TORCH_BOX(&linear_attention));
}

}  // namespace ltx_kernels
