// Reads and prints text.
#include "text.hpp"

#include <cstdio>
#include <fstream>
#include <set>
#include <sstream>
#include <stdexcept>
#include <utility>

std::string read_file(const std::filesystem::path& path, const std::string& kind) {
  const std::ifstream file(path, std::ios::binary);
  if (!file || std::filesystem::is_directory(path))
    throw std::runtime_error("cannot read the " + kind + " " + path.string());
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return std::move(bytes).str();
}

std::string read_text(const std::string& path, std::size_t at_least) {
  std::set<std::filesystem::path> files{path};
  if (path.empty()) {
    files.clear();
    for (const auto& entry : std::filesystem::directory_iterator(SHARDWISE_DOCS)) {
      if (entry.path().extension() == ".md") files.insert(entry.path());
    }
  }
  std::string text;
  for (const auto& file : files) text += read_file(file, "text file");
  if (text.size() < at_least) {
    throw std::runtime_error("the text file " + path + (text.empty() ? " is empty" : " is too short") + ": it has " +
                             std::to_string(text.size()) + " bytes, and training needs " + std::to_string(at_least));
  }
  return text;
}

void print_sample(const std::string& sample) {
  std::string shown;
  for (const char c : sample) shown += c >= ' ' && c <= '~' ? c : ' ';
  std::printf("sample: %s\n", shown.c_str());
}
