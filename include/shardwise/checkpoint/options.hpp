// The arguments and results of saving and loading.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

#include "../train/state_dict.hpp"

namespace shardwise {

/// Takes a name in a state dict, and returns the name in the checkpoint, or an empty string to leave the entry out.
/// One function serves for both saving and loading.
using Rename = std::function<std::string(const std::string&)>;

/// The options of `save` and `save_async`.
struct SaveOptions {
  /// Gives each entry its name in the checkpoint. By default the entries keep their names.
  Rename rename{};
  /// Store tensors in this type, rounded as `sw::cast` does. Counts, seeds and small values keep theirs.
  std::optional<DType> cast{};
  /// Overwrite a checkpoint even if it has names that the new one lacks or narrows, or cannot be read.
  bool replace = false;
  /// A file has at most this much data, unless one tensor is larger. Each file has one writer, so more files let more
  /// ranks write. If it is 0, the limit is 2 GiB, or 1/256 of all data if that is more.
  std::int64_t max_file_bytes = 0;
};

/// The options of `load`.
struct CheckpointLoadOptions {
  /// Gives the name under which each entry is looked up in the checkpoint. By default that is its own.
  Rename rename{};
  /// Convert floating-point tensors that the checkpoint has in another type. Without this they are an error.
  bool cast = false;
  /// Pass over what the checkpoint has and the state lacks.
  bool ignore_extra = false;
  /// Leave as it is what the state has and the checkpoint lacks.
  bool keep_missing = false;
};

/// What `load` returns. Both lists are sorted, the same on all ranks, and have the names that the checkpoint has or
/// would have.
struct LoadResult {
  std::vector<std::string> extra;    ///< What the checkpoint has and the state lacks, under `ignore_extra`.
  std::vector<std::string> missing;  ///< What the state has and the checkpoint lacks, under `keep_missing`.
};

/// One tensor of a checkpoint, as `list_tensors` describes it.
struct TensorInfo {
  /// Its name in the checkpoint.
  std::string name;
  /// Its element type as safetensors spells it, such as "BF16" or "I64".
  std::string dtype;
  /// The extents of the whole tensor.
  std::vector<std::int64_t> shape;
  /// The file that holds it. For a tensor that is stored in blocks, that is the file with the first.
  std::string file;
};

/// One state dict, several in braces, or a range of them. It refers to them, so it is only for passing as an argument.
class StateDicts {
 public:
  /// One of several state dicts in braces.
  class Item {
   public:
    /// Refers to `dict`.
    Item(const StateDict& dict) : dict_(&dict) {}

   private:
    friend StateDicts;
    const StateDict* dict_;
  };

  /// Refers to one dict.
  StateDicts(const StateDict& dict) : dicts_{&dict} {}

  /// Refers to several dicts, as in `{optimizer.state(), mine}`.
  StateDicts(std::initializer_list<Item> items) {
    for (const Item& item : items) dicts_.push_back(item.dict_);
  }

  /// Refers to each dict of a range, such as a `std::vector`.
  template <std::ranges::range Range>
    requires std::same_as<std::ranges::range_reference_t<const Range>, const StateDict&>
  StateDicts(const Range& range) {
    for (const StateDict& dict : range) dicts_.push_back(&dict);
  }

  /// Returns an iterator to the first of the pointers to the dicts.
  [[nodiscard]] auto begin() const { return dicts_.begin(); }
  /// Returns the iterator past the last of the pointers to the dicts.
  [[nodiscard]] auto end() const { return dicts_.end(); }

 private:
  friend detail::Factory;

  explicit StateDicts(std::vector<const StateDict*> dicts) : dicts_(std::move(dicts)) {}

  std::vector<const StateDict*> dicts_;
};

}  // namespace shardwise
