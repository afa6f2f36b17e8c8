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

/// Collective. Returns the lines of the first few ranks that have any, each under its rank, the same on all ranks.
SHARDWISE_COLD inline std::string gather_lines(Channel& channel, const std::string& mine) {
  constexpr int most_reporters = 8;
  const Array<std::uint64_t> lengths = channel.all_gather<std::uint64_t>(mine.size());
  std::string report;
  int reporters = 0;
  for (int reporter = 0; reporter < channel.size(); ++reporter) {
    if (lengths[reporter] == 0 || ++reporters > most_reporters) continue;
    std::string lines = mine;
    lines.resize(lengths[reporter]);
    if (reporter == channel.rank()) {
      Array<Send> sends;
      sends.resize(channel.size() - 1);
      for (int i = 0; i < channel.size() - 1; ++i) sends[i] = {i < reporter ? i : i + 1, lines.data(), lines.size()};
      channel.exchange(sends, {});
    } else {
      const Receive receive{reporter, lines.data(), lines.size()};
      channel.exchange({}, {&receive, 1});
    }
    append_indented(report, text({"rank ", channel.mesh_rank(reporter), ": "}), lines);
  }
  if (reporters > most_reporters) append(report, {"\n  and ", reporters - most_reporters, " more ranks"});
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
