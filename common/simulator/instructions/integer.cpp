/**
 * @file
 * @brief Integer arithmetic.
 *
 * Readers ignore a register's excess bits, so one 64-bit `add` or `mul.lo` serves every width.
 */
#include <algorithm>

#include "simulator/instructions/counted.h"
#include "simulator/instructions/opcodes.h"

namespace workbook::simulator {
namespace {

__extension__ using Wide = unsigned __int128;

std::int64_t as_signed(Bits bits) { return from_bits<std::int64_t>(bits); }

/// The upper half of the full product.
Bits high_product(Type type, Bits a, Bits b) {
  const IntegerView view(type);
  const auto wide = [&](Bits bits) {
    return type.is_signed() ? static_cast<Wide>(as_signed(view.widen(bits)))
                            : Wide{view.widen(bits)};
  };
  return static_cast<Bits>((wide(a) * wide(b)) >> type.bits);
}

/// `add.cc`, `addc` and their relatives, which pass a carry on. @p term gives the first addend.
template <typename Term>
Action with_carry(Statement& statement, Type type, bool subtracts, bool is_product, Term term) {
  const Slot carry = statement.symbols().carry_flag();
  const Slot carry_in = statement.opcode().ends_with('c') ? carry : kZeroSlot;
  const Slot carry_out = statement.take("cc") ? carry : kDiscardSlot;
  const Slot result = statement.destination();
  const Slot a = statement.source(type);
  const Slot b = is_product ? statement.source(type) : kZeroSlot;
  const Slot c = statement.source(type);
  return [=](Warp& warp, LaneMask lanes) {
    const Bits mask = low_bits(type.bits);
    for_each_lane(lanes, [&](int lane) {
      const Wide first = term(warp[a][lane], warp[b][lane]) & mask;
      const Wide second = Wide{warp[c][lane] & mask} + (warp[carry_in][lane] & 1U);
      const Wide sum = subtracts ? first - second : first + second;
      warp[result][lane] = static_cast<Bits>(sum);
      warp[carry_out][lane] = static_cast<Bits>(sum >> type.bits) & 1U;
    });
  };
}

Action decode_add_with_carry(Statement& statement) {
  return with_carry(statement, take_integer_type(statement), statement.opcode().starts_with("sub"),
                    false, [](Bits a, Bits) { return a; });
}

Action decode_mad_with_carry(Statement& statement) {
  const bool is_high = statement.require_any({"lo", "hi"}) == "hi";
  const Type type = take_integer_type(statement);
  return with_carry(statement, type, false, true,
                    [=](Bits a, Bits b) { return is_high ? high_product(type, a, b) : a * b; });
}

Action decode_add(Statement& statement) {
  const bool subtracts = statement.opcode() == "sub";
  if (statement.take("sat")) {
    require_type(statement, kS32);
    return compute(
        statement,
        [=](Bits a, Bits b) {
          const std::int64_t first = from_bits<std::int32_t>(a);
          const std::int64_t second = from_bits<std::int32_t>(b);
          return to_bits(std::clamp<std::int64_t>(subtracts ? first - second : first + second,
                                                  INT32_MIN, INT32_MAX));
        },
        kS32, kS32);
  }
  if (statement.has("cc")) return decode_add_with_carry(statement);
  const Type type = take_integer_type(statement);
  if (subtracts) return compute(statement, [](Bits a, Bits b) { return a - b; }, type, type);
  return compute(statement, [](Bits a, Bits b) { return a + b; }, type, type);
}

/// `mul` is `mad` with nothing added.
Action decode_multiply(Statement& statement) {
  if (statement.has("cc")) return decode_mad_with_carry(statement);
  const Token part = statement.require_any({"lo", "hi", "wide"});
  const Type type = take_integer_type(statement);
  const Slot result = statement.destination();
  const Slot a = statement.source(type);
  const Slot b = statement.source(type);
  const Slot c = statement.opcode().starts_with("mad") ? statement.source(type) : kZeroSlot;
  if (statement.opcode().ends_with("24")) {
    const IntegerView view({type.kind, 24});
    const unsigned shift = part == "hi" ? 16 : 0;
    return lanewise(
        result,
        [=](Bits x, Bits y, Bits z) { return ((view.widen(x) * view.widen(y)) >> shift) + z; }, a,
        b, c);
  }
  if (part == "lo")
    return lanewise(result, [](Bits x, Bits y, Bits z) { return x * y + z; }, a, b, c);
  if (part == "hi")
    return lanewise(
        result, [=](Bits x, Bits y, Bits z) { return high_product(type, x, y) + z; }, a, b, c);
  const IntegerView view(type);
  return lanewise(
      result, [=](Bits x, Bits y, Bits z) { return view.widen(x) * view.widen(y) + z; }, a, b, c);
}

Action decode_divide(Statement& statement) {
  const Type type = take_integer_type(statement);
  const IntegerView view(type);
  const bool wants_remainder = statement.opcode() == "rem";
  Action divide = compute(
      statement,
      [=](Bits a, Bits b) {
        a = view.widen(a);
        b = view.widen(b);
        if (b == 0) return ~Bits{0};  // A GPU does not trap, and leaves the result unspecified.
        if (!type.is_signed()) return wants_remainder ? a % b : a / b;
        if (as_signed(b) == -1)
          return wants_remainder ? 0 : 0 - a;  // The host would trap on overflow.
        return to_bits(wants_remainder ? as_signed(a) % as_signed(b) : as_signed(a) / as_signed(b));
      },
      type, type);
  return counted(Event::kDivision, std::move(divide));
}

Action decode_integer_extreme(Statement& statement) {
  const Type type = take_integer_type(statement);
  const IntegerView view(type);
  const bool is_max = statement.opcode() == "max";
  const Bits floor = statement.take("relu") ? view.order(0) : 0;
  return compute(
      statement,
      [=](Bits a, Bits b) {
        return std::max(view.order((view.order(a) < view.order(b)) == is_max ? b : a), floor) ^
               view.sign;
      },
      type, type);
}

Action decode_abs(Statement& statement) {
  const Type type = take_integer_type(statement);
  return compute(
      statement, [view = IntegerView(type)](Bits a) { return (a & view.sign) != 0 ? 0 - a : a; },
      type);
}

Action decode_neg(Statement& statement) {
  return compute(statement, [](Bits a) { return 0 - a; }, take_integer_type(statement));
}

Action decode_sad(Statement& statement) {
  const Type type = take_integer_type(statement);
  return compute(
      statement,
      [view = IntegerView(type)](Bits a, Bits b, Bits c) {
        return c + (view.order(a) < view.order(b) ? b - a : a - b);
      },
      type, type, type);
}

/// `dp4a` and `dp2a`: a dot product of packed integers, added to a third operand.
Action decode_dot(Statement& statement) {
  const unsigned terms = statement.opcode() == "dp4a" ? 4 : 2;
  const unsigned skipped_bits = terms == 2 && statement.require_any({"lo", "hi"}) == "hi" ? 16 : 0;
  const IntegerView left({take_integer_type(statement).kind, 32 / terms});
  const IntegerView right({take_integer_type(statement).kind, 8});
  return compute(
      statement,
      [=](Bits a, Bits b, Bits sum) {
        for (unsigned i = 0; i < terms; ++i)
          sum += left.widen(a >> (i * 32 / terms)) * right.widen(b >> (skipped_bits + i * 8));
        return sum;
      },
      kB32, kB32, kB32);
}

constexpr auto kIntegers = Opcode::For::kIntegers;
const Opcodes kIntegerOpcodes{
    {"add", decode_add, kIntegers},
    {"sub", decode_add, kIntegers},
    {"addc", decode_add_with_carry},
    {"subc", decode_add_with_carry},
    {"madc", decode_mad_with_carry},
    {"mul", decode_multiply, kIntegers},
    {"mad", decode_multiply, kIntegers},
    {"mul24", decode_multiply},
    {"mad24", decode_multiply},
    {"div", decode_divide, kIntegers},
    {"rem", decode_divide},
    {"min", decode_integer_extreme, kIntegers},
    {"max", decode_integer_extreme, kIntegers},
    {"abs", decode_abs, kIntegers},
    {"neg", decode_neg, kIntegers},
    {"sad", decode_sad},
    {"dp4a", decode_dot},
    {"dp2a", decode_dot},
};

}  // namespace

}  // namespace workbook::simulator
