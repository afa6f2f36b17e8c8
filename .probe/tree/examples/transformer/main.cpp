// Trains the GPT on a text file: train_transformer --text FILE --steps N --dp A --tp B --backend threads|mpi|gloo
#include "../common/job.hpp"
#include "model.hpp"

int main(int argc, char** argv) {
  return report_errors([&] {
    const Flags flags(argc, argv, {{"text", ""}, {"steps", "30"}, {"dp", "1"}, {"tp", "1"}, {"backend", "threads"}});
    const gpt::Config config;
    const std::string text = read_text(flags.text("text"), config.context + 1);
    const int steps = flags.count("steps");
    const int dp_size = flags.count("dp");
    const int tp_size = flags.count("tp");
    gpt::require_fit(config, dp_size, tp_size);
#ifdef OPENBLAS_VERSION
    openblas_set_num_threads(1);  // the ranks are the parallelism
#endif

    start_ranks(flags.text("backend"), dp_size * tp_size, [&](const shardwise::AnyHostBackend& backend) {
      const auto mesh = shardwise::make_mesh<gpt::dp, gpt::tp>({dp_size, tp_size}, backend);
      gpt::Model<float> model(mesh, config);
      for (int step = 1; step <= steps; ++step) {
        const double loss = model.learn({mesh, config, text, step});
        const shardwise::StepResult result = model.context.optimizer.step({.max_norm = 1});
        if (mesh.rank() != 0) continue;
        std::printf("step %d loss %#.9g grad_norm %#.9g\n", step, loss, result.norm);
        std::fflush(stdout);
      }
      const std::string sample = model.generate(text.substr(0, config.context), 80);
      if (mesh.rank() == 0) print_sample(sample);
    });
  });
}
