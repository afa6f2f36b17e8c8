// Turns what some ranks know to be wrong into one error that every rank throws.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "../core/bits.hpp"
#include "channel.hpp"

namespace shardwise::detail {

constexpr std::uint64_t hash_of_text(std::string_view characters) {
  std::uint64_t hash = 0;
  for (const char c : characters) hash = mix(hash, static_cast<unsigned char>(c));
  return hash;
}

SHARDWISE_COLD inline void append_indented(std::string& out, std::string_view label, std::string_view lines) {
  while (!lines.empty()) {
    const std::string_view line = lines.substr(0, lines.find('\n'));
    append(out, {"\n  ", label, line});
    lines.remove_prefix(smaller(line.size() + 1, lines.size()));
  }
}

/// Collective. All ranks pass a string of the sender's length, which is not 0.
SHARDWISE_COLD inline void send_to_all(Channel& channel, int sender, std::string& bytes) {
  const Receive receive{sender, bytes.data(), bytes.size()};
  if (sender != channel.rank()) return channel.exchange({}, {&receive, 1});
  Array<Send> sends;
  sends.resize(channel.size() - 1);
  for (int i = 0; i < channel.size() - 1; ++i) sends[i] = {i < sender ? i : i + 1, bytes.data(), bytes.size()};
  channel.exchange(sends, {});
}

/// Collective. Calls `take` on all ranks with each different text that they have, up to `most` texts. Only the first
/// rank that has a text sends it. Returns each rank's index among those texts: -1 if its own is empty, and `most` if
/// its own was left out.
SHARDWISE_COLD inline Array<int> share_different_texts(Channel& channel, const std::string& mine, int most,
                                                       FunctionRef<void(const std::string&)> take) {
  struct Summary {
    std::uint64_t length, hash;
  };
  Array<std::uint64_t> hashes;
  Array<int> indices;
  for (const auto& [length, hash] : channel.all_gather(Summary{mine.size(), hash_of_text(mine)})) {
    int index = 0;
    while (index < hashes.size() && hashes[index] != hash) ++index;
    if (length > 0 && index == hashes.size() && index < most) {
      std::string bytes = mine;
      bytes.resize(length);
      send_to_all(channel, indices.size(), bytes);
      hashes.push_back(hash);
      take(bytes);
    }
    indices.push_back(length > 0 ? index : -1);
  }
  return indices;
}

/// For example "rank 2: " or "ranks 0-3, 6: ". `is_listed` takes a rank of the channel.
SHARDWISE_COLD inline std::string label_of_ranks(const Channel& channel, FunctionRef<bool(int)> is_listed) {
  constexpr int most_runs = 8;
  std::string list;
  int count = 0;
  int runs = 0;
  for (int last = 0; last < channel.size(); ++last) {
    if (!is_listed(last)) continue;
    const int first = last;
    while (last + 1 < channel.size() && is_listed(last + 1) &&
           channel.mesh_rank(last + 1) == channel.mesh_rank(last) + 1)
      ++last;
    count += last - first + 1;
    if (++runs == most_runs + 1) list += " and more";
    if (runs > most_runs) continue;
    append(list, {runs > 1 ? ", " : "", channel.mesh_rank(first)});
    if (last > first) append(list, {"-", channel.mesh_rank(last)});
  }
  return text({count > 1 ? "ranks " : "rank ", list, ": "});
}

/// Collective. Returns the same report on all ranks: the first few different texts that they have. A line that several
/// ranks have appears once, under all their numbers.
SHARDWISE_COLD inline std::string gather_lines(Channel& channel, const std::string& mine) {
  constexpr int most_texts = 8;
  std::string texts[most_texts];  // each line has a line break on both sides
  int count = 0;
  const Array<int> text_of = share_different_texts(channel, mine, most_texts, [&](const std::string& lines) {
    texts[count++] = text({"\n", lines, lines.back() == '\n' ? "" : "\n"});
  });
  std::string report;
  for (int index = 0; index < count; ++index) {
    for (std::string_view rest = texts[index]; rest.size() > 1; rest.remove_prefix(rest.find('\n', 1))) {
      const std::string_view line = rest.substr(0, rest.find('\n', 1) + 1);
      unsigned holders = 1U << index;
      for (int other = 0; other < count; ++other)
        holders |= other != index && texts[other].find(line) != std::string::npos ? 1U << other : 0;
      if (holders % (1U << index) != 0) continue;
      const auto has_line = [&](int rank) { return text_of[rank] >= 0 && ((holders >> text_of[rank]) & 1) != 0; };
      append_indented(report, label_of_ranks(channel, has_line), line.substr(1));
    }
  }
  int left_out = 0;
  for (const int index : text_of) left_out += index == most_texts ? 1 : 0;
  if (left_out > 0) append(report, {"\n  and ", left_out, " more ranks"});
  return report;
}

/// Collective. Throws `headline` and the ranks' lines on every rank.
[[noreturn]] SHARDWISE_COLD inline void fail_together(Channel& channel, std::string_view headline,
                                                      const std::string& mine) {
  fail({headline, gather_lines(channel, mine)});
}

/// Collective. Each rank says what it is doing; the error quotes rank 0 and those that differ from it.
[[noreturn]] SHARDWISE_COLD inline void fail_with_differences(Channel& channel, std::string_view headline,
                                                              const std::string& mine) {
  const Array<std::uint64_t> hashes = channel.all_gather(hash_of_text(mine));
  const bool quoted = channel.rank() == 0 || hashes[channel.rank()] != hashes[0];
  fail_together(channel, headline, quoted ? mine : std::string());
}

}  // namespace shardwise::detail
