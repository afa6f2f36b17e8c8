// Chooses the one rank that orthogonalises each of Muon's matrices, and in which round. All ranks choose alike.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "newton_schulz.hpp"
#include "parameter_groups.hpp"

namespace shardwise::detail {

struct MuonParameter {
  TrainedParameter* trained;
  ParamOptions options;
  std::uint64_t rounding_key;
  ViewData weights, gradient, momentum;
  std::optional<ViewData> copy;  // the 16-bit one
  UpdateKernels descent;
  DType real;  // what it is computed in
  const DeviceOperations* device;
  TransferKernel transfer;
  void (*orthogonalise)(const MatrixBatch&, const MuonOptions&, const MatrixProducts&, CudaStream);

  [[nodiscard]] int row_dim() const { return weights.local.dims - 2; }
  [[nodiscard]] std::int64_t rows() const { return weights.shape[row_dim()]; }
  [[nodiscard]] std::int64_t columns() const { return weights.shape[row_dim() + 1]; }
  [[nodiscard]] std::int64_t outputs() const { return options.transposed ? columns() : rows(); }
  [[nodiscard]] std::int64_t inputs() const { return options.transposed ? rows() : columns(); }
  [[nodiscard]] std::vector<std::int64_t> parts() const {
    return options.split.empty() ? Int64List{outputs()} : options.split;
  }

  /// Roughly in multiplications, for one matrix of a stack.
  [[nodiscard]] double cost() const {
    double total = 0;
    for (const std::int64_t part : parts()) {
      const auto side = static_cast<double>(smaller(part, inputs()));
      total += side * side * (2 * side + static_cast<double>(larger(part, inputs())));
    }
    return total;
  }
};

struct MuonMatrix {
  const MuonParameter* parameter;
  std::int64_t index;  // in its stack, or 0
};

/// Matrices that have the same shape, options and holders, and so travel and are multiplied together.
struct MatrixFamily {
  struct Holder {
    int member;  // of the group of ranks
    int rank;
    int block;
  };

  std::vector<MuonMatrix> matrices;
  std::vector<Holder> holders;
  std::vector<Box> blocks;                   // the different ones, of two dimensions
  std::vector<std::vector<int>> ranks_with;  // each block; all have as many

  [[nodiscard]] const MuonParameter& sample() const { return *matrices[0].parameter; }
  [[nodiscard]] std::int64_t bytes() const { return sample().rows() * sample().columns() * size_of(sample().real); }

  /// Null if that rank has no elements.
  [[nodiscard]] const Holder* holder(int rank) const {
    const auto found = std::ranges::find(holders, rank, &Holder::rank);
    return found != holders.end() ? &*found : nullptr;
  }

  /// The rank that sends a block to an owner. Owners of different copies ask different ranks, or themselves.
  [[nodiscard]] int sender(int block, const Holder& owner) const {
    const std::vector<int>& copies = ranks_with[owner.block];
    return ranks_with[block][std::ranges::find(copies, owner.rank) - copies.begin()];
  }
};

/// What one rank orthogonalises of one family in one round.
struct MuonTask {
  const MatrixFamily* family;
  const MatrixFamily::Holder* owner;
  std::vector<MuonMatrix> matrices;
};

struct MuonRound {
  std::vector<MuonTask> tasks;
  /// The blocks travel in this many slices of rows. Otherwise a rank would hold a whole replicated matrix for each
  /// owner.
  int slices = 1;
};

/// The rounds of the parameters that one group of ranks shares.
class MuonSchedule {
 public:
  std::vector<MuonRound> rounds;

  MuonSchedule(const RankGroup& ranks, const std::vector<const MuonParameter*>& parameters) : members_(ranks.size()) {
    for (const MuonParameter* parameter : parameters) add_to_families(*parameter, ranks);
    std::vector<const MatrixFamily*> by_cost;
    for (const MatrixFamily& family : families_) {
      by_cost.push_back(&family);
      round_bytes_ = larger(round_bytes_, family.bytes());
    }
    std::ranges::stable_sort(by_cost, std::greater{},
                             [](const MatrixFamily* family) { return family->sample().cost(); });
    start_round();
    for (const MatrixFamily* family : by_cost) {
      for (const MuonMatrix& matrix : family->matrices) assign(matrix, *family);
    }
  }

  MuonSchedule(const MuonSchedule&) = delete;
  MuonSchedule& operator=(const MuonSchedule&) = delete;

 private:
  struct Member {
    double cost = 0;         // of all that it owns
    std::int64_t owned = 0;  // bytes, in this round
    std::int64_t held = 0;   // bytes, in this round
    int latest_task = -1;    // in this round
  };

  void add_to_families(const MuonParameter& parameter, const RankGroup& ranks) {
    const ViewData& weights = parameter.weights;
    const int row_dim = parameter.row_dim();
    // Ranks may hold different matrices of a stack, so there is a family for each first one.
    std::map<std::int64_t, MatrixFamily> by_first;
    std::map<std::tuple<std::int64_t, std::int64_t, std::int64_t>, int> block_at;
    for (int member = 0; member < ranks.size(); ++member) {
      const Box box = weights.block_at(weights.grid.coords_of(ranks.rank_of(member)));
      if (box.count() == 0) continue;
      const std::int64_t first = row_dim > 0 ? box.offset[0] : 0;
      MatrixFamily& family = by_first[first];
      for (std::int64_t i = 0; family.holders.empty() && i < (row_dim > 0 ? box.extent[0] : 1); ++i)
        family.matrices.push_back({&parameter, first + i});
      const auto [at, is_new] =
          block_at.try_emplace({first, box.offset[row_dim], box.offset[row_dim + 1]}, family.blocks.size());
      if (is_new) {
        family.blocks.push_back(
            {2, {box.offset[row_dim], box.offset[row_dim + 1]}, {box.extent[row_dim], box.extent[row_dim + 1]}});
        family.ranks_with.emplace_back();
      }
      family.holders.push_back({member, ranks.rank_of(member), at->second});
      family.ranks_with[at->second].push_back(ranks.rank_of(member));
    }
    for (auto& [first, family] : by_first) {
      // The signature covers the shape, the type and the placements. The other hash covers the group too.
      const std::uint64_t key = hash_of(weights.signature, parameter.trained->options_hash, first);
      const auto [at, is_new] = family_of_.try_emplace(key, families_.size());
      if (is_new) {
        families_.push_back(std::move(family));
      } else {
        std::ranges::copy(family.matrices, std::back_inserter(families_[at->second].matrices));
      }
    }
  }

  void start_round() {
    rounds.emplace_back();
    for (Member& member : members_) member = {member.cost};
  }

  void assign(const MuonMatrix& matrix, const MatrixFamily& family) {
    const auto& owner =
        *std::ranges::min_element(family.holders, {}, [&](const auto& holder) { return members_[holder.member].cost; });
    Member& member = members_[owner.member];
    if (member.owned + family.bytes() > round_bytes_) start_round();
    member.owned += family.bytes();
    member.cost += family.sample().cost();
    MuonRound& round = rounds.back();
    if (member.latest_task < 0 || round.tasks[member.latest_task].family != &family) {
      member.latest_task = static_cast<int>(round.tasks.size());
      round.tasks.push_back({&family, &owner, {}});
    }
    round.tasks[member.latest_task].matrices.push_back(matrix);
    for (const auto& holder : family.holders) {
      const std::int64_t held = members_[holder.member].held +=
          family.blocks[holder.block].count() * size_of(family.sample().real);
      round.slices = larger(round.slices, static_cast<int>(ceil_div(held, 2 * round_bytes_)));
    }
  }

  std::vector<Member> members_;
  std::deque<MatrixFamily> families_;
  std::map<std::uint64_t, std::size_t> family_of_;
  /// A rank owns at most this much in a round. Small matrices share a round, and so its messages.
  std::int64_t round_bytes_ = std::int64_t{4} << 20;
};

}  // namespace shardwise::detail
