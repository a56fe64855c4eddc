/**
 * @file
 * @brief Checks on what the simulator reports.
 */
#pragma once

#include <gtest/gtest.h>

#include <fstream>
#include <string>

#include "simulator/simulator.h"

namespace workbook::simulator::testing {

/// The text of the source line at @p where. Tests name a line by a marker comment on it.
inline std::string source_text(const SourceLine& where) {
  std::ifstream file(where.file);
  std::string line;
  for (int number = 0; number < where.line; ++number) std::getline(file, line);
  return line;
}

/// Expects that no kernel has faulted.
inline void expect_no_fault() {
  const std::optional<Fault> fault = take_fault();
  EXPECT_FALSE(fault.has_value()) << fault.value_or(Fault{}).message;
}

/// Expects a fault of @p kind at the line that ends in `// marker`, whose message has @p phrases.
inline void expect_fault(FaultKind kind, const std::string& marker,
                         std::initializer_list<std::string> phrases) {
  const Fault fault = take_fault().value_or(Fault{.message = "There was no fault."});
  SCOPED_TRACE(fault.message);
  EXPECT_EQ(fault.kind, kind);
  EXPECT_TRUE(source_text(fault.where).ends_with("// " + marker))
      << "blamed: " << source_text(fault.where);
  EXPECT_NE(fault.message.find(fault.where.file + ":" + std::to_string(fault.where.line)),
            std::string::npos);
  for (const std::string& phrase : phrases)
    EXPECT_NE(fault.message.find(phrase), std::string::npos) << "lacks: " << phrase;
}

/// Expects a fault of @p kind that names two lines, in either order: those with the markers @p one
/// and @p other. Its message has @p phrases.
inline void expect_race(FaultKind kind, const std::string& one, const std::string& other,
                        std::initializer_list<std::string> phrases) {
  const Fault fault = take_fault().value_or(Fault{.message = "There was no fault."});
  SCOPED_TRACE(fault.message);
  ASSERT_EQ(fault.kind, kind);
  const std::string lead = "the same place at " + fault.where.file + ":";
  const std::size_t at = fault.message.find(lead);
  ASSERT_NE(at, std::string::npos);
  const std::string first = source_text(fault.where);
  const std::string second =
      source_text({fault.where.file, std::stoi(fault.message.substr(at + lead.size()))});
  EXPECT_TRUE((first.ends_with("// " + one) && second.ends_with("// " + other)) ||
              (first.ends_with("// " + other) && second.ends_with("// " + one)))
      << "blamed:\n"
      << first << '\n'
      << second;
  for (const std::string& phrase : phrases)
    EXPECT_NE(fault.message.find(phrase), std::string::npos) << "lacks: " << phrase;
}

/// How a message names a thread of a one-dimensional launch.
inline std::string culprit(int block, int thread) {
  return "block (" + std::to_string(block) + ", 0, 0), thread (" + std::to_string(thread) +
         ", 0, 0):";
}

}  // namespace workbook::simulator::testing
