// torch can mark a storage copy-on-write only if its data pointer is also what its deleter is given. A storage
// over a mapped file or a NumPy array has another context. This keeps that context aside, under the data's
// address, so that the storage can be marked where it lies, with no copy.
#include <c10/core/StorageImpl.h>

#include <list>
#include <mutex>
#include <unordered_map>

namespace {

// Storages can share an address. None of their owners is let go until the last of them is freed.
struct Owners {
  std::list<c10::DataPtr> pointers;
  size_t live = 0;
};

// Never destroyed, since a storage can outlive this library's static objects.
auto& lock = *new std::mutex;
auto& owners = *new std::unordered_map<void*, Owners>;

void release(void* data) {
  std::list<c10::DataPtr> last;  // Freed after the lock, since a deleter may wait for Python's.
  std::lock_guard held(lock);
  const auto found = owners.find(data);
  if (--found->second.live) return;
  last = std::move(found->second.pointers);
  owners.erase(found);
}

}  // namespace

extern "C" void make_markable(c10::StorageImpl* storage) {
  void* const data = storage->mutable_data();
  c10::DataPtr former = storage->set_data_ptr(c10::DataPtr(data, data, release, storage->device()));
  std::lock_guard held(lock);
  owners[data].pointers.push_back(std::move(former));
  ++owners[data].live;
}
