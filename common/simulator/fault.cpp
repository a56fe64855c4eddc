/**
 * @file
 * @brief The wording that all fault messages share.
 */
#include "simulator/fault.h"

#include <cxxabi.h>

#include <array>
#include <charconv>
#include <cstdlib>

namespace workbook::simulator {
namespace {

std::string_view title(FaultKind kind) {
  switch (kind) {
    case FaultKind::kOutOfBounds:
      return "Out-of-bounds access";
    case FaultKind::kMisaligned:
      return "Misaligned access";
    case FaultKind::kUnwrittenShared:
      return "Read of unwritten shared memory";
    case FaultKind::kRace:
      return "Shared-memory race";
    case FaultKind::kMissedBarrier:
      return "Missed barrier or shuffle";
    case FaultKind::kDeadlock:
      return "Deadlock";
    case FaultKind::kEndlessLoop:
      return "Endless loop";
    case FaultKind::kInvalidLaunch:
      return "Invalid launch";
    case FaultKind::kAssertion:
      return "Failed assertion";
    case FaultKind::kWgmmaOrder:
      return "Missing wgmma fence or wait";
    case FaultKind::kGlobalRace:
      return "Global-memory race";
    case FaultKind::kUnwrittenGlobal:
      return "Read of unwritten global memory";
    case FaultKind::kLimit:
      return "Limit exceeded";
    case FaultKind::kUnsupported:
      break;
  }
  return "Not supported by the simulator";
}

}  // namespace

std::string join(std::initializer_list<Phrase> phrases) {
  std::string joined;
  for (const Phrase& phrase : phrases) {
    if (phrase.is_number) {
      joined += std::to_string(phrase.number);
    } else {
      joined += phrase.words;
    }
  }
  return joined;
}

std::string hex(std::uint64_t value) {
  std::array<char, 16> digits{};
  const char* end = std::to_chars(digits.data(), digits.data() + digits.size(), value, 16).ptr;
  return text("0x", std::string_view(digits.data(), end));
}

std::string describe(dim3 index) { return text("(", index.x, ", ", index.y, ", ", index.z, ")"); }

std::string describe(const SourceLine& where) {
  return where.line == 0 ? "an unknown line" : text(where.file, ":", where.line);
}

std::string byte_count(std::uint64_t bytes) {
  return std::to_string(bytes) + (bytes == 1 ? " byte" : " bytes");
}

std::string demangle(std::string_view symbol) {
  std::string name(symbol);
  if (!name.starts_with("_Z")) return name;
  if (char* readable = abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr)) {
    name = readable;
    std::free(readable);
  }
  return name;
}

void stop(FaultKind kind, const SourceLine& where, const std::string& culprit,
          const std::string& detail, cudaError_t error) {
  std::string message(title(kind));
  if (where.line != 0) message += " at " + describe(where);
  if (!culprit.empty()) message += ", " + culprit;
  throw Stop{{kind, where, text(message, ": ", detail)}, error};
}

void reject(std::string reason) { throw BadPtx{std::move(reason)}; }

}  // namespace workbook::simulator
