// A Hugging Face model folder, apart from its weights: the config and the tokenizer's files.
#pragma once

#include <filesystem>

#include "settings.hpp"

namespace llama {

/// Reads the folder's config.json. Throws if it asks for anything that this model would compute differently.
Config read_config(const std::filesystem::path& folder);

/// Makes the folder to export to. Throws now, before any training, if the export could not or should not go there.
void prepare_export(const Settings& settings);

/// Writes config.json to that folder, and copies the tokenizer's files from the model that was loaded.
void export_config_and_tokenizer(const Settings& settings);

}  // namespace llama
