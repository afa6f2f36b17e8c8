// Imports a GPT-2 from Hugging Face onto a 2 x 2 mesh, and exports it again in a form that transformers reads. Build
// the target convert_checkpoint, and run it with --from FOLDER --to FOLDER [--type f32|bf16] [--file-bytes N].
#include <cstdint>
#include <print>
#include <shardwise/checkpoint.hpp>
#include <string>
#include <vector>

#include "common/flags.hpp"
#include "common/job.hpp"

namespace sw = shardwise;
struct dp {};
struct tp {};

namespace {

using Mesh = sw::Mesh<sw::Axes<dp, tp>, sw::Threads>;
/// It keeps f32 weights, and splits each along dp, besides any split along tp that `add` names.
using Params = sw::ShardedParams<Mesh, dp, sw::Resident<sw::Cpu>>;

/// Some GPT-2 files have "transformer." before each name. The names in this program have nothing.
std::string prefix_in(const std::vector<sw::TensorInfo>& tensors) {
  for (const sw::TensorInfo& tensor : tensors) {
    if (tensor.name == "wte.weight") return "";
    if (tensor.name == "transformer.wte.weight") return "transformer.";
  }
  throw std::runtime_error("the checkpoint has no wte.weight, so it is not a GPT-2");
}

/// A block's first matrices are split by columns, and the others by rows, as tensor parallelism has them.
void add_weight(Params& params, const std::string& name, const std::vector<std::int64_t>& shape) {
  if (shape.size() == 1) {
    params.add<float>(name, sw::shape(shape[0]));
  } else if (name.ends_with("c_attn.weight") || name.ends_with("c_fc.weight")) {
    params.add<float, sw::Shard<1, tp>>(name, sw::shape(shape[0], shape[1]));
  } else {
    params.add<float, sw::Shard<0, tp>>(name, sw::shape(shape[0], shape[1]));
  }
}

void convert(const Mesh& mesh, const std::string& source, const std::string& target, sw::DType type,
             std::int64_t file_bytes) {
  // A trainer would know its shapes. This program takes them from the headers, which are all that the list reads.
  const std::vector<sw::TensorInfo> tensors = sw::list_tensors(source);
  const std::string prefix = prefix_in(tensors);
  Params params{mesh};
  for (const sw::TensorInfo& tensor : tensors) {
    // Older files also have attention masks and constants, which are not weights.
    const bool is_weight = tensor.shape.size() == 1 || tensor.shape.size() == 2;
    if (is_weight && tensor.name.starts_with(prefix))
      add_weight(params, tensor.name.substr(prefix.size()), tensor.shape);
  }

  // [convert]
  const auto stored_name = [&](const std::string& name) { return prefix + name; };
  const sw::LoadResult loaded =
      sw::load(mesh, params.state(), source, {.rename = stored_name, .cast = true, .ignore_extra = true});
  sw::save(mesh, params.state(), target, {.rename = stored_name, .cast = type, .max_file_bytes = file_bytes});
  // [/convert]

  const auto block = params.state().find("wte.weight")->local_shape();
  std::println("rank {} held {} x {} of the embedding", mesh.rank(), block[0], block[1]);
  if (mesh.rank() != 0) return;
  for (const std::string& name : loaded.extra) std::println("left out {}", name);
}

}  // namespace

int main(int argc, char** argv) {
  return report_errors([&] {
    const Flags flags(argc, argv, "Imports a GPT-2 onto a 2 x 2 mesh, and exports it again.",
                      {{"from", "", "The folder of a Hugging Face GPT-2"},
                       {"to", "", "The folder to write"},
                       {"type", "f32", "f32 or bf16"},
                       {"file-bytes", "2000000000", "The most data in one file"}});
    if (!flags.has("from") || !flags.has("to")) throw std::runtime_error("--from and --to each need a folder");
    if (flags.text("type") != "f32" && flags.text("type") != "bf16") throw std::runtime_error("--type is f32 or bf16");
    const sw::DType type = flags.text("type") == "f32" ? sw::DType::f32 : sw::DType::bf16;
    const int file_bytes = flags.count("file-bytes");
    sw::run_ranks(4, [&](const sw::Threads& backend) {
      convert(sw::make_mesh<dp, tp>({2, 2}, backend), flags.text("from"), flags.text("to"), type, file_bytes);
    });
    std::println("Put the model's config.json beside the weights, and transformers can load them.");
  });
}
