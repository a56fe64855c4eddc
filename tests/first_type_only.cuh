/**
 * @file
 * @brief Makes a production step compile its kernels for the first of its element types alone.
 *
 * A skeleton has to fail only once, and every further type would take as long again to compile.
 */
#pragma once

#include "device/elements.cuh"

namespace workbook {

template <typename T, typename... Others, typename Function>
auto with_first_of(DType dtype, const Function& function) {
  return with_one_of<T>(dtype, function);
}

}  // namespace workbook

#define with_one_of with_first_of
#define with_element_type with_first_of<__nv_bfloat16>
