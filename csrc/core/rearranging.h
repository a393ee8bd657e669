/// Recognises the ops that only rearrange values: slices, views, casts, copies and joins.
#pragma once

#include <cctype>
#include <cstdint>
#include <string>

#include "names.h"

namespace gradwalk {

enum class Rearrangement : uint8_t {
  None,
  Part,   ///< takes some of the elements
  Join,   ///< puts several tensors together
  Whole,  ///< keeps the elements, in another shape, order or type
};

/// Returns the name in lower case and without underscores. An op's name ("index_select") then
/// equals that of its node without the suffix ("IndexSelect").
inline std::string squeezed(std::string_view name) {
  std::string op;
  for (const unsigned char letter : name) {
    if (letter != '_') op.push_back(std::tolower(letter));
  }
  return op;
}

/// Returns how an op rearranges values, given its name or its node's name without the suffix.
inline Rearrangement rearrangement_of(std::string_view name) {
  const std::string op = squeezed(name);
  if (one_of(op, {"chunk", "gather", "index", "indexselect", "maskedselect", "narrow", "select",
                  "slice", "split", "splitwithsizes", "tensorsplit", "unbind", "unsafesplit"})) {
    return Rearrangement::Part;
  }
  if (one_of(op, {"cat", "columnstack", "concat", "concatenate", "dstack", "flattendensetensors",
                  "hstack", "stack", "vstack"})) {
    return Rearrangement::Join;
  }
  const bool keeps_all = one_of(
      op, {"alias",        "asstrided", "broadcasttensors", "clone",     "diagonal", "expand",
           "flip",         "meshgrid",  "permute",          "repeat",    "t",        "squeeze",
           "reshapealias", "tocopy",    "transpose",        "typeas",    "unfold",   "unsafeview",
           "unsqueeze",    "view",      "viewascomplex",    "viewasreal"});
  return keeps_all ? Rearrangement::Whole : Rearrangement::None;
}

/// Returns whether the op is a cast. Unlike other rearrangements, a cast can change values, since a
/// narrower type may overflow.
inline bool is_cast(std::string_view op) {
  return one_of(op, {"to", "_to_copy", "type_as"});
}

/// Returns whether the op copies some rows out of a tensor or into it, and leaves the rest unread.
inline bool moves_by_index(std::string_view op) {
  return one_of(op, {"embedding", "index_put_", "_index_put_impl_", "index_copy_", "scatter_"});
}

}  // namespace gradwalk
