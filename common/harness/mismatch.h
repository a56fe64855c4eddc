/**
 * @file
 * @brief Where in a matrix the wrong elements lie: as a map, and in words.
 */
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace workbook::harness {

/// Which elements of a matrix are wrong.
struct Mismatch {
  std::int64_t rows = 0;    ///< Rows.
  std::int64_t width = 0;   ///< Elements in a row.
  std::vector<bool> wrong;  ///< Row after row.
};

/**
 * @brief A map of @p mismatch, for a matrix called @p name. Each of its lines follows a line break.
 *
 * It shows the whole matrix if some large part is right, and otherwise a piece in full detail. It
 * is empty if it would show no contrast.
 */
std::string draw(const Mismatch& mismatch, const std::string& name);

/// Names the pattern if the wrong elements fill a tile, some rows or some columns.
std::optional<std::string> name_region(const Mismatch& mismatch);

}  // namespace workbook::harness
