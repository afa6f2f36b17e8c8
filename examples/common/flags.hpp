// The examples' flags. cxxopts parses them in flags.cpp, so that it is compiled only once.
#pragma once

#include <initializer_list>
#include <map>
#include <string>

struct Flag {
  const char* name;
  /// The default value, or an empty string for none.
  const char* fallback;
  const char* help;
};

/// Flags of the form `--name value`, over their defaults.
class Flags {
 public:
  /// Throws for an unknown flag or a missing value. With `--help`, it describes the program and ends it.
  Flags(int argc, char** argv, const std::string& summary, std::initializer_list<Flag> flags);

  /// Whether the flag has a value, given or by default.
  [[nodiscard]] bool has(const std::string& name) const { return !text(name).empty(); }
  [[nodiscard]] const std::string& text(const std::string& name) const { return values_.at(name); }
  /// Throws unless the value is a whole number above 0.
  [[nodiscard]] int count(const std::string& name) const;
  /// Throws unless the value is a finite number of 0 or more.
  [[nodiscard]] double number(const std::string& name) const;

 private:
  std::map<std::string, std::string> values_;
};
