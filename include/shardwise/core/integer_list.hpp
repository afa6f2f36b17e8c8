// Integers of any type as arguments, so that a list in braces needs no casts.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <ranges>
#include <vector>

namespace shardwise {

/// One integer in a list in braces, whose items may each have another integer type.
struct AnyInteger {
  /// Takes an integer of any type.
  template <std::integral Integer>
  AnyInteger(Integer number) : value(static_cast<std::int64_t>(number)) {}

  std::int64_t value;  ///< The integer.
};

/// A `std::vector<std::int64_t>` that can also be made from integers of any type, such as `{row.size(), 1}`.
struct Int64List : std::vector<std::int64_t> {
  /// Makes an empty list.
  Int64List() = default;

  /// Takes a list in braces.
  Int64List(std::initializer_list<AnyInteger> numbers) {
    reserve(numbers.size());
    for (const AnyInteger& number : numbers) push_back(number.value);
  }

  /// Copies the integers from `first` up to `last`.
  template <std::input_iterator Iterator, std::sentinel_for<Iterator> End>
    requires std::integral<std::iter_value_t<Iterator>>
  Int64List(Iterator first, End last) {
    for (; first != last; ++first) push_back(AnyInteger(*first).value);
  }

  /// Copies a range of integers.
  template <std::ranges::input_range Range>
    requires std::integral<std::ranges::range_value_t<Range>>
  Int64List(const Range& numbers) : Int64List(std::ranges::begin(numbers), std::ranges::end(numbers)) {}
};

}  // namespace shardwise
