// Changes which device a tensor or a storage says that it is on. The bytes stay where they are.
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/FakeGuardImpl.h>

extern "C" void label_storage(c10::StorageImpl* storage, bool is_cuda) {
  storage->_mutable_data_ptr_no_checks().unsafe_set_device(is_cuda ? c10::Device(c10::kCUDA, 0) : c10::Device(c10::kCPU));
}

extern "C" void label_tensor(c10::TensorImpl* tensor, bool is_cuda) {
  const c10::Storage storage = tensor->unsafe_storage();
  label_storage(storage.unsafeGetStorageImpl(), is_cuda);
  tensor->set_storage_keep_dtype(storage);  // This also takes the storage's device.
  tensor->_change_backend_component_keys(storage.device());
}

// torch makes a tensor's card the current one before most ops, and would ask the driver to.
extern "C" void replace_device_guard() {
  c10::impl::device_guard_impl_registry[size_t(c10::kCUDA)].store(new c10::impl::FakeGuardImpl<c10::kCUDA>);
}
