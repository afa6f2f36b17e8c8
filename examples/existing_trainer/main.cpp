// A trainer that existed before shardwise, and becomes data-parallel in the lines marked "new".
// Its weights have the same bits on any number of ranks, as the hash that it prints shows.
#include <shardwise/train.hpp>  // new
#include <span>

#include "../common/flags.hpp"
#include "../common/job.hpp"
#include "../common/text.hpp"
#include "clip.hpp"  // new
#include "model.hpp"
#include "resume.hpp"  // new

namespace sw = shardwise;  // new
struct dp {};              // new

namespace {

constexpr int micro_batches = 6;  // in each step
constexpr int examples = 16;      // in each micro-batch

struct Data {
  std::string text;
  int poisoned_step;  // 0 for none
};

/// Adds one micro-batch's gradients to the model's buffers, and returns its part of the step's loss.
double learn(Model& model, const Data& data, int step, int micro_batch) {
  std::mt19937 sampler(step * micro_batches + micro_batch);
  const std::string_view text = data.text;
  // The poisoned micro-batch is one byte over and over, and weighs far too much, as after a fault in a loader.
  if (step == data.poisoned_step && micro_batch == 0) return model.learn(std::string(Model::context + 1, '~'), 1e4F);
  double loss = 0;
  for (int example = 0; example < examples; ++example)
    loss += model.learn(text.substr(sampler() % (text.size() - Model::context)), 1.0F / (micro_batches * examples));
  return loss;
}

std::string generate(Model& model, std::string text) {
  std::mt19937 random(3);
  while (text.size() < 100) {
    const auto& odds = model.predict(std::string_view(text).substr(text.size() - Model::context));
    text += static_cast<char>(std::discrete_distribution<int>(odds.begin(), odds.end())(random));
  }
  return text;
}

std::size_t hash_of_weights(Model& model) {
  std::string bytes;
  for (const auto& [name, p] : model.parameters())
    bytes.append(reinterpret_cast<const char*>(p->value.data()), std::span(p->value).size_bytes());
  return std::hash<std::string>{}(bytes);
}

void report(int step, int steps, double loss, const sw::StepResult& result) {
  if (step != 1 && step != steps && step % 100 != 0) return;
  std::printf("step %4d of %d  loss %.4f  grad norm %.6f  scale %.3f\n", step, steps, loss, result.norm, result.scale);
  std::fflush(stdout);
}

void train(const sw::AnyHostBackend& backend, const Data& data, int steps, const Flags& flags) {
  const std::string& resume_from = flags.text("resume");
  const std::string& save_to = flags.text("save");
  Model model;
  Clip clip(flags.text("clip"));  // new
  // [wrap]
  auto mesh = sw::make_mesh<dp>({backend.size()}, backend);                                // new
  sw::AdamW optimizer{mesh, {.lr = 0.01}};                                                 // new
  sw::DataParallel parallel{optimizer, sw::Partial<dp>{}};                                 // new
  for (const auto& [name, p] : model.parameters()) parallel.add(name, p->value, p->grad);  // new

  const int done = resume_from.empty() ? 0 : resume(mesh, clip.state_with(parallel.state()), resume_from);  // new
  for (int step = done + 1; step <= steps; ++step) {
    double loss = 0;
    // Micro-batch k goes to rank k mod n, one to a round.
    for (int first = 0; first < micro_batches; first += mesh.size()) {
      if (first > 0) parallel.accumulate();  // new
      if (first + mesh.rank() < micro_batches) loss += learn(model, data, step, first + mesh.rank());
    }
    const sw::StepResult result =
        parallel.step({.max_norm = clip.max_norm, .norm = {.adaptive = clip.adaptive}});  // new
    loss = sw::over_ranks<sw::Sum>(mesh, loss);                                           // new
    if (mesh.rank() == 0) report(step, steps, loss, result);
  }
  // [/wrap]
  if (done > steps) throw std::runtime_error(resume_from + " is at step " + std::to_string(done) + ", past --steps");
  if (!save_to.empty()) save_at(mesh, clip.state_with(parallel.state()), steps, save_to);  // new
  if (mesh.rank() != 0) return;
  print_sample(generate(model, data.text.substr(0, Model::context)));
  std::printf("hash of the weights: %016zx\n", hash_of_weights(model));
}

}  // namespace

int main(int argc, char** argv) {
  return report_errors([&] {
    const Flags flags(argc, argv, "Trains a small byte-level model on any number of ranks.",
                      {{"text", "", "The file to train on, in place of the manual"},
                       {"steps", "400", "The last step"},
                       {"ranks", "2", "The number of ranks, if they are threads"},
                       {"backend", "threads", "threads, mpi or gloo"},
                       {"save", "", "The folder for a checkpoint after the last step"},
                       {"resume", "", "The folder of a checkpoint to start from"},
                       {"clip", "fixed", "fixed, zclip, adagc or none"},
                       {"poison", "", "A step that gets one harmful micro-batch"}});
    if (flags.has("save") || flags.has("resume")) require_checkpoints();
    const Data data{read_text(flags.text("text"), Model::context + 1), flags.has("poison") ? flags.count("poison") : 0};
    const int steps = flags.count("steps");
    start_ranks(flags.text("backend"), flags.count("ranks"),
                [&](const auto& backend) { train(backend, data, steps, flags); });
  });
}
