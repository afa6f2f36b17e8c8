// A data-parallel trainer that existed before shardwise, and gains clipping in the lines marked "new".
// Each rank updates its own slice of the matrices, as in ZeRO, and all of the biases.
#include <span>

#include "../common/job.hpp"
#include "model.hpp"

namespace sw = shardwise;
struct dp {};  // new

namespace {

/// The trainer's own collectives, on a transport that moves bytes.
template <class Transport>
class Peers {
 public:
  explicit Peers(Transport transport) : transport_(std::move(transport)) {}

  [[nodiscard]] std::span<float> slice(std::span<float> all, int rank) const {
    const std::size_t piece = (all.size() + transport_.size() - 1) / transport_.size();
    const std::size_t first = std::min(all.size(), piece * rank);
    return all.subspan(first, std::min(piece, all.size() - first));
  }
  [[nodiscard]] std::span<float> own(std::span<float> all) const { return slice(all, transport_.rank()); }

  void reduce_scatter(std::span<float> all) {
    std::vector<float> incoming(own(all).size());
    for (int step = 1; step < transport_.size(); ++step) {
      shift(step, slice(all, after(step)), incoming);
      for (std::size_t i = 0; i < incoming.size(); ++i) own(all)[i] += incoming[i];
    }
  }

  void all_gather(std::span<float> all) {
    for (int step = 1; step < transport_.size(); ++step) shift(step, own(all), slice(all, after(-step)));
  }

  void all_reduce(std::span<float> all) {
    reduce_scatter(all);
    all_gather(all);
  }

 private:
  [[nodiscard]] int after(int step) const { return (transport_.rank() + transport_.size() + step) % transport_.size(); }

  void shift(int step, std::span<const float> out, std::span<float> in) {
    const sw::Send send{after(step), out.data(), out.size_bytes()};
    const sw::Receive receive{after(-step), in.data(), in.size_bytes()};
    transport_.exchange({&send, out.empty() ? 0U : 1U}, {&receive, in.empty() ? 0U : 1U});
  }

  Transport transport_;
};

void descend(std::span<float> values, std::span<const float> grads) {
  for (std::size_t i = 0; i < values.size(); ++i) values[i] -= 0.7F * grads[i];
}

std::string generate(Model& model, std::string text) {
  std::mt19937 random(3);
  while (text.size() < 100) {
    const auto& odds = model.predict(std::string_view(text).substr(text.size() - Model::context));
    text += static_cast<char>(std::discrete_distribution<int>(odds.begin(), odds.end())(random));
  }
  return text;
}

template <class Transport>
void train(const Transport& transport, const std::string& text, int steps) {
  constexpr int batch = 96;
  Peers peers(transport);
  Model model;
  const std::array matrices{&model.embedding, &model.hidden_weight, &model.output_weight};
  const std::array biases{&model.hidden_bias, &model.output_bias};

  auto mesh = sw::make_mesh<dp>({transport.size()}, transport);  // new
  sw::GradSet grads{mesh};                                       // new
  for (Parameter* p : matrices) {                                // new
    grads.add("matrix", sw::view<sw::Shard<0, dp>>(mesh, peers.own(p->grad), sw::shape(p->grad.size())));
  }
  for (Parameter* p : biases) grads.add("bias", p->grad);  // new

  std::mt19937 sampler(2);
  for (int step = 1; step <= steps; ++step) {
    for (Parameter* p : matrices) std::ranges::fill(p->grad, 0);
    for (Parameter* p : biases) std::ranges::fill(p->grad, 0);
    float loss = 0;
    for (int example = 0; example < batch; ++example) {
      const auto bytes = std::string_view(text).substr(sampler() % (text.size() - Model::context));
      if (example % transport.size() == transport.rank()) loss += model.learn(bytes, 1.0F / batch);
    }
    peers.all_reduce({&loss, 1});
    for (Parameter* p : matrices) peers.reduce_scatter(p->grad);
    for (Parameter* p : biases) peers.all_reduce(p->grad);

    const auto clip = sw::clip_grad_norm(mesh, 0.7F, grads);  // new
    if (!clip.finite) continue;                               // new

    for (Parameter* p : matrices) {
      descend(peers.own(p->value), peers.own(p->grad));
      peers.all_gather(p->value);
    }
    for (Parameter* p : biases) descend(p->value, p->grad);
    if (transport.rank() == 0 && (step == 1 || step == steps || step % 50 == 0)) {
      std::printf("step %4d of %d  loss %.4f  grad norm %.6f  scale %.3f\n", step, steps, loss, clip.norm, clip.scale);
      std::fflush(stdout);
    }
  }
  if (transport.rank() == 0) print_sample(generate(model, text.substr(0, Model::context)));
}

}  // namespace

int main(int argc, char** argv) {
  return report_errors([&] {
    const Flags flags(argc, argv, {{"text", ""}, {"steps", "400"}, {"ranks", "2"}, {"backend", "threads"}});
    const std::string text = read_text(flags.text("text"), Model::context + 1);
    const int steps = flags.count("steps");
    start_ranks(flags.text("backend"), flags.count("ranks"), [&](const auto& backend) { train(backend, text, steps); });
  });
}
