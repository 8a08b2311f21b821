// Parses the PTX that LLVM writes. Registers, parameters and constants all become numbered slots.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <regex>
#include <stdexcept>
#include <string>
#include <vector>

namespace ptx {

using Bits = uint64_t;

struct Type {
  enum Kind : uint8_t { Unsigned, Signed, Float, Bfloat } kind;
  int width;
  /// 2 for a pair such as f16x2.
  int count = 1;
};

struct Operand {
  /// Several for a vector in braces.
  std::vector<size_t> slots;
  Bits offset = 0;
  bool isNegated = false;
};

struct Instruction {
  bool has(const char *modifier) const { return std::ranges::count(modifiers, modifier) > 0; }

  std::string text, name;
  /// Those after the name that are no types.
  std::vector<std::string> modifiers;
  std::vector<Type> types;
  Operand guard;
  std::vector<Operand> operands;
};

inline std::vector<std::string> matches(const std::string &text, const std::regex &pattern) {
  return {std::sregex_token_iterator(text.begin(), text.end(), pattern), {}};
}

class Program {
public:
  Program(const std::string &module, const std::string &name, bool withBody) : name(name) {
    size_t start = module.find(".entry " + name + "("), body = module.find("\n{", start);
    if (start == std::string::npos)
      throw std::runtime_error("the missing kernel " + name);
    static const std::regex parameter(R"(\.param [^,)]*)");
    for (const std::string &text : matches(module.substr(start, body - start), parameter)) {
      size_t slot = slotOf(matches(text, std::regex(R"(\w+)")).back());
      parameters.push_back({slot, text.find("64 ") != std::string::npos ? 8U : 4U,
                            text.find(".ptr") != std::string::npos});
    }
    for (size_t end = module.find("\n}", body), next;
         withBody && (next = module.find(';', body)) < end; body = next + 1)
      add(module.substr(body, next - body));
  }

  /// A name that no instruction writes, such as that of shared memory, stands for 0.
  size_t slotOf(const std::string &word) {
    auto [place, isNew] = slots.try_emplace(word, initial.size());
    bool isHexFloat = word.size() > 2 && word[0] == '0' && (word[1] == 'f' || word[1] == 'd');
    if (isNew)
      initial.push_back(isHexFloat ? std::strtoull(word.c_str() + 2, nullptr, 16)
                                   : std::strtoull(word.c_str(), nullptr, 0));
    return place->second;
  }

  struct Parameter {
    size_t slot, bytes;
    bool isPointer;
  };

  std::string name;
  std::vector<Parameter> parameters;
  std::vector<Instruction> instructions;
  /// The value of each slot. That of a label is the number of its instruction.
  std::vector<Bits> initial;

private:
  Operand operandOf(const std::string &text) {
    static const std::regex word(R"([-\w%$.]+)");
    std::vector<std::string> words = matches(text, word);
    Operand operand{{}, 0, text.find('!') != std::string::npos};
    if (text[0] == '[' && words.size() == 2) {
      operand.offset = std::strtoull(words[1].c_str(), nullptr, 0);
      words.pop_back();
    }
    for (const std::string &each : words)
      operand.slots.push_back(slotOf(each));
    return operand;
  }

  void add(std::string text) {
    static const std::regex comment("//.*"), label(R"(^[\s{}]*(\$\w+):)"),
        form(R"(^[\s{}]*(?:@(\S+)\s+)?([a-z][\w.]*)([^]*))"), part(R"(\w+)"),
        operand(R"(\{[^}]*\}|\[[^\]]*\]|[^\s,]+)"), type(R"((b|u|s|f|bf)(\d+)(x2)?)");
    text = std::regex_replace(text, comment, "");
    std::smatch found;
    for (; std::regex_search(text, found, label); text = found.suffix()) {
      size_t slot = slotOf(found[1]);
      initial[slot] = instructions.size();
    }
    if (!std::regex_match(text, found, form))
      return;
    Instruction &added = instructions.emplace_back();
    added.text = found[2].str() + found[3].str();
    if (found[1].matched)
      added.guard = operandOf(found[1]);
    for (const std::string &each : matches(found[3], operand))
      added.operands.push_back(operandOf(each));
    for (const std::string &each : matches(found[2], part)) {
      static const std::map<std::string, Type::Kind> kinds{{"b", Type::Unsigned},
                                                           {"u", Type::Unsigned},
                                                           {"s", Type::Signed},
                                                           {"f", Type::Float},
                                                           {"bf", Type::Bfloat}};
      if (std::smatch parts; added.name.empty())
        added.name = each;
      else if (each == "pred")
        added.types.push_back({Type::Unsigned, 1});
      else if (std::regex_match(each, parts, type))
        added.types.push_back({kinds.at(parts[1]), std::stoi(parts[2]), parts[3].matched ? 2 : 1});
      else
        added.modifiers.push_back(each);
    }
  }

  std::map<std::string, size_t> slots;
};

} // namespace ptx
