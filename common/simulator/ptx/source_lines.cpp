/**
 * @file
 * @brief Resolves chains of inlined calls.
 *
 * `inlined_at` names only the direct caller. That caller's own `.loc` came earlier, so remembering
 * what each position resolved to is enough to walk the whole chain.
 */
#include "simulator/ptx/source_lines.h"

#include <climits>

namespace workbook::simulator {

Location SourceLines::locate(const Position& position) const {
  const auto file = module_.files.find(position[0]);
  if (file == module_.files.end()) return {};
  return {&file->second, static_cast<int>(position[1])};
}

void SourceLines::read_loc(TokenReader& reader) {
  const auto read_position = [&] {
    return Position{reader.integer(INT_MAX), reader.integer(INT_MAX), reader.integer(INT_MAX)};
  };
  const Position position = read_position();
  std::optional<Position> caller;
  while (reader.accept(",")) {
    if (reader.accept("inlined_at")) {
      caller = read_position();
    } else {
      reader.expect("function_name");
      reader.name();
      if (reader.accept("+")) reader.literal();
    }
  }

  const Location here = locate(position);
  if (first_.line == 0) first_ = here;
  if (here.line == 0) {
    // The compiler merged several lines. The previous one is the best guess.
  } else if (here.file == first_.file || !caller) {
    current_ = here;
  } else if (const auto known = blamed_.find(*caller); known != blamed_.end()) {
    current_ = known->second;
  } else if (locate(*caller).file == first_.file) {
    current_ = locate(*caller);
  }
  blamed_[position] = current_;
  is_in_memcpy_async_ =
      (here.file != nullptr && here.file->find("/cuda/__memcpy_async/") != std::string::npos) ||
      (caller && within_memcpy_async_[*caller]);
  within_memcpy_async_[position] = is_in_memcpy_async_;
}

}  // namespace workbook::simulator
