// Finds the largest elements of rows.
//
// A row is cut into blocks, and one pass notes each block's largest key. Then, for each key from the largest down, the
// blocks that have it are searched again. No step branches on a single element, as a heap or an insertion would.

template <class T>
using SortKeys = std::conditional_t<sizeof(T) == 8, Longs, Ints>;

template <class T>
SHARDWISE_KERNEL SortKeys<T> load_sort_keys(const T* from) {
  if constexpr (Element<T>) {
    return sort_keys(load_as<VectorOf<ComputeType<T>>>(from));
  } else if constexpr (std::is_same_v<T, bool>) {
    return load_integers<Ints>(from) & 1;
  } else {
    return load<SortKeys<T>>(from);
  }
}

template <class T>
class RowSearch {
 public:
  using Key = SortKey<T>;

  /// `peaks` has room for a key for each block of a row. `block_length` is a multiple of the widest vector's lanes.
  SHARDWISE_KERNEL RowSearch(const TopKJob& job, int block_length, Key* peaks)
      : job_(job), block_length_(block_length), blocks_(ceil_div(job.length, block_length)), peaks_(peaks) {}

  SHARDWISE_KERNEL void search(std::int64_t row) {
    row_ = job_.input.row(row);
    values_ = job_.values.data != nullptr ? job_.values.row(row) : nullptr;
    indices_ = job_.indices.row(row);
    found_ = 0;
    Key peak = least;
    for (std::int64_t block = 0; block < blocks_; ++block) peak = larger(peak, peaks_[block] = load_block(block));
    for (bool is_last = false; !is_last && found_ < job_.k;) {
      is_last = peak == least;
      Key next = least;
      for (std::int64_t block = 0; block < blocks_ && found_ < job_.k; ++block) {
        if (peaks_[block] == peak) peaks_[block] = take_from(block, peak);
        next = larger(next, peaks_[block]);
      }
      peak = next;
    }
    for (; found_ < job_.k; ++found_) store(indices_ + found_ * job_.indices.step, std::int64_t{-1});
  }

 private:
  using Keys = SortKeys<T>;
  static constexpr int lanes = sizeof(Keys) / sizeof(Key);
  static constexpr Key least = ~greatest_key<Key>;

  /// nvcc 13.0 crashes on `Keys{} + least`.
  SHARDWISE_KERNEL static Keys least_keys() {
    Keys keys{};
    SHARDWISE_UNROLL
    for (int lane = 0; lane < lanes; ++lane) keys[lane] = least;
    return keys;
  }

  SHARDWISE_KERNEL static Keys lane_numbers() {
    Keys numbers{};
    SHARDWISE_UNROLL
    for (int lane = 0; lane < lanes; ++lane) numbers[lane] = lane;
    return numbers;
  }

  /// Fills `keys_` from a block, padded to whole vectors with the least key, and returns the largest.
  SHARDWISE_KERNEL Key load_block(std::int64_t block) {
    loaded_ = block;
    const std::int64_t step = job_.input.step;
    const std::byte* from = row_ + block * block_length_ * step;
    const int count = count_ =
        static_cast<int>(smaller<std::int64_t>(block_length_, job_.length - block * block_length_));
    Keys peak = least_keys();
    int i = 0;
    for (; step == sizeof(T) && i + lanes <= count; i += lanes) {
      prefetch_ahead<1>(from + i * sizeof(T), 2048);
      const Keys keys = load_sort_keys(reinterpret_cast<const T*>(from) + i);
      store(keys_ + i, keys);
      peak = lane_max(peak, keys);
    }
    for (; i < count; i += lanes) {
      BitsOf<T> gathered[lanes];
      SHARDWISE_UNROLL
      for (int lane = 0; lane < lanes; ++lane)
        gathered[lane] = load<BitsOf<T>>(from + smaller(i + lane, count - 1) * step);
      const Keys keys =
          lane_numbers() < count - i ? load_sort_keys(reinterpret_cast<const T*>(gathered)) : least_keys();
      store(keys_ + i, keys);
      peak = lane_max(peak, keys);
    }
    return fold_lanes<LaneMax>(peak)[0];
  }

  /// Reports a block's elements that have this key, in order, and returns the block's next largest key.
  SHARDWISE_KERNEL Key take_from(std::int64_t block, Key key) {
    if (block != loaded_) load_block(block);
    // Each match adds its place plus `most_block_keys`. So a total below twice that tells of one match, and where it
    // is.
    Keys places = lane_numbers() + most_block_keys;
    Keys matches{};
    Keys below = least_keys();
    for (int i = 0; i < count_; i += lanes, places += lanes) {
      const auto keys = load<Keys>(keys_ + i);
      matches += (keys == key) & places;
      below = lane_max(below, keys < key ? keys : least_keys());
    }
    const Key total = fold_lanes<LaneSum>(matches)[0];
    if (total < 2 * most_block_keys && key != least) {
      report(block * block_length_ + total - most_block_keys);
    } else {
      for (int i = 0; i < count_ && found_ < job_.k; ++i) {
        if (keys_[i] == key) report(block * block_length_ + i);
      }
    }
    return fold_lanes<LaneMax>(below)[0];
  }

  SHARDWISE_KERNEL void report(std::int64_t position) {
    const std::int64_t index = job_.index_of(row_, position);
    if (index < 0) return;
    if (values_ != nullptr)
      store(values_ + found_ * job_.values.step, load<BitsOf<T>>(row_ + position * job_.input.step));
    store(indices_ + found_++ * job_.indices.step, index);
  }

  const TopKJob job_;
  int block_length_;
  std::int64_t blocks_;
  Key* peaks_;  // each block's largest key that has not been reported
  const std::byte* row_ = nullptr;
  std::byte* values_ = nullptr;
  std::byte* indices_ = nullptr;
  std::int64_t found_ = 0;
  std::int64_t loaded_ = -1;  // the block whose `count_` keys are in `keys_`
  int count_ = 0;
  alignas(64) Key keys_[most_block_keys];
};

template <class T>
SHARDWISE_KERNEL void search_rows(const TopKJob& job, std::int64_t begin, std::int64_t end, int block_length,
                                  SortKey<T>* peaks) {
  RowSearch<T> rows(job, block_length, peaks);
  for (std::int64_t row = begin; row < end; ++row) rows.search(row);
}
