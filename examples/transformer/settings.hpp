// What the flags ask for, read and checked before any rank starts.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "config.hpp"

namespace llama {

struct Settings {
  Config config;
  std::vector<std::int32_t> tokens;
  std::filesystem::path model;      // empty for the random byte-level model
  std::filesystem::path export_to;  // empty for no export
  std::string backend;
  int dp_size = 1;
  int tp_size = 1;
  int steps = 0;
  double lr = 0;
  int sample_bytes = 0;
};

/// Reads the flags, the model's config and the tokens, and makes the folder to export to. Throws for any bad input.
Settings read_settings(int argc, char** argv);

}  // namespace llama
