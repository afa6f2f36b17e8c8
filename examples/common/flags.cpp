// Parses flags with cxxopts.
#include "flags.hpp"

#include <charconv>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

// <regex> would be most of this file's build time.
#define CXXOPTS_NO_REGEX
#include <cxxopts.hpp>

namespace {

template <class Number>
bool parse_whole_text(const std::string& text, Number& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc{} && end == text.data() + text.size();
}

}  // namespace

Flags::Flags(int argc, char** argv, const std::string& summary, std::initializer_list<Flag> flags) {
  cxxopts::Options options(argv[0], summary);
  options.set_width(120).add_options()("help", "Print this");
  for (const Flag& flag : flags) {
    const auto value = cxxopts::value<std::string>();
    if (*flag.fallback != '\0') value->default_value(flag.fallback);
    options.add_options()(flag.name, flag.help, value);
    values_[flag.name] = flag.fallback;
  }

  const auto misuse = [](const std::string& cause) { return std::runtime_error(cause + "; --help prints the usage"); };
  try {
    const cxxopts::ParseResult parsed = options.parse(argc, argv);
    if (parsed.count("help") > 0) {
      std::fputs(options.help().c_str(), stdout);
      std::exit(0);
    }
    for (const cxxopts::KeyValue& given : parsed.arguments()) {
      // An empty value, as from an unset variable, must not turn --save off without a word.
      if (given.value().empty() || given.value().starts_with("--")) throw misuse("--" + given.key() + " needs a value");
      values_[given.key()] = given.value();
    }
    if (!parsed.unmatched().empty()) throw misuse("\"" + parsed.unmatched()[0] + "\" belongs to no flag");
  } catch (const cxxopts::exceptions::parsing& error) {
    throw misuse(error.what());
  }
}

int Flags::count(const std::string& name) const {
  int value = 0;
  if (parse_whole_text(text(name), value) && value > 0) return value;
  throw std::runtime_error("--" + name + " needs a whole number above 0, but got \"" + text(name) + "\"");
}

double Flags::number(const std::string& name) const {
  double value = 0;
  if (parse_whole_text(text(name), value) && std::isfinite(value) && value >= 0) return value;
  throw std::runtime_error("--" + name + " needs a number of 0 or more, but got \"" + text(name) + "\"");
}
