// A thread that fills staging memory from files or host memory, in the order asked.
// It cannot be a Python thread: Inductor's C++ kernels hold the interpreter lock while they run.
// A caller that has to wait copies too, chunk by chunk, since its core has nothing else to do.
// Where the kernels take every core, this thread would only stall them. It then leaves bytes that are already in
// memory to the kernels' own threads, and runs ahead only for those that wait on a disk.
#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace {

constexpr int64_t CHUNK = 2 << 20;

struct Piece {
  int64_t descriptor;  // -1 when `from` is an address
  int64_t from, to, size;  // `to` is 0 for bytes that are only to be brought into the page cache.
};

struct Chunk {
  Piece part;
  int64_t ticket, piece;
  std::shared_ptr<at::ThreadLocalState> caller;  // so that the caller's profiler sees the copy
};

struct Failure {
  int64_t piece, number;  // A number of 0 is the end of the file.
};

struct Reader {
  std::mutex lock;
  std::condition_variable changed;
  std::deque<Chunk> chunks;
  int64_t last_ahead = -1;  // This thread goes no further than that ticket.
  std::map<int64_t, Failure> failures;
  int64_t submitted = 0, current = 0, copying = 0;  // `copying` chunks of the ticket `current` are under way.
  bool closing = false;
  std::thread thread;

  // A later ticket may overwrite an earlier one's memory, so tickets never overlap.
  bool can_take(int64_t last) const {
    return !chunks.empty() && chunks.front().ticket <= last && (copying == 0 || chunks.front().ticket == current);
  }

  bool has_done(int64_t ticket) const {
    return (chunks.empty() || chunks.front().ticket > ticket) && (copying == 0 || current > ticket);
  }
};

// Whoever reads these bytes later reports any error.
void bring_in(const Piece& part) {
  constexpr int POPULATE_READ = 22;
  const int64_t skipped = part.from % sysconf(_SC_PAGESIZE), size = skipped + part.size;
  void* const pages = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, part.descriptor, part.from - skipped);
  if (pages == MAP_FAILED) return;
  madvise(pages, size, MADV_HUGEPAGE), madvise(pages, size, POPULATE_READ), munmap(pages, size);
}

// Returns an error number, or -1.
int64_t copy(const Chunk& chunk) {
  at::ThreadLocalStateGuard state(*chunk.caller);
  RECORD_USER_SCOPE("quantpass::copy");
  const Piece& part = chunk.part;
  char* to = reinterpret_cast<char*>(part.to);
  if (!to) return bring_in(part), -1;
  if (part.descriptor < 0) std::memcpy(to, reinterpret_cast<const char*>(part.from), part.size);
  for (int64_t at = 0; part.descriptor >= 0 && at < part.size;) {
    const ssize_t count = pread(part.descriptor, to + at, part.size - at, part.from + at);
    if (count > 0) at += count;
    else if (count == 0 || errno != EINTR) return count == 0 ? 0 : errno;
  }
  return -1;
}

void take_one(Reader* reader, std::unique_lock<std::mutex>& held) {
  Chunk chunk = std::move(reader->chunks.front());
  reader->chunks.pop_front();
  reader->current = chunk.ticket;
  ++reader->copying;
  held.unlock();
  const int64_t number = copy(chunk);
  chunk.caller.reset();  // It may hold Python objects, and taking the interpreter lock under ours could deadlock.
  held.lock();
  if (number >= 0) reader->failures[chunk.ticket] = {chunk.piece, number};
  --reader->copying;
  reader->changed.notify_all();
}

bool is_in_memory(const Piece& part) {
  char byte;
  const iovec place = {&byte, 1};
  return part.descriptor < 0 || preadv2(part.descriptor, &place, 1, part.from + part.size - 1, RWF_NOWAIT) == 1;
}

void serve(Reader* reader) {
  std::unique_lock held(reader->lock);
  while (true) {
    reader->changed.wait(held, [&] { return reader->closing || reader->can_take(reader->last_ahead); });
    if (reader->closing) return;
    take_one(reader, held);
  }
}

}  // namespace

extern "C" {

Reader* open_reader() {
  Reader* reader = new Reader;
  reader->thread = std::thread(serve, reader);
  return reader;
}

// madvise for bytes first:last of a mapping, in whole huge pages, which the kernels' threads share out. With small pages it
// takes as long as a fast kernel does to read them. Returns an error number, or 0.
int advise(char* mapping, int64_t size, int64_t first, int64_t last, int advice, int threads) {
  first = first / CHUNK, last = (last + CHUNK - 1) / CHUNK;
  const int parts = std::min<int64_t>(last - first, threads);
  int number = 0;
#pragma omp parallel for num_threads(threads) reduction(max : number)
  for (int part = 0; part < parts; ++part) {
    const int64_t start = (first + (last - first) * part / parts) * CHUNK, end = (first + (last - first) * (part + 1) / parts) * CHUNK;
    if (madvise(mapping + start, std::min(end, size) - start, advice)) number = errno;
  }
  return number;
}

// Drops the copies that have not begun.
void close_reader(Reader* reader) {
  {
    std::lock_guard held(reader->lock);
    reader->closing = true;
  }
  reader->changed.notify_all();
  reader->thread.join();
  delete reader;
}

// Returns a ticket, or -1 if there is nothing to do.
int64_t submit(Reader* reader, const Piece* pieces, int64_t count, bool has_a_core) {
  const bool are_in_memory = std::all_of(pieces, pieces + count, is_in_memory), runs_ahead = has_a_core || !are_in_memory;
  if (are_in_memory && std::none_of(pieces, pieces + count, [](const Piece& part) { return part.to; })) return -1;
  const auto caller = std::make_shared<at::ThreadLocalState>();
  std::lock_guard held(reader->lock);
  for (int64_t i = 0; i < count; ++i) {
    const auto [descriptor, from, to, size] = pieces[i];
    if (!to && !is_in_memory(pieces[i])) reader->chunks.push_back({pieces[i], reader->submitted, i, caller});
    for (int64_t at = 0; to && at < size; at += CHUNK)
      reader->chunks.push_back(
          {{descriptor, from + at, to + at, std::min(CHUNK, size - at)}, reader->submitted, i, caller});
  }
  if (runs_ahead) reader->last_ahead = reader->submitted;
  reader->changed.notify_all();
  return reader->submitted++;
}

// Returns the index of a piece that failed, or -1.
int64_t finish(Reader* reader, int64_t ticket, int threads, int64_t* number) {
  std::unique_lock held(reader->lock);
  const int helpers = ticket <= reader->last_ahead || reader->has_done(ticket) ? 1 : threads;
  held.unlock();
#pragma omp parallel num_threads(helpers)
  for (std::unique_lock own(reader->lock); !reader->has_done(ticket);) {
    if (reader->can_take(ticket)) take_one(reader, own);
    else reader->changed.wait(own);
  }
  held.lock();
  const auto found = reader->failures.find(ticket);
  if (found == reader->failures.end()) return -1;
  *number = found->second.number;
  return found->second.piece;
}

}
