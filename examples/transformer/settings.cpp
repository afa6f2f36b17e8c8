// Turns the flags and the files that they name into settings.
#include "settings.hpp"

#include <algorithm>
#include <bit>
#include <climits>
#include <cstring>

#include "../common/flags.hpp"
#include "../common/text.hpp"
#include "hugging_face.hpp"
#include "refuse.hpp"

namespace llama {
namespace {

Flags parse_flags(int argc, char** argv) {
  return {argc,
          argv,
          "Fine-tunes a Hugging Face Llama, or without --model, trains a small random one on the bytes of a text.",
          {{"model", "", "A folder with config.json and safetensors weights"},
           {"tokens", "", "A file of little-endian int32 token ids, which make_tokens.py writes"},
           {"text", "", "Without --model, a file to train on in place of the manual"},
           {"export", "", "A folder for the trained model, which from_pretrained opens"},
           {"steps", "30", "The number of steps"},
           {"dp", "1", "Data-parallel ranks"},
           {"tp", "1", "Tensor-parallel ranks"},
           {"backend", "threads", "threads, mpi or gloo"},
           {"batch", "", "Sequences in a step (default: 4 with --model, else 16)"},
           {"context", "", "Tokens in a sequence (default: 128 with --model, else 32)"},
           {"lr", "", "The learning rate (default: 2e-5 with --model, else 3e-3)"},
           {"experts", "", "Without --model, this many experts replace the last perceptron"},
           {"sample", "80", "Without --model, the number of bytes to generate at the end"}}};
}

void require_flags_go_together(const Flags& flags) {
  if (flags.has("text") && flags.has("tokens")) refuse("pass --text or --tokens, but not both");
  if (flags.has("model") && !flags.has("tokens"))
    refuse("--model needs --tokens; examples/transformer/make_tokens.py makes that file from a text");
  if (flags.has("experts") && flags.has("model")) refuse("--experts is for the random model, so it takes no --model");
  if (flags.has("experts") && flags.has("export"))
    refuse("--export cannot be used with --experts, since transformers has no Llama with experts");
}

Config choose_config(const Flags& flags) {
  Config config;
  if (flags.has("model")) {
    config = read_config(flags.text("model"));
    config.batch = 4;
    config.context = std::min(128, config.longest_context);
  }
  if (flags.has("batch")) config.batch = flags.count("batch");
  if (flags.has("context")) config.context = flags.count("context");
  if (flags.has("experts")) config.experts = flags.count("experts");
  if (config.context > config.longest_context)
    refuse("--context ", config.context, " is above the model's max_position_embeddings, ", config.longest_context);
  if (config.batch > INT_MAX / config.context) refuse("--batch times --context must be below 2^31");
  if (flags.has("experts") && config.experts < experts_per_token)
    refuse("--experts must be at least ", experts_per_token, ", since each token goes to that many");
  return config;
}

void require_mesh_fits(const Config& config, int dp_size, int tp_size) {
  if (dp_size > config.batch) {
    refuse("the mesh does not fit the batch: --dp ", dp_size, " is more than its ", config.batch,
           " sequences; raise --batch");
  }
  if (config.key_heads % tp_size != 0) {
    refuse("the mesh does not fit the model: --tp ", tp_size, " must divide the number of heads for keys and values, ",
           config.key_heads);
  }
}

std::vector<std::int32_t> read_tokens(const std::string& path, const Config& config) {
  static_assert(std::endian::native == std::endian::little);
  const std::string bytes = read_file(path, "token file");
  if (bytes.size() % sizeof(std::int32_t) != 0)
    refuse("the token file ", path, " has ", bytes.size(), " bytes, which is not a whole number of int32 ids");
  std::vector<std::int32_t> tokens(bytes.size() / sizeof(std::int32_t));
  if (std::ssize(tokens) <= config.context) {
    refuse("the token file ", path, " is too short: it has ", tokens.size(), " tokens, and --context ", config.context,
           " needs ", config.context + 1);
  }
  std::memcpy(tokens.data(), bytes.data(), bytes.size());
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] < 0 || tokens[i] >= config.vocabulary)
      refuse("token ", i, " of ", path, " is ", tokens[i], ", but the model has the ids 0 to ", config.vocabulary - 1);
  }
  return tokens;
}

std::vector<std::int32_t> read_bytes_as_tokens(const std::string& path, const Config& config) {
  std::vector<std::int32_t> tokens;
  for (const unsigned char byte : read_text(path, config.context + 1)) tokens.push_back(byte);
  return tokens;
}

}  // namespace

Settings read_settings(int argc, char** argv) {
  const Flags flags = parse_flags(argc, argv);
  require_flags_go_together(flags);
  const Config config = choose_config(flags);
  // With no warm-up, a trained model needs a rate that is small beside its weights.
  const double default_lr = flags.has("model") ? 2e-5 : 3e-3;
  Settings settings{.config = config,
                    .tokens = flags.has("tokens") ? read_tokens(flags.text("tokens"), config)
                                                  : read_bytes_as_tokens(flags.text("text"), config),
                    .model = flags.text("model"),
                    .export_to = flags.text("export"),
                    .backend = flags.text("backend"),
                    .dp_size = flags.count("dp"),
                    .tp_size = flags.count("tp"),
                    .steps = flags.count("steps"),
                    .lr = flags.has("lr") ? flags.number("lr") : default_lr,
                    .sample_bytes = flags.count("sample")};
  require_mesh_fits(config, settings.dp_size, settings.tp_size);
  if (flags.has("export")) prepare_export(settings);
  return settings;
}

}  // namespace llama
