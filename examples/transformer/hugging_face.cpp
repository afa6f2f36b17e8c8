// Reads and writes config.json as transformers 4 and 5 do.
#include "hugging_face.hpp"

#include <unistd.h>

#include <climits>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string>

#include "../common/text.hpp"
#include "refuse.hpp"

namespace llama {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

Json read_json(const fs::path& path) {
  Json json = Json::parse(read_file(path, "model's config"), nullptr, false);
  if (!json.is_object()) refuse(path.string(), " is not a valid JSON object");
  return json;
}

/// The fields of one JSON object. A null counts as a missing field.
struct Fields {
  Json object;
  fs::path file;

  [[nodiscard]] Json get(const char* key, const Json& fallback = nullptr) const {
    const auto found = object.find(key);
    return found == object.end() || found->is_null() ? fallback : *found;
  }

  void require(const char* key, bool holds, const std::string& expected) const {
    if (holds) return;
    refuse(file.string(), ": ", key, " is ", get(key).is_null() ? "missing" : get(key).dump(), ", but this trainer ",
           expected);
  }

  void require_if_present(const char* key, const Json& value) const {
    require(key, get(key, value) == value, "supports only " + value.dump());
  }

  [[nodiscard]] int count(const char* key, const Json& fallback = nullptr) const {
    const Json value = get(key, fallback);
    require(key, value.is_number_integer() && value > 0 && value < INT_MAX, "needs a whole number above 0");
    return value;
  }

  [[nodiscard]] double positive(const char* key, double fallback) const {
    const Json value = get(key, fallback);
    require(key, value.is_number() && value > 0, "needs a number above 0");
    return value;
  }
};

/// transformers 4 has rope_theta beside rope_scaling, and transformers 5 has it inside rope_parameters.
double read_rope_theta(const Fields& fields) {
  fields.require_if_present("partial_rotary_factor", 1);
  double theta = fields.positive("rope_theta", 10000);
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    const Fields rope{fields.get(key, Json::object()), fields.file};
    const bool is_plain = rope.object.is_object() && rope.get("rope_type", rope.get("type", "default")) == "default";
    fields.require(key, is_plain, "supports no rope scaling");
    rope.require_if_present("partial_rotary_factor", 1);
    theta = rope.positive("rope_theta", theta);
  }
  return theta;
}

int read_padding_token(const Fields& fields, int vocabulary) {
  const Json token = fields.get("pad_token_id");
  if (token.is_null()) return -1;
  fields.require("pad_token_id", token.is_number_integer() && token >= -vocabulary && token < vocabulary,
                 "needs an id in the vocabulary");
  // As in PyTorch, a negative one counts from the end.
  return token < 0 ? token.get<int>() + vocabulary : token.get<int>();
}

Json describe(const Config& config) {
  return {{"architectures", {"LlamaForCausalLM"}},
          {"model_type", "llama"},
          {"dtype", "float32"},
          {"vocab_size", config.vocabulary},
          {"hidden_size", config.width},
          {"intermediate_size", config.hidden},
          {"num_hidden_layers", config.layers},
          {"num_attention_heads", config.heads},
          {"num_key_value_heads", config.key_heads},
          {"head_dim", config.head_width},
          {"max_position_embeddings", config.longest_context},
          {"rope_theta", config.rope_theta},
          {"rms_norm_eps", config.norm_eps},
          {"tie_word_embeddings", config.tied}};
}

Json exported_config(const Settings& settings) {
  Json json = settings.model.empty() ? describe(settings.config) : read_json(settings.model / "config.json");
  // from_pretrained loads in the config's type, and 16 bits would round small updates away.
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (json.contains(key)) json[key] = "float32";
  }
  return json;
}

bool goes_with_the_model(const std::string& name) {
  for (const char* start : {"tokenizer", "vocab.", "merges.", "special_tokens_map.", "added_tokens.", "chat_template.",
                            "generation_config."}) {
    if (name.starts_with(start)) return true;
  }
  return false;
}

}  // namespace

Config read_config(const fs::path& folder) {
  const Fields fields{read_json(folder / "config.json"), folder / "config.json"};
  fields.require("model_type", fields.get("model_type") == "llama", "supports only \"llama\"");
  fields.require("quantization_config", fields.get("quantization_config").is_null(), "needs unquantized weights");
  fields.require_if_present("hidden_act", "silu");
  fields.require_if_present("attention_bias", false);
  fields.require_if_present("mlp_bias", false);
  fields.require_if_present("attention_dropout", 0);

  Config config;
  config.vocabulary = fields.count("vocab_size");
  config.width = fields.count("hidden_size");
  config.hidden = fields.count("intermediate_size");
  config.layers = fields.count("num_hidden_layers");
  config.heads = fields.count("num_attention_heads");
  config.key_heads = fields.count("num_key_value_heads", config.heads);
  config.head_width = fields.count("head_dim", config.width / config.heads);
  config.longest_context = fields.count("max_position_embeddings", 2048);
  config.rope_theta = read_rope_theta(fields);
  config.norm_eps = fields.positive("rms_norm_eps", 1e-6);
  config.padding_token = read_padding_token(fields, config.vocabulary);
  const Json tied = fields.get("tie_word_embeddings", false);
  fields.require("tie_word_embeddings", tied.is_boolean(), "needs true or false");
  config.tied = tied;
  fields.require("num_key_value_heads", config.heads % config.key_heads == 0, "needs a divisor of num_attention_heads");
  fields.require("head_dim", config.head_width % 2 == 0, "needs heads of an even width");
  return config;
}

void prepare_export(const Settings& settings) {
  const fs::path& folder = settings.export_to;
  if (folder.extension() == ".safetensors") refuse("--export needs a folder, but ", folder.string(), " names a file");
  std::error_code error;
  fs::create_directories(folder, error);
  if (std::error_code ignored; fs::equivalent(folder, settings.model, ignored))
    refuse("--export ", folder.string(), " is the folder of --model, whose weights it would overwrite");
  if (error || access(folder.c_str(), W_OK | X_OK) != 0)
    refuse("cannot write to the folder ", folder.string(), error ? ": " + error.message() : "");

  // A rerun may replace its own export, but nothing else.
  const bool has_config = fs::exists(folder / "config.json");
  const bool has_weights =
      fs::exists(folder / "model.safetensors") || fs::exists(folder / "model.safetensors.index.json");
  if (has_config ? read_json(folder / "config.json") != exported_config(settings) : has_weights)
    refuse("--export ", folder.string(), " holds another model; remove it, or name another folder");
}

void export_config_and_tokenizer(const Settings& settings) {
  // A file in the Hugging Face cache is a link, and writing through it would change other snapshots too.
  const auto write = [&](const fs::path& name, const std::string& bytes) {
    const fs::path path = settings.export_to / name;
    fs::remove(path);
    std::ofstream file(path, std::ios::binary);
    if (!(file << bytes << std::flush)) refuse("cannot write ", path.string());
  };
  write("config.json", exported_config(settings).dump(2) + "\n");
  if (settings.model.empty()) return;
  for (const fs::directory_entry& entry : fs::directory_iterator(settings.model)) {
    if (entry.is_regular_file() && goes_with_the_model(entry.path().filename()))
      write(entry.path().filename(), read_file(entry.path(), "tokenizer's file"));
  }
}

}  // namespace llama
