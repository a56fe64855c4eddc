/**
 * @file
 * @brief Turns the bodies of a kernel and of the functions that it calls into a Program.
 */
#include <algorithm>

#include "simulator/instructions/opcodes.h"
#include "simulator/ptx/control_flow.h"
#include "simulator/ptx/debugging.h"
#include "simulator/ptx/source_lines.h"
#include "simulator/ptx/statement.h"

namespace workbook::simulator {
namespace {

/// Decodes one function onto the end of the program.
class FunctionDecoder {
 public:
  FunctionDecoder(Symbols& symbols, SourceLines& lines, std::uint32_t index)
      : symbols_(symbols),
        lines_(lines),
        program_(symbols.program()),
        function_(program_.module->functions[index]),
        routine_(program_.routines.at(index)) {}

  void decode() {
    symbols_.begin_function(routine_);
    lines_.begin_function();
    routine_.entry = next_pc();
    routine_.results = declare_parameters(function_.results);
    routine_.parameters = declare_parameters(function_.parameters);
    read_directives();
    for (TokenReader reader(function_.body); !reader.done();) read_item(reader);

    // Control may run off the end, and a label may stand there.
    static constexpr Token kReturn[] = {"ret", ";"};
    TokenReader final_return(kReturn);
    read_instruction(final_return);

    routine_.end_slot = program_.slots;
    resolve_jumps();
    rank_instructions(program_.code, routine_.entry);
    for (const Pc pc : strong_reads_) {
      Instruction& read = program_.code[pc];
      read.reads_flag = decides_branch(program_.code, pc);
      read.is_result_used = is_result_used(program_.code, routine_.entry, pc);
      // The loop round a function's read may be in its caller.
      const bool may_poll = read.reads_flag || (read.is_atomic && read.is_result_used);
      if (may_poll && (routine_.entry != 0 || may_repeat(program_.code, pc)))
        program_.may_wait_for_blocks = true;
    }
  }

 private:
  struct Jump {
    Pc from;
    Token label;
    std::vector<std::size_t> scopes;
  };

  Pc next_pc() const { return static_cast<Pc>(program_.code.size()); }

  std::vector<Extent> declare_parameters(std::span<const Token> tokens) {
    const Space space = function_.is_kernel ? Space::kParameter : Space::kCallParameter;
    std::vector<Extent> extents;
    for (TokenReader reader(tokens); !reader.done(); reader.accept(",")) {
      reader.expect(".param");
      extents.push_back(symbols_.declare_variable(read_declaration(reader), space));
    }
    return extents;
  }

  void read_directives() {
    for (TokenReader reader(function_.directives); !reader.done();) {
      const Token word = reader.next();
      std::vector<std::uint64_t> sizes;
      while (reader.at_number()) {
        sizes.push_back(reader.integer(UINT16_MAX));
        reader.accept(",");
      }
      sizes.resize(3, 1);
      if (word == ".maxntid") {
        program_.max_threads = sizes[0] * sizes[1] * sizes[2];
      } else if (word == ".reqntid") {
        program_.required_block = sizes;
      } else if (word == ".reqnctapercluster") {
        program_.required_cluster = dim3(sizes[0], sizes[1], sizes[2]);
      } else if (word == ".explicitcluster") {
        program_.needs_cluster = true;
      } else if (word == ".maxclusterrank") {
        program_.max_cluster_blocks = sizes[0];
      } else if (word == ".minnctapersm") {
        program_.min_blocks_per_sm = sizes[0];
      } else if (word == ".maxnreg") {
        program_.max_registers = sizes[0];
      } else if (word != ".noreturn") {
        reject(text("the directive `", word, "` is unknown"));
      }
    }
  }

  void read_item(TokenReader& reader) {
    if (reader.accept("{")) return symbols_.open_scope();
    if (reader.accept("}")) return symbols_.close_scope();
    if (reader.accept(";")) return;
    if (reader.accept(".loc")) return lines_.read_loc(reader);
    if (reader.accept(".pragma")) return reader.skip_past(";");
    if (reader.accept(".reg")) return read_registers(reader);
    if (reader.accept(".local")) return read_variable(reader, Space::kLocal);
    if (reader.accept(".shared")) return read_variable(reader, Space::kShared);
    if (reader.accept(".param")) return read_variable(reader, Space::kCallParameter);
    if (reader.peek(1) == ":") return read_label(reader);
    read_instruction(reader);
  }

  void read_registers(TokenReader& reader) {
    const Token word = reader.next();
    const std::optional<Type> type = type_named(word.substr(1));
    if (!type) reject(text("registers of type `", word, "` are unknown"));
    do {
      const Token name = reader.name();
      if (reader.accept("<")) {
        symbols_.declare_registers(name, reader.integer(UINT32_MAX), *type);
        reader.expect(">");
      } else {
        symbols_.declare_register(name, *type);
      }
    } while (reader.accept(","));
    reader.expect(";");
  }

  void read_variable(TokenReader& reader, Space space) {
    symbols_.declare_variable(read_declaration(reader), space);
    reader.expect(";");
  }

  void read_label(TokenReader& reader) {
    const Token name = reader.name();
    reader.expect(":");
    if (reader.accept(".callprototype"))
      return reader.skip_past(";");  // `call` checks sizes itself.
    if (reader.accept(".branchtargets")) {
      std::vector<Token>& table = tables_[name] = {};
      do table.push_back(reader.name());
      while (reader.accept(","));
      return reader.expect(";");
    }
    if (!labels_.try_emplace({symbols_.scope_numbers().back(), name}, next_pc()).second) {
      reject(text("the label `", name, "` appears twice"));
    }
  }

  void read_instruction(TokenReader& reader) {
    Instruction instruction{.where = lines_.current()};
    instruction.is_in_memcpy_async = lines_.is_in_memcpy_async();
    if (reader.accept("@")) {
      instruction.guard_negated = reader.accept("!");
      const Symbol guard = symbols_.find(reader.name());
      if (!guard.is_writable) reject("a guard is not a register");
      instruction.guard = guard.address.base;
    }
    Statement statement(reader, symbols_, instruction);
    try {
      instruction.action = decode_statement(statement);
      statement.finish();
    } catch (const BadPtx& error) {
      reject(text("cannot run `", statement.spelling(), "`: ", error.reason));
    }
    if (instruction.guard != kZeroSlot) instruction.ends_path = false;
    if (statement.is_strong_read) strong_reads_.push_back(next_pc());
    for (const Token name : statement.labels) {
      const auto table = tables_.find(name);
      for (const Token label : table != tables_.end() ? table->second : std::vector{name}) {
        jumps_.push_back({next_pc(), label, symbols_.scope_numbers()});
      }
    }
    program_.code.push_back(std::move(instruction));
  }

  /// Inline assembly repeats its labels, so each jump takes the one in its innermost scope.
  void resolve_jumps() {
    for (const Jump& jump : jumps_) {
      auto found = labels_.end();
      for (const std::size_t scope : jump.scopes) {
        if (const auto label = labels_.find({scope, jump.label}); label != labels_.end())
          found = label;
      }
      if (found == labels_.end()) reject(text("the label `", jump.label, "` is missing"));
      program_.code[jump.from].targets.push_back(found->second);
    }
  }

  Symbols& symbols_;
  SourceLines& lines_;
  Program& program_;
  const Function& function_;
  Routine& routine_;
  std::map<std::pair<std::size_t, Token>, Pc> labels_;
  std::map<Token, std::vector<Token>> tables_;
  std::vector<Jump> jumps_;
  std::vector<Pc> strong_reads_;
};

}  // namespace

Program decode_kernel(const Module& module, std::string_view name) {
  Program program{.module = &module, .name = demangle(name)};
  Symbols symbols(program);
  SourceLines lines(module);
  try {
    const auto kernel = module.find_function(name);
    if (!kernel || !module.functions[*kernel].is_kernel) reject("the kernel is not in the PTX");
    program.kernel = *kernel;
    symbols.require_function(*kernel);
    while (const auto index = symbols.next_function()) {
      if (index != kernel && module.functions[*index].is_kernel)
        reject("a kernel refers to another kernel");
      FunctionDecoder(symbols, lines, *index).decode();
    }
  } catch (const BadPtx& error) {
    stop(FaultKind::kUnsupported, lines.current().source_line(), "",
         text(error.reason, ". The kernel `", program.name, "` may still be right on a GPU."));
  }
  symbols.place_dynamic_shared();
  mark_debugging(program);
  program.where = lines.first();
  return program;
}

}  // namespace workbook::simulator
