// One rank's run: load, train, report and export.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>
#include <shardwise/checkpoint.hpp>
#include <string>
#include <vector>

#include "../common/text.hpp"
#include "hugging_face.hpp"
#include "model.hpp"
#include "refuse.hpp"
#include "settings.hpp"

namespace llama {

inline void load_weights(const Context& context, const std::filesystem::path& folder) {
  const sw::LoadResult loaded =
      sw::load(context.rank.mesh, context.weights, folder, {.cast = true, .ignore_extra = true});
  for (const std::string& name : loaded.extra) {
    // Older checkpoints store the rotary frequencies, which follow from the config.
    if (!name.ends_with(".inv_freq"))
      refuse(folder.string(), " has ", name, ", which its config.json does not describe");
  }
}

/// Continues the start of the text. Every rank draws the same bytes.
inline std::string generate(const Context& context, Model<float>& model, const Settings& settings) {
  const Config& config = context.config;
  std::vector<std::int32_t> text(settings.tokens.begin(), settings.tokens.begin() + config.context);
  std::mt19937 random(1);
  for (int i = 0; i < settings.sample_bytes; ++i) {
    const Sequences latest = cut_sequences(context, text, 1, [i](std::int64_t /*sequence*/) { return i; });
    const auto logits =
        sw::to_host(sw::redistribute<sw::Replicate<dp>, sw::Replicate<tp>>(context.rank.mesh, model.logits(latest)));
    const auto last = logits.elements().last(config.vocabulary);
    const float peak = *std::max_element(last.begin(), last.end());
    std::vector<double> odds;
    for (const float logit : last) odds.push_back(std::exp(logit - peak));
    text.push_back(std::discrete_distribution<int>(odds.begin(), odds.end())(random));
  }
  return {text.begin(), text.end()};
}

inline void report_step(const Settings& settings, int step, double loss, const sw::StepResult& result, double seconds) {
  std::printf("step %d loss %#.9g grad_norm %#.9g", step, loss, result.norm);
  // The random model's steps take milliseconds, and without their times its output is repeatable.
  if (!settings.model.empty()) std::printf(" (%.3f s, %d to go)", seconds, settings.steps - step);
  std::printf("\n");
  std::fflush(stdout);
}

inline void train(Rank& rank, const Settings& settings) {
  const Config& config = settings.config;
  const bool prints = rank.mesh.rank() == 0;
  const bool is_random = settings.model.empty();
  Context context{.rank = rank, .config = config, .random_weights = is_random};
  context.optimizer.group().lr = settings.lr;
  Model<float> model(context);
  if (!is_random) load_weights(context, settings.model);
  if (prints) {
    std::printf("%d layers of width %d; %d steps of %d x %d tokens, out of %zu; learning rate %g\n", config.layers,
                config.width, settings.steps, config.batch, config.context, settings.tokens.size(), settings.lr);
    std::fflush(stdout);
  }

  for (int step = 1; step <= settings.steps; ++step) {
    const auto start = std::chrono::steady_clock::now();
    const double loss = model.learn(batch_at(context, settings.tokens, step));
    const sw::StepResult result = context.parallel.step({.max_norm = 1});
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    if (prints) report_step(settings, step, loss, result, time.count());
    // In f32 there is no loss scale to lower, so later steps would fail as well.
    if (result.skipped) refuse("the gradient of step ", step, " is not finite; try a lower --lr");
  }

  // Batches differ too much for a few steps' losses to show progress, so the first is measured again.
  const double loss = model.loss(batch_at(context, settings.tokens, 1));
  if (prints) std::printf("the loss on the first batch is now %#.9g\n", loss);
  if (!settings.export_to.empty()) {
    // The config goes first, so that a rerun knows the folder as its own even if this one is stopped.
    if (prints) export_config_and_tokenizer(settings);
    sw::save(rank.mesh, context.weights, settings.export_to, {.replace = true});
    if (prints) std::printf("exported to %s\n", settings.export_to.c_str());
  }
  if (is_random) {
    const std::string sample = generate(context, model, settings);
    if (prints) print_sample(sample);
  }
}

}  // namespace llama
