/**
 * @file
 * @brief Makes the checks of a learner's own operator raise ValueError in every release of torch.
 *
 * The stable ABI has no such exception, so ltx_kernels translates its errors in Python. These
 * operators are built for the torch that is installed, and may use torch's own.
 */
#include <c10/util/Exception.h>

#include <string>

namespace ltx_kernels {

// NOLINTNEXTLINE(misc-use-internal-linkage): it takes the place of the one in operand.cpp.
[[noreturn]] void throw_value_error(const std::string& message) {
  C10_THROW_ERROR(ValueError, message);
}

}  // namespace ltx_kernels
