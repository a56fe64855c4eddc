/**
 * @file
 * @brief Single- and double-precision arithmetic.
 *
 * The host's IEEE arithmetic rounds as a GPU's does. An `.approx` instruction gets the host's
 * accurate result, which is within that instruction's documented error of the GPU's.
 */
#include "simulator/instructions/counted.h"
#include "simulator/instructions/opcodes.h"

namespace workbook::simulator {
namespace {

/// The modifiers that most of these instructions share.
struct Mode {
  Rounding rounding = Rounding::kNearestEven;
  bool flushes = false;
  bool saturates = false;
};

/// The action for @p function, which takes one @p Real for each of @p sources.
template <typename Real, typename Function, typename... Slots>
Action real_lanewise(Mode mode, Slot result, Function function, Slots... sources) {
  if (mode.rounding == Rounding::kNearestEven && !mode.flushes && !mode.saturates) {
    return lanewise(
        result,
        [=](auto... bits) { return to_bits(canonical(function(from_bits<Real>(bits)...))); },
        sources...);
  }
  return [=](Warp& warp, LaneMask lanes) {
    const RoundingScope scope(mode.rounding);
    const auto tidy = [&](Real value) { return mode.flushes ? flush(value) : value; };
    for_each_lane(lanes, [&](int lane) {
      Real value = tidy(function(tidy(from_bits<Real>(warp[sources][lane]))...));
      if (mode.flushes && std::abs(value) == std::numeric_limits<Real>::min()) {
        // A GPU flushes a result that only the coarser rounding of subnormals brought up to here.
        const double wide = function(double{tidy(from_bits<Real>(warp[sources][lane]))}...);
        if (static_cast<Real>(2 * wide) != 2 * value) value = std::copysign(Real{0}, value);
      }
      warp[result][lane] = to_bits(mode.saturates ? saturate(value) : canonical(value));
    });
  };
}

/// Takes a destination and @p Arity sources, all of type @p Real.
template <typename Real, int Arity, typename Function>
Action real_compute(Statement& statement, Mode mode, Function function) {
  const Slot result = statement.destination();
  std::array<Slot, Arity> in{};
  for (Slot& slot : in) slot = statement.source(sizeof(Real) == 4 ? kF32 : kF64);
  return [&]<std::size_t... Index>(std::index_sequence<Index...>) {
    return real_lanewise<Real>(mode, result, function, in[Index]...);
  }(std::make_index_sequence<Arity>());
}

/// The same for either precision, with `.ftz` where it is allowed.
template <int Arity, typename Function>
Action either_precision(Statement& statement, Mode mode, Function function) {
  if (statement.take("f64")) return real_compute<double, Arity>(statement, mode, function);
  require_type(statement, kF32);
  mode.flushes = statement.take("ftz");
  return real_compute<float, Arity>(statement, mode, function);
}

Mode take_mode(Statement& statement) {
  return {.rounding = take_rounding(statement).value_or(Rounding::kNearestEven),
          .saturates = statement.take("sat")};
}

Action decode_arithmetic(Statement& statement) {
  const Mode mode = take_mode(statement);
  const Token opcode = statement.opcode();
  if (opcode == "add")
    return either_precision<2>(statement, mode, [](auto a, auto b) { return a + b; });
  if (opcode == "sub")
    return either_precision<2>(statement, mode, [](auto a, auto b) { return a - b; });
  if (opcode == "mul")
    return either_precision<2>(statement, mode, [](auto a, auto b) { return a * b; });
  return either_precision<3>(statement, mode,
                             [](auto a, auto b, auto c) { return std::fma(a, b, c); });
}

Action decode_div(Statement& statement) {
  if (statement.take("approx")) {
    require_type(statement, kF32);
    // It multiplies by a reciprocal, which is 0 for a huge divisor.
    return real_compute<float, 2>(
        statement, {.flushes = statement.take("ftz")}, [](float a, float b) {
          return std::abs(b) > 0x1p126F ? a * std::copysign(0.0F, b) : a / b;
        });
  }
  const Mode mode = statement.take("full") ? Mode{} : take_mode(statement);
  return either_precision<2>(statement, mode, [](auto a, auto b) { return a / b; });
}

/// `rcp.approx.ftz.f64` and `rsqrt.approx.ftz.f64` read and write the upper 32 bits only.
Action coarse_double(Statement& statement, double (*function)(double)) {
  return compute(
      statement,
      [=](Bits a) {
        const double result = flush(function(flush(from_bits<double>(a & ~low_bits(32)))));
        return (std::isnan(result) ? low_bits(63) : to_bits(result)) & ~low_bits(32);
      },
      kF64);
}

Action decode_root_or_reciprocal(Statement& statement) {
  const Mode mode = statement.take("approx") ? Mode{} : take_mode(statement);
  const Token opcode = statement.opcode();
  if (opcode == "sqrt")
    return either_precision<1>(statement, mode, [](auto a) { return std::sqrt(a); });
  if (statement.has("ftz") && statement.take("f64")) {
    statement.take("ftz");
    if (opcode == "rcp") return coarse_double(statement, [](double a) { return 1 / a; });
    return coarse_double(statement, [](double a) { return 1 / std::sqrt(a); });
  }
  if (opcode == "rcp") return either_precision<1>(statement, mode, [](auto a) { return 1 / a; });
  return either_precision<1>(
      statement, mode, [](auto a) { return static_cast<decltype(a)>(1 / std::sqrt(double{a})); });
}

template <float (*Function)(float)>
Action decode_transcendental(Statement& statement) {
  statement.require("approx");
  require_type(statement, kF32);
  return real_compute<float, 1>(statement, {.flushes = statement.take("ftz")}, Function);
}

Action decode_exponential(Statement& statement) {
  return counted(Event::kExponential, decode_transcendental<exp2f>(statement));
}

Action decode_extreme(Statement& statement) {
  const bool is_max = statement.opcode() == "max";
  const bool keeps_nan = statement.take("NaN");
  const bool by_magnitude = statement.take("xorsign");
  if (by_magnitude) statement.require("abs");
  return either_precision<2>(statement, {}, [=](auto a, auto b) {
    if (std::isnan(a) && std::isnan(b)) return b + b;  // Adding makes a signalling NaN quiet.
    if (keeps_nan && std::isunordered(a, b)) return a + b;
    if (!by_magnitude) return extreme(a, b, is_max);
    const auto magnitude = extreme(std::abs(a), std::abs(b), is_max);
    return std::signbit(a) != std::signbit(b) ? -magnitude : magnitude;
  });
}

Action decode_sign(Statement& statement) {
  const bool is_abs = statement.opcode() == "abs";
  // A GPU does both by adding to zero, which makes a NaN quiet and leaves its sign alone.
  return either_precision<1>(statement, {}, [=](auto a) {
    if (std::isnan(a)) return a + a;
    return is_abs ? std::abs(a) : -a;
  });
}

Action decode_copysign(Statement& statement) {
  const Type type = statement.take_type();
  const Bits magnitude = low_bits(type.bits - 1);
  return compute(
      statement, [=](Bits sign, Bits value) { return (sign & ~magnitude) | (value & magnitude); },
      type, type);
}

Action decode_testp(Statement& statement) {
  const Token test =
      statement.require_any({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
  const Type type = statement.take_type();
  return compute(
      statement,
      [=](Bits a) {
        const int kind = type == kF32 ? std::fpclassify(from_bits<float>(a))
                                      : std::fpclassify(from_bits<double>(a));
        if (kind == FP_NAN) return to_bits(test == "notanumber");
        if (kind == FP_INFINITE) return to_bits(test == "number" || test == "infinite");
        // PTX counts zero as normal.
        return to_bits(test == "number" || test == "finite" ||
                       test == (kind == FP_SUBNORMAL ? "subnormal" : "normal"));
      },
      type);
}

constexpr auto kFloats = Opcode::For::kFloats;
const Opcodes kFloatOpcodes{
    {"add", decode_arithmetic, kFloats},
    {"sub", decode_arithmetic, kFloats},
    {"mul", decode_arithmetic, kFloats},
    {"fma", decode_arithmetic, kFloats},
    {"mad", decode_arithmetic, kFloats},
    {"div", decode_div, kFloats},
    {"rcp", decode_root_or_reciprocal, kFloats},
    {"sqrt", decode_root_or_reciprocal, kFloats},
    {"rsqrt", decode_root_or_reciprocal, kFloats},
    {"ex2", decode_exponential, kFloats},
    {"lg2", decode_transcendental<log2f>, kFloats},
    {"sin", decode_transcendental<sinf>, kFloats},
    {"cos", decode_transcendental<cosf>, kFloats},
    {"tanh", decode_transcendental<tanhf>, kFloats},
    {"min", decode_extreme, kFloats},
    {"max", decode_extreme, kFloats},
    {"abs", decode_sign, kFloats},
    {"neg", decode_sign, kFloats},
    {"copysign", decode_copysign, kFloats},
    {"testp", decode_testp, kFloats},
};

}  // namespace

}  // namespace workbook::simulator
