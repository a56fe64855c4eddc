/**
 * @file
 * @brief Runs the drop-in's kernels on CPU tensors, through the simulator. Only tests link this.
 */
#include <list>
#include <mutex>
#include <stdexcept>
#include <string>

#include "backend.h"
#include "fit.h"
#include "simulator/simulator.h"

namespace ltx_kernels::backend {
namespace {

constexpr const char* kElsewhere = "the kernels run only on the simulator in this build";

Fit& fit() {
  static Fit of_simulator = examine_current_card();
  return of_simulator;
}

}  // namespace

/// Lets a test pose as another card or build: see judge_fit(). A @p card of 0 ends the pose.
extern "C" __attribute__((visibility("default"))) void ltx_kernels_pose_as(int card, int code) {
  fit() = card == 0 ? examine_current_card() : judge_fit(card, code);
}

/// Lets a test pose as a library of CUDA @p runtime on a @p driver that is too old for it.
extern "C" __attribute__((visibility("default"))) void ltx_kernels_pose_driver(int runtime,
                                                                               int driver) {
  const std::string objection = explain_failed_start(cudaErrorInsufficientDriver, runtime, driver);
  fit() = {objection, objection};
}

const char* device_type() { return "cpu"; }

const char* objection_to(const Device& device) {
  return device.type == "cpu" ? text_or_null(fit().objection) : kElsewhere;
}

const char* objection_to_wgmma(const Device& device) {
  return device.type == "cpu" ? text_or_null(fit().objection_to_wgmma) : kElsewhere;
}

void launch(const Device& /*device*/, std::initializer_list<const Operand*> operands,
            const std::function<cudaError_t(cudaStream_t)>& enqueue) {
  // torch releases the GIL round operators, and the simulator has one fault for the whole process.
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);

  std::list<workbook::simulator::NamedBuffer> buffers;
  for (const Operand* operand : operands) {
    if (operand) buffers.emplace_back(operand->name, operand->data, operand->extent_bytes());
  }
  cudaError_t status = enqueue(nullptr);
  if (status == cudaSuccess) status = cudaStreamSynchronize(nullptr);
  cudaGetLastError();
  if (const auto fault = workbook::simulator::take_fault()) {
    throw std::runtime_error(fault->message);
  }
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("ltx_kernels: CUDA error: ") + cudaGetErrorString(status));
  }
}

}  // namespace ltx_kernels::backend
