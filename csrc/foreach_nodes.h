/// Lists torch's generated foreach nodes that save tensors. They have no Python type that could
/// tell where they keep those tensors.
#pragma once

// Each name follows "Foreach". A test compares the list with torch's header.
// clang-format off
#define GRADWALK_FOREACH_NODES(X) \
  X(AbsBackward0) X(AcosBackward0) X(AddBackward0List) X(AddBackward0Tensor) \
  X(AddBackward1Scalar) X(AddBackward1ScalarList) X(AddcdivBackward0Scalar) \
  X(AddcdivBackward0ScalarList) X(AddcmulBackward0Scalar) X(AddcmulBackward0ScalarList) \
  X(AsinBackward0) X(AtanBackward0) X(ClampMaxBackward0Scalar) \
  X(ClampMaxBackward0ScalarList) X(ClampMaxBackward1List) X(ClampMinBackward0Scalar) \
  X(ClampMinBackward0ScalarList) X(ClampMinBackward1List) X(CosBackward0) X(CoshBackward0) \
  X(DivBackward0Tensor) X(DivBackward1Scalar) X(DivBackward1ScalarList) X(ErfBackward0) \
  X(ErfcBackward0) X(ExpBackward0) X(Expm1Backward0) X(LerpBackward1List) X(LgammaBackward0) \
  X(Log10Backward0) X(Log1PBackward0) X(Log2Backward0) X(LogBackward0) X(MaxBackward1) \
  X(MaximumBackward0List) X(MinimumBackward0List) X(MulBackward0List) X(MulBackward0Tensor) \
  X(MulBackward1Scalar) X(MulBackward1ScalarList) X(PowBackward0Scalar) \
  X(ReciprocalBackward0) X(RsqrtBackward0) X(SigmoidBackward0) X(SinBackward0) \
  X(SinhBackward0) X(SqrtBackward0) X(SubBackward0List) X(SubBackward1Scalar) \
  X(SubBackward1ScalarList) X(TanBackward0) X(TanhBackward0)
// clang-format on

// If a release lacks one of them, it stays an incomplete type, in which no field is found.
namespace torch::autograd::generated {
#define GRADWALK_DECLARE(name) struct Foreach##name;
GRADWALK_FOREACH_NODES(GRADWALK_DECLARE)
#undef GRADWALK_DECLARE
}  // namespace torch::autograd::generated
