#include "harness/device.h"
#include "harness/failure.h"
#include "harness/options.h"

namespace workbook::harness::device {
namespace {

const char* likely_cause(cudaError_t status) {
  switch (status) {
    case cudaErrorIllegalAddress:
      return "an index runs far outside its tensor, or outside shared memory";
    case cudaErrorMisalignedAddress:
      return "a 16-byte access starts at an address that is not a multiple of 16";
    case cudaErrorInvalidConfiguration:
    case cudaErrorInvalidValue:
      return "the launcher refused the arguments, the grid is empty, or the block is too large";
    case cudaErrorAssert:
      return "an assert in the kernel failed";
    default:
      return "the kernel did something that the hardware forbids";
  }
}

}  // namespace

bool is_simulator() { return false; }

std::optional<std::string> why_unusable() {
  cudaDeviceProp properties{};
  const cudaError_t status = cudaGetDeviceProperties(&properties, 0);
  if (status != cudaSuccess) return text("no usable GPU: ", cudaGetErrorString(status));
  if (!options().architectures.contains(properties.major * 10 + properties.minor)) {
    return text("the step was not built for the ", properties.name);
  }
  return std::nullopt;
}

std::shared_ptr<void> name_buffer(const std::string& /*name*/, const void* /*data*/,
                                  std::size_t /*bytes*/) {
  return nullptr;
}

void mark_unwritten(const void* /*data*/, std::size_t /*bytes*/) {}

std::shared_ptr<void> reverse_blocks() { return nullptr; }

std::string explain(cudaError_t status) {
  return text("CUDA error: ", cudaGetErrorString(status), "\nLikely cause: ", likely_cause(status),
              ". `--device sim` names the line.");
}

void start_tracing() {}

std::vector<simulator::LaunchRecord> take_launches() { return {}; }

}  // namespace workbook::harness::device
