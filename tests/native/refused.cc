// A library that claims to have been built for version 0.VERSION of the FFI.
#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Error* ADABLOCK_HANDLER(XLA_FFI_CallFrame* frame) {
  auto* const request = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start);
  request->metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, 0, VERSION};
  return nullptr;
}
