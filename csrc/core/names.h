/// Helpers for matching the names of operators and nodes.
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

/// Returns a node's name without its suffix, such as "Mul" for "MulBackward0". The overloads of an
/// op mostly behave alike.
inline std::string_view op_of(std::string_view node_name) {
  return node_name.substr(0, node_name.rfind("Backward"));
}

}  // namespace gradwalk
