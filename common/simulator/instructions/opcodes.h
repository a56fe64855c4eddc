/**
 * @file
 * @brief The table of opcodes, and what the instruction families share.
 *
 * A family is one file in this folder. It defines an Opcodes object, which adds its decoders to the
 * table. A decoder runs once for each instruction: it takes the modifiers and operands from a
 * Statement, and returns the Action that then runs for every warp.
 */
#pragma once

#include <initializer_list>
#include <utility>

#include "simulator/machine/warp.h"
#include "simulator/numbers/floats.h"
#include "simulator/numbers/update.h"
#include "simulator/ptx/statement.h"

namespace workbook::simulator {

/// Turns a statement into what it does, or throws BadPtx.
using Decode = Action (*)(Statement& statement);

/// One entry of the table.
struct Opcode {
  /// `add` on integers, floats and halves are three entries, told apart by their first type.
  enum class For { kAnyType, kIntegers, kFloats, kHalves };

  Token name;                 ///< Such as "add" or "cp.async.bulk". The longest match counts.
  Decode decode;              ///< Its decoder. The modifiers in #name are already taken.
  For types = For::kAnyType;  ///< The types that it is for.
};

/// Adds entries to the table when the library loads.
struct Opcodes {
  Opcodes(std::initializer_list<Opcode> opcodes) noexcept;  ///< Adds @p opcodes.
};

/// Decodes any statement with the entry that matches it.
Action decode_statement(Statement& statement);

using Bits = std::uint64_t;  ///< One lane of a register.

/// Takes `.rn`, `.rz`, `.rm` or `.rp`.
std::optional<Rounding> take_rounding(Statement& statement);
/// Takes a type, which must be an integer of 16 bits or more.
Type take_integer_type(Statement& statement);
/// Takes a type, which must be @p wanted.
void require_type(Statement& statement, Type wanted);
/// Takes a scope such as `.gpu`, or returns @p otherwise if there is none.
Scope take_scope(Statement& statement, Scope otherwise = Scope::kDevice);
/// Takes the cache modifiers. Returns whether one of them adds a policy as the last operand.
bool take_cache_hints(Statement& statement);
/// Takes the operation and type of an atomic or a reduction.
Update take_update(Statement& statement);

/// The action of an instruction that changes nothing which the simulator models.
Action no_effect();

/// The action `result = function(sources...)` on the bits of each lane.
template <typename Function, typename... Slots>
Action lanewise(Slot result, Function function, Slots... sources) {
  return [=](Warp& warp, LaneMask lanes) {
    // Copies, so that the compiler need not reload them after each store to a register.
    [lanes, function](Bits* out, const auto*... in) {
      for_each_lane_fast(lanes, [&](int lane) { out[lane] = function(in[lane]...); });
    }(warp[result].data(), warp[sources].data()...);
  };
}

/// Takes a destination and a source of each of @p types, and applies @p function to each lane.
template <typename Function, typename... Types>
Action compute(Statement& statement, Function function, Types... types) {
  const Slot result = statement.destination();
  const std::array sources{statement.source(types)...};
  return [&]<std::size_t... Index>(std::index_sequence<Index...>) {
    return lanewise(result, function, sources[Index]...);
  }(std::index_sequence_for<Types...>());
}

}  // namespace workbook::simulator
