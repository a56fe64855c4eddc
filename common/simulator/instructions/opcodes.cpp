/**
 * @file
 * @brief Looks opcodes up, and reads the modifiers that several families have.
 */
#include "simulator/instructions/opcodes.h"

namespace workbook::simulator {
namespace {

std::multimap<Token, Opcode>& table() {
  static auto* const kTable = new std::multimap<Token, Opcode>;
  return *kTable;
}

bool suits(Opcode::For types, std::optional<Type> type) {
  switch (types) {
    case Opcode::For::kIntegers:
      return type && type->is_integer();
    case Opcode::For::kFloats:
      return type && type->is_float();
    case Opcode::For::kHalves:
      return type && type->is_half();
    case Opcode::For::kAnyType:
      break;
  }
  return true;
}

}  // namespace

Opcodes::Opcodes(std::initializer_list<Opcode> opcodes) noexcept {
  for (const Opcode& opcode : opcodes) table().emplace(opcode.name, opcode);
}

Action decode_statement(Statement& statement) {
  for (Token name = statement.spelling();; name = name.substr(0, name.rfind('.'))) {
    for (auto [entry, end] = table().equal_range(name); entry != end; ++entry) {
      if (!suits(entry->second.types, statement.peek_type())) continue;
      for (; name != statement.opcode(); name = name.substr(0, name.rfind('.')))
        statement.take(name.substr(name.rfind('.') + 1));
      return entry->second.decode(statement);
    }
    if (name == statement.opcode()) reject("the instruction is unknown");
  }
}

std::optional<Rounding> take_rounding(Statement& statement) {
  if (statement.take("rn")) return Rounding::kNearestEven;
  if (statement.take("rz")) return Rounding::kTowardZero;
  if (statement.take("rm")) return Rounding::kDown;
  if (statement.take("rp")) return Rounding::kUp;
  return std::nullopt;
}

Type take_integer_type(Statement& statement) {
  const Type type = statement.take_type();
  if (!type.is_integer() || type.bits < 16) reject("it is unknown for this type");
  return type;
}

void require_type(Statement& statement, Type wanted) {
  if (statement.take_type() != wanted) reject("it is unknown for this type");
}

Scope take_scope(Statement& statement, Scope otherwise) {
  if (statement.take("cta")) return Scope::kBlock;
  if (statement.take("cluster")) return Scope::kCluster;
  return statement.take_any({"gpu", "sys"}).empty() ? otherwise : Scope::kDevice;
}

bool take_cache_hints(Statement& statement) {
  statement.take_any({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  statement.take_any({"L1::evict_normal", "L1::evict_unchanged", "L1::evict_first",
                      "L1::evict_last", "L1::no_allocate"});
  statement.take_any({"L2::64B", "L2::128B", "L2::256B"});
  return statement.take("L2::cache_hint");
}

Update take_update(Statement& statement) {
  using enum Update::Kind;
  static constexpr std::pair<Token, Update::Kind> kKinds[] = {
      {"add", kAdd},       {"min", kMin},           {"max", kMax},       {"and", kAnd},
      {"or", kOr},         {"xor", kXor},           {"inc", kIncrement}, {"dec", kDecrement},
      {"exch", kExchange}, {"cas", kCompareAndSwap}};
  for (const auto& [name, kind] : kKinds) {
    if (!statement.take(name)) continue;
    const Type type = statement.take_type();
    if (type.is_half()) statement.require("noftz");
    const bool is_known =
        type.is_integer() || (type.is_float() && kind == kAdd) || (type.is_half() && kind <= kMax);
    if (!is_known) reject("it is unknown for this type");
    return {kind, type};
  }
  reject("its operation is unknown");
}

Action no_effect() {
  return [](Warp&, LaneMask) {};
}

}  // namespace workbook::simulator
