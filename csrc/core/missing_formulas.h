/// Lists the edges for which torch's derivatives.yaml says `not_implemented`.
#pragma once

#include <torch/version.h>

#include <cstdint>
#include <string_view>

namespace gradwalk {

constexpr uint32_t kEveryEdge = UINT32_MAX;

/// Returns a bit for each edge of the named node type whose derivative is not implemented. A test
/// compares the table with derivatives.yaml.
inline uint32_t edges_without_formula(std::string_view node) {
  struct MissingFormula {
    std::string_view node;
    uint32_t edges;
    int implemented_in = 1000;  ///< a minor version of torch 2
  };
  static constexpr MissingFormula kEntries[] = {
      {"AcoshBackward1", kEveryEdge},
      {"AsinhBackward1", kEveryEdge},
      {"AtanhBackward1", kEveryEdge},
      {"BatchNormBackwardBackward0", 0b111000},
      {"CdistBackwardBackward0", kEveryEdge, 14},
      {"ChunkBackward0", kEveryEdge},
      {"CudnnBatchNormBackwardBackward0", 0b111000},
      {"CudnnRnnBackwardBackward0", kEveryEdge},
      {"EmbeddingBagBackwardBackward0", kEveryEdge},
      {"EmbeddingBagDenseBackwardBackward0", kEveryEdge},
      {"EmbeddingRenormBackward0", kEveryEdge},
      {"GeqrfBackward0", kEveryEdge},
      {"IgammaBackward0", 0b1},
      {"IgammacBackward0", 0b1},
      {"MiopenBatchNormBackwardBackward0", 0b11000},
      {"NativeBatchNormBackwardBackward0", 0b11000},
      {"NativeDropoutBackwardBackward0", 0b10},
      {"NativeLayerNormBackwardBackward0", 0b1100},
      {"NextafterBackward0", kEveryEdge, 13},
      {"PdistBackwardBackward0", kEveryEdge, 14},
      {"SpecialZetaBackward0", 0b1},
      {"SpecialZetaBackward2", kEveryEdge},
      {"StandardGammaGradBackward0", kEveryEdge},
      {"Unique2Backward0", kEveryEdge},
      {"UniqueBackward0", kEveryEdge},
      {"UniqueConsecutiveBackward0", kEveryEdge},
      {"UniqueDimBackward0", kEveryEdge},
      {"UniqueDimConsecutiveBackward0", kEveryEdge},
      {"UpsampleInterArea2DBackward0", kEveryEdge},
  };
  for (const MissingFormula& entry : kEntries) {
    if (entry.node == node &&
        1000 * (TORCH_VERSION_MAJOR - 2) + TORCH_VERSION_MINOR < entry.implemented_in)
      return entry.edges;
  }
  return 0;
}

}  // namespace gradwalk
