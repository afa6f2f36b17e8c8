// Trains the Llama of main.cpp on CUDA, with one GPU for each rank.
#include "../common/job.hpp"
#include "train.hpp"

int main(int argc, char** argv) {
  return report_errors([&] {
    const llama::Settings settings = llama::read_settings(argc, argv);
    start_ranks(settings.backend, settings.dp_size * settings.tp_size, [&](const shardwise::AnyHostBackend& backend) {
      llama::Rank rank(backend, settings.dp_size, settings.tp_size);
      llama::train(rank, settings);
    });
  });
}
