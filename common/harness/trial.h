/**
 * @file
 * @brief One call of the step under test: its tensors, its arguments and what must come out.
 */
#pragma once

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "harness/compare.h"
#include "harness/step.h"
#include "harness/tensor.h"
#include "simulator/simulator.h"

namespace workbook::harness {

/// A chapter's suite fills one of these for each case, and hands it to passes().
class Trial {
 public:
  /// One of its tensors.
  struct Entry {
    std::unique_ptr<Tensor> tensor;            ///< The tensor.
    bool is_input = false;                     ///< Whether it was given values.
    std::unique_ptr<Expectation> expectation;  ///< What it must hold afterwards, if that is stated.
  };

  /// Returns the values that an input is to hold, given its name, shape and the suite's values.
  using InputEditor = std::function<std::vector<float>(const std::string&, const TensorSpec&,
                                                       const std::vector<float>&)>;

  /// Makes a trial when it is needed.
  using Maker = std::function<Trial()>;

  /// Passes the values of all later inputs through @p editor, or through nothing if it is empty.
  static void edit_inputs(InputEditor editor);

  /// @param description The shape and layout, as failures will name them.
  explicit Trial(std::string description);

  /// Adds a tensor that holds @p values. It must not change, unless expect() says how.
  const Tensor& input(const std::string& name, const TensorSpec& spec,
                      const std::vector<float>& values);

  /// Adds a tensor of NaNs. Without expect() it is scratch space, and only its guards are checked.
  const Tensor& output(const std::string& name, const TensorSpec& spec);

  /// States what @p tensor must hold afterwards.
  void expect(const Tensor& tensor, Expectation expectation);

  /// States the call: `workbook::<operator_name>::launch(args, stream)`.
  template <typename Args>
  void call(const std::string& operator_name, const Args& args) {
    launch_ = [=](cudaStream_t stream) { return launcher<Args>(operator_name)(args, stream); };
  }

  /// States the floating-point operations that the call needs, where they limit its speed.
  void set_flops(double flops) { flops_ = flops; }

  /// States the reruns that may explain a wrong output.
  void set_probes(std::vector<Probe> probes) { probes_ = std::move(probes); }

  /**
   * @brief Has the budgets on @p metric judged on the case that @p make makes, and not on this one.
   *
   * That is for an idea that shows only at a special shape. With several cases, each must meet
   * them.
   */
  void count_instead(const std::string& metric, Maker make);

  /// The cases that count_instead() has stated for @p metric.
  std::vector<Maker> cases_for(const std::string& metric) const;

  double flops() const { return flops_; }  ///< What set_flops() stated, or 0.

  const std::string& description() const { return description_; }  ///< Shape and layout.
  const std::vector<Entry>& entries() const { return entries_; }   ///< Its tensors.

  /// The bytes that a perfect kernel moves: each input and each expected output, once.
  std::int64_t least_bytes() const;

  /// The size of the tensor called @p name, or 0 if there is none.
  std::int64_t bytes_of(const std::string& name) const;

  /// Calls the step on @p stream, without waiting. Throws a Failure if it returns an error.
  void enqueue(cudaStream_t stream) const;

  /// Puts every tensor back as it was before the first call.
  void restore() const;

  /// Throws a Failure unless every tensor holds what it should.
  void verify() const;

  /// Calls the step and waits. Returns the simulator's record of its launches.
  std::vector<simulator::LaunchRecord> execute() const;

  /// execute(), and then verify().
  std::vector<simulator::LaunchRecord> run() const;

 private:
  [[noreturn]] void fail(const std::string& message) const;

  std::string description_;
  double flops_ = 0.0;
  std::vector<Entry> entries_;
  std::vector<Probe> probes_;
  std::map<std::string, std::vector<Maker>> special_cases_;
  std::function<cudaError_t(cudaStream_t)> launch_;
};

/// The stream on which steps are called. It is not the default stream, and does not wait for it.
cudaStream_t trial_stream();

/// For a Probe: runs the trial of @p make with these @p inputs, by name, and returns its `output`.
std::vector<float> output_for(const std::map<std::string, std::vector<float>>& inputs,
                              const Trial::Maker& make);

/// Whether the step gets @p trial right. Use as `ASSERT_TRUE(passes(trial))`.
::testing::AssertionResult passes(const Trial& trial);

}  // namespace workbook::harness
