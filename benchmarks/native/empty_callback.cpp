/// What torch itself charges for a trace: a callback that is handed the arguments and results of
/// each outermost operator, and does nothing with them.
#include "../../csrc/core/torch_nodes.cpp"
#include "../../csrc/torch_internals.cpp"

namespace {

const at::RecordFunction* outermost = nullptr;
gradwalk::internals::CallbackMute mute;

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& record) {
  if (outermost) return nullptr;
  outermost = &record;
  mute.begin(on_start);
  return nullptr;
}

void on_end(const at::RecordFunction& record, at::ObserverContext*) {
  if (outermost != &record) return;
  mute.end();
  outermost = nullptr;
}

}  // namespace

PYBIND11_MODULE(empty_callback, module) {
  module.def("add", [] {
    return at::addThreadLocalCallback(at::RecordFunctionCallback(on_start, on_end)
                                          .needsInputs(true)
                                          .needsOutputs(true)
                                          .scopes({at::RecordScope::FUNCTION}));
  });
  module.def("remove", &at::removeCallback);
}
