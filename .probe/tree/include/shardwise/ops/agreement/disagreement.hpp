// Finds out why the ranks' records disagree, and throws the same error on all of them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "../../comm/report.hpp"
#include "../../kernels/record.hpp"
#include "checked_list.hpp"
#include "signature.hpp"

namespace shardwise::detail {

/// All that one rank says about a call, for the others to agree with.
struct Claims {
  const Signature& signature;
  const CheckedList& tensors;
  const Problems& problems;
  std::span<const SharedValue> shared{};
};

/// Two neighbours in one group whose listings differ.
struct ListQuarrel {
  std::uint64_t group = 0;
  int rank = -1;
  int neighbour = -1;
};

SHARDWISE_COLD inline ListQuarrel find_quarrel(Channel& channel, std::span<const Listing> listings) {
  struct Claim {
    std::uint64_t group;
    std::uint64_t hash;
    std::int64_t neighbour;  // -1 in an unused slot
  };
  std::size_t slots = 1;
  for (const std::uint64_t count : channel.all_gather<std::uint64_t>(listings.size())) {
    slots = larger<std::size_t>(slots, count);
  }
  Array<Claim> mine;
  for (const Listing& listing : listings) {
    mine.push_back({listing.ranks.id(), listing.hash, channel.member(listing.ranks.rank_of(listing.next_member()))});
  }
  while (static_cast<std::size_t>(mine.size()) < slots) mine.push_back({0, 0, -1});
  Array<Claim> all;
  channel.all_gather(mine.data(), all.resize(slots * channel.size()), slots * sizeof(Claim));
  for (int i = 0; i < all.size(); ++i) {
    bool matched = all[i].neighbour < 0;
    for (std::size_t slot = 0; !matched && slot < slots; ++slot) {
      const Claim& theirs = all[all[i].neighbour * slots + slot];
      matched = theirs.group == all[i].group && theirs.hash == all[i].hash;
    }
    if (!matched) return {all[i].group, static_cast<int>(i / slots), static_cast<int>(all[i].neighbour)};
  }
  return {};
}

/// Between the two ranks of a quarrel: what this one lists at the first place where they differ.
SHARDWISE_COLD inline std::string first_difference(Channel& channel, const CheckedList& table, std::uint64_t group,
                                                   int peer) {
  Array<int> indices;
  Array<std::uint64_t> mine;
  for (int i = 0; i < table.fates.size(); ++i) {
    for (const Standing standing : {table.fates[i].standing, table.fates[i].pending}) {
      if (standing.sharing < 0 || table.sharings.listing_of(standing).ranks.id() != group) continue;
      indices.push_back(i);
      mine.push_back(standing.signature);
    }
  }
  const auto swap_with_peer = [&](const void* out, void* in, std::size_t bytes) {
    const Send send{peer, out, bytes};
    const Receive receive{peer, in, bytes};
    if (bytes > 0) channel.exchange({&send, 1}, {&receive, 1});
  };
  const int length = mine.size();
  int their_length = 0;
  swap_with_peer(&length, &their_length, sizeof length);
  const int common = smaller(length, their_length);
  Array<std::uint64_t> theirs;
  swap_with_peer(mine.data(), theirs.resize(common), common * sizeof(std::uint64_t));
  int at = 0;
  while (at < common && mine[at] == theirs[at]) ++at;
  return text({"lists ", at < length ? table.list.entries[indices[at]].label() : "nothing",
               at < length && table.list.entries[indices[at]].memory.on_cuda ? " on cuda" : "", " as number ", at + 1,
               " of ", length, " that it shares with rank ", channel.mesh_rank(peer)});
}

[[noreturn]] SHARDWISE_COLD inline void fail_alone(std::string_view operation, const Problems& problems) {
  std::string message = text({operation, ": bad input, so nothing was changed:"});
  append_indented(message, "", problems.lines());
  throw Error(message);
}

/// Collective, once the ranks' lists of tensors have been found to agree.
[[noreturn]] SHARDWISE_COLD inline void fail_on_shared_values(Channel& channel, const Claims& claims) {
  Array<Listing> listings;
  for (const SharedValue& value : claims.shared) listings.push_back(value.listing);
  const ListQuarrel quarrel = find_quarrel(channel, listings);
  std::string mine;
  for (const SharedValue& value : claims.shared) {
    if (channel.rank() == quarrel.rank && value.listing.ranks.id() == quarrel.group)
      mine = text({"has other ", value.what, " than rank ", channel.mesh_rank(quarrel.neighbour)});
  }
  fail_together(
      channel,
      text({claims.signature.operation(), ": ranks that share a tensor must treat it alike, so nothing was changed:"}),
      mine);
}

/// Collective.
[[noreturn]] SHARDWISE_COLD inline void fail_disagreement(Channel* channel, Fault fault, const Claims& claims) {
  const char* operation = claims.signature.operation();
  const CheckedList& table = claims.tensors;
  if (channel == nullptr) fail_alone(operation, claims.problems);
  if (fault == Fault::calls_differ) {
    fail_with_differences(*channel,
                          "ranks must make the same call with the same options:", claims.signature.description());
  }
  if (fault == Fault::bad_input) {
    fail_together(*channel, text({operation, ": bad input, so nothing was changed:"}), claims.problems.lines());
  }
  const ListQuarrel quarrel = find_quarrel(*channel, table.sharings.listings);
  if (quarrel.rank < 0) fail_on_shared_values(*channel, claims);
  std::string mine;
  if (channel->rank() == quarrel.rank) mine = first_difference(*channel, table, quarrel.group, quarrel.neighbour);
  if (channel->rank() == quarrel.neighbour) mine = first_difference(*channel, table, quarrel.group, quarrel.rank);
  fail_together(*channel,
                text({operation,
                      ": ranks that share tensors must list the same ones in the same order, under the same names "
                      "(what is one rank's own is Ragged):"}),
                mine);
}

}  // namespace shardwise::detail
