/**
 * @file
 * @brief Patterned inputs with which attention hands its values, or its scores, through unchanged.
 */
#pragma once

#include <cmath>
#include <vector>

#include "cases.h"

namespace workbook::harness {

/// The first @p width elements of each row of @p matrix, whose rows have @p old_width, or zeros.
inline std::vector<float> with_width(const std::vector<float>& matrix, std::size_t old_width,
                                     std::size_t width) {
  std::vector<float> resized(matrix.size() / old_width * width);
  for (std::size_t row = 0; row * old_width < matrix.size(); ++row) {
    std::copy_n(&matrix[row * old_width], std::min(width, old_width), &resized[row * width]);
  }
  return resized;
}

/// The output of one head of @p size, with a scale of 1 and the identity matrix for its keys.
inline std::vector<float> attend_to_identity(const std::vector<float>& query,
                                             const std::vector<float>& value, int size) {
  AttentionCase given{1, 1, static_cast<int>(query.size()) / size,
                      static_cast<int>(value.size()) / size, size};
  given.sharpness = std::sqrt(static_cast<float>(size));
  return output_for({{"query", query}, {"key", diagonal(given.keys, size)}, {"value", value}}, [&] {
    Random random;
    return make_call(given, random).trial;
  });
}

/// Each query gives all its probability to the key of its own number.
inline Probe probe_of_values(int size) {
  constexpr int kSide = 128;
  constexpr float kOverwhelmingScore = 128;
  return {"value",
          "queries that each attend to one key",
          kSide,
          kSide,
          true,
          [=](const std::vector<float>& values) {
            const auto output = attend_to_identity(diagonal(kSide, size, kOverwhelmingScore),
                                                   with_width(values, kSide, size), size);
            return with_width(output, size, kSide);
          }};
}

/**
 * @brief The scores are the logarithms of the wanted values.
 *
 * Two more keys give every row the same row max and the same row sum, so that a probability keeps
 * its value even if it lands in another row.
 */
inline Probe probe_of_scores(int size) {
  constexpr int kSide = 16;  // The roundings to bf16 would blur larger coordinates.
  constexpr float kRowMax = 512;
  constexpr float kRowSum = 2 * kRowMax;
  constexpr float kCentre = 128;  // Keeps the logarithms small, and so exact enough.
  return {"scores",
          "`key` and `value` as identity matrices",
          kSide,
          kSide,
          true,
          [=](const std::vector<float>& wanted) {
            std::vector<float> query(static_cast<std::size_t>(kSide) * size);
            for (int row = 0; row < kSide; ++row) {
              float rest = kRowSum - kRowMax;
              for (int key = 0; key < kSide; ++key) {
                query[row * size + key] = std::log(wanted[row * kSide + key] / kCentre);
                rest -= wanted[row * kSide + key];
              }
              query[row * size + kSide] = std::log(rest / kCentre);
              query[row * size + kSide + 1] = std::log(kRowMax / kCentre);
            }
            const auto value = diagonal(kSide + 2, size, kRowSum);
            return with_width(attend_to_identity(query, value, size), size, kSide);
          }};
}

}  // namespace workbook::harness
