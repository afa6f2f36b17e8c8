// Cost against the number of tensors, and, simulated, against the number of ranks.
#include <cstring>

#include "harness.hpp"

namespace {

/// Plays rank 0, the busiest, of many. It moves nothing: every peer seems to say what this rank last said.
class Recording {
 public:
  using device = sw::Cpu;

  struct Tape {
    std::vector<std::byte> last_said;
    std::size_t received = 0;
    std::size_t calls = 0;
    std::size_t bytes_off_node = 0;  // that all the ranks of one node send
  };

  Recording(int size, std::shared_ptr<Tape> tape) : size_(size), tape_(std::move(tape)) {}

  [[nodiscard]] static int rank() { return 0; }
  [[nodiscard]] int size() const { return size_; }

  /// As NCCL's are, its rounds are bounded only by the scratch.
  [[nodiscard]] static std::size_t round_bytes() { return std::size_t{1} << 30; }
  [[nodiscard]] static bool offers(const sw::NativeCollective& call) { return call.sums(); }

  /// Counts a reduce-scatter as a ring's, of which one link leaves each node.
  void run(const sw::NativeCollective& call) {
    ++tape_->calls;
    if (size_ > ranks_per_node) tape_->bytes_off_node += call.bytes * (size_ - 1);
  }

  void exchange(std::span<const sw::Send> sends, std::span<const sw::Receive> receives) {
    tape_->calls += sends.size() + receives.size();
    for (const sw::Send& send : sends)
      tape_->bytes_off_node += send.peer >= ranks_per_node ? ranks_per_node * send.bytes : 0;
    for (const sw::Receive& receive : receives) {
      std::memcpy(receive.data, tape_->last_said.data(), std::min(receive.bytes, tape_->last_said.size()));
      tape_->received += receive.bytes;
    }
  }

  void all_gather(const void* mine, void* all, std::size_t bytes) {
    tape_->last_said.assign(static_cast<const std::byte*>(mine), static_cast<const std::byte*>(mine) + bytes);
    for (int rank = 0; rank < size_; ++rank) std::memcpy(static_cast<std::byte*>(all) + rank * bytes, mine, bytes);
    tape_->received += bytes * (size_ - 1);
  }

 private:
  static constexpr int ranks_per_node = 8;
  int size_;
  std::shared_ptr<Tape> tape_;
};

std::vector<Timing> rank_timings(int ranks) {
  const auto tape = std::make_shared<Recording::Tape>();
  const auto mesh_of = [tape](int size) { return sw::make_mesh<dp>({size}, Recording(size, tape)); };
  const auto norm = [](const auto& mesh) {
    static std::vector<float> values{3, 4};
    return sw::grad_norm(mesh, sw::view<sw::Ragged<dp>>(mesh, values));
  };
  const auto mesh = std::make_shared<decltype(mesh_of(2))>(mesh_of(ranks));
  const auto pair = mesh_of(2);
  const std::string row = "ranks/" + std::to_string(ranks) + "/";
  const auto say_a_record = [=] { norm(pair); };
  return {{row + "norm", timed(mesh, norm), say_a_record},
          {row + "make_mesh", [=] { mesh_of(ranks); }},
          {row + "bytes received", {}, {}, [=] {
             say_a_record();
             tape->received = 0;
             norm(*mesh);
             return static_cast<double>(tape->received);
           }}};
}

/// What one rank asks of its back end to reduce-scatter 1 GiB of f32.
std::vector<Timing> reduce_scatter_counts(int ranks) {
  const auto tape = std::make_shared<Recording::Tape>();
  auto mesh = sw::make_mesh<dp>({ranks}, Recording(ranks, tape));
  const auto terms = sw::zeros<float, sw::Partial<dp>>(mesh, sw::shape(1 << 28));
  auto sums = sw::zeros<float, sw::Shard<0, dp>>(mesh, terms.shape());
  std::vector<Timing> counts;
  for (const bool native : {false, true}) {
    mesh.set_reductions(native ? sw::Reductions::native : sw::Reductions::ordered);
    *tape = {};
    // The simulated peers cannot agree on a list, so this is the move alone.
    sw::detail::Move move{&data_of(terms), &data_of(sums)};
    sw::detail::run_moves(sw::detail::move_context<decltype(terms), decltype(sums)::layout>(mesh), {&move, 1});
    const std::string name = "sums/" + std::to_string(ranks) + (native ? "/native" : "/ordered");
    counts.push_back(
        {.name = name + ", calls", .call = {}, .figure = [calls = tape->calls] { return static_cast<double>(calls); }});
    counts.push_back({.name = name + ", megabytes off the node", .call = {}, .figure = [bytes = tape->bytes_off_node] {
                        return static_cast<double>(bytes) / 1e6;
                      }});
  }
  return counts;
}

std::vector<Timing> tensor_timings(std::size_t count) {
  struct Many {
    std::vector<float> buffer;
    std::vector<std::span<float>> list{};
    sw::GradSet<BenchMesh> set{world()};
  };
  const auto many = std::make_shared<Many>(Many{noise<float>(static_cast<std::int64_t>(4 * count))});
  for (std::size_t i = 0; i < count; ++i)
    many->set.add("four", many->list.emplace_back(&many->buffer[i * 7919 % count * 4], 4));
  const std::string row = "tensors/" + std::to_string(count) + "/";
  return {{row + "shuffled list", timed(many, [](Many& m) { return sw::grad_norm(world(), m.list); })},
          {row + "GradSet", timed(many, [](Many& m) { return sw::grad_norm(world(), m.set); })}};
}

[[maybe_unused]] const bool scale_registered = [] {
  if (backend_name() != "solo") return false;
  for (const int ranks : {8, 256, 1024, 16384})
    add_group("ranks/" + std::to_string(ranks), [ranks] { return rank_timings(ranks); });
  for (const int ranks : {8, 64, 512, 4096})
    add_group("sums/" + std::to_string(ranks), [ranks] { return reduce_scatter_counts(ranks); });
  for (const int count : {2000, 20000, 200000})
    add_group("tensors/" + std::to_string(count), [count] { return tensor_timings(count); });
  return true;
}();

}  // namespace
