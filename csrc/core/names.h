/// Matching the names of operators and nodes.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>

namespace gradwalk {

inline bool one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

inline bool starts_with(std::string_view text, std::string_view prefix) {
  return text.substr(0, prefix.size()) == prefix;
}

}  // namespace gradwalk
