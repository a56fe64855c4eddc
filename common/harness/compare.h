/**
 * @file
 * @brief Comparing an output with its float64 reference, and guessing why they differ.
 */
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "harness/probe.h"
#include "harness/tensor.h"

namespace workbook::harness {

/// The unit of rounding error in fp32 arithmetic: the distance from 1 to the next fp32.
inline constexpr double kFloatEpsilon = 0x1p-23;

/// A mistake that can be recognised by the output it gives.
struct Suspect {
  std::string cause;                                               ///< Completes "Likely cause: ".
  std::function<bool(const std::vector<float>& actual)> explains;  ///< Whether it fits.
};

/**
 * @brief What an output must hold.
 *
 * Each element may be off by half a unit in the last place (ulp) of its type, which is what one
 * rounding costs, plus the allowances for fp32 arithmetic below.
 */
struct Expectation {
  std::vector<double> values;     ///< The reference, row after row.
  double relative = 0.0;          ///< Allowed on top, as a share of the reference value.
  double absolute = 0.0;          ///< Allowed on top.
  std::vector<Suspect> suspects;  ///< Tried in order when the output is wrong.
  /// Optional. Names the inputs of an element, where it depends on few.
  std::function<std::string(std::size_t index)> inputs_of;
  std::vector<float> allowances;  ///< Optional. Allowed on top, with one for each element.
};

/// The distance between neighbouring numbers of type @p dtype, near @p value.
double ulp(DType dtype, double value);

/// How far element @p index of an output of type @p dtype may be from its reference.
double bound(DType dtype, const Expectation& expected, std::size_t index);

/// Whether @p actual is within about 1% of @p values everywhere: enough to recognise a Suspect.
bool resembles(const std::vector<float>& actual, const std::vector<double>& values);

/**
 * @brief Returns the largest share of its bound that an element of @p actual uses, from 0 to 1.
 *
 * @p actual is the contents of @p tensor. The @p probes are run only to explain a wrong value that
 * fits no Suspect.
 * @throws Failure if an element is outside its bound. A NaN is outside every bound.
 */
double compare(const Tensor& tensor, const std::vector<float>& actual, const Expectation& expected,
               const std::vector<Probe>& probes = {});

}  // namespace workbook::harness
