/**
 * @file
 * @brief The few things that differ between a GPU and the simulator.
 *
 * Each grader is linked twice: with device_gpu.cpp and CUDA's runtime, and with
 * device_simulator.cpp and the simulator.
 */
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "simulator/simulator.h"

namespace workbook::harness::device {

/// Whether kernels run on the simulator.
bool is_simulator();

/// Why the step cannot run on this device, if it cannot.
std::optional<std::string> why_unusable();

/// Tells the device a tensor's name and exact extent, for as long as the result lives.
std::shared_ptr<void> name_buffer(const std::string& name, const void* data, std::size_t bytes);

/// Makes the simulator report a kernel that uses a range before writing it. A GPU cannot.
void mark_unwritten(const void* data, std::size_t bytes);

/// While the result lives, the simulator runs blocks from last to first. A GPU picks its own order.
std::shared_ptr<void> reverse_blocks();

/// Explains @p status, an error from launching or running a step.
std::string explain(cudaError_t status);

/// Makes the simulator keep a trace of later launches. A GPU keeps none.
void start_tracing();

/// The launches since the last call. A GPU records none.
std::vector<simulator::LaunchRecord> take_launches();

}  // namespace workbook::harness::device
