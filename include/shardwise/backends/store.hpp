// Where ranks leave their addresses for each other while a back end connects.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "../comm/channel_over.hpp"

namespace shardwise::detail {

class Store {
 public:
  virtual ~Store() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  /// Waits for the key.
  virtual std::string get(const std::string& key) = 0;
  /// Called once every rank has read what it needs.
  virtual void finish() = 0;
};

/// A store over ranks that are already connected. Each `set` is collective, so all ranks must make as many.
class ChannelStore final : public Store {
 public:
  explicit ChannelStore(std::unique_ptr<Channel> channel) : channel_(std::move(channel)) {}

  void set(const std::string& key, const std::string& value) override {
    std::string mine = key + '\0' + value;
    const Array<std::uint64_t> lengths = channel_->all_gather<std::uint64_t>(mine.size());
    std::size_t longest = 0;
    for (const std::uint64_t length : lengths) longest = larger<std::size_t>(longest, length);
    mine.resize(longest);
    std::string all(longest * channel_->size(), '\0');
    channel_->all_gather(mine.data(), all.data(), longest);
    for (int rank = 0; rank < channel_->size(); ++rank) {
      const std::string entry = all.substr(rank * longest, lengths[rank]);
      const std::size_t end_of_key = entry.find('\0');
      values_[entry.substr(0, end_of_key)] = entry.substr(end_of_key + 1);
    }
  }

  std::string get(const std::string& key) override {
    const auto found = values_.find(key);
    if (found == values_.end()) fail({"no rank has posted the key ", key});
    return found->second;
  }

  void finish() override { channel_.reset(); }

 private:
  std::unique_ptr<Channel> channel_;
  std::map<std::string, std::string> values_;
};

}  // namespace shardwise::detail
