// A thread that fills staging memory from files or host memory, in the order asked.
// It cannot be a Python thread: Inductor's C++ kernels hold the interpreter lock while they run.
#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>
#include <unistd.h>

#include <cerrno>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace {

struct Piece {
  int64_t descriptor;  // -1 when `from` is an address
  int64_t from, to, size;
};

struct Job {
  std::vector<Piece> pieces;
  at::ThreadLocalState caller;  // so that the caller's profiler sees the copy
};

struct Failure {
  int64_t piece, number;  // A number of 0 is the end of the file.
};

struct Reader {
  std::mutex lock;
  std::condition_variable changed;
  std::deque<Job> jobs;
  std::map<int64_t, Failure> failures;
  int64_t submitted = 0, done = 0;
  bool closing = false;
  std::thread thread;
};

Failure copy(const Job& job) {
  at::ThreadLocalStateGuard state(job.caller);
  RECORD_USER_SCOPE("quantpass::copy");
  for (size_t i = 0; i < job.pieces.size(); ++i) {
    const Piece& piece = job.pieces[i];
    char* to = reinterpret_cast<char*>(piece.to);
    if (piece.descriptor < 0) {
      std::memcpy(to, reinterpret_cast<const char*>(piece.from), piece.size);
      continue;
    }
    for (int64_t at = 0; at < piece.size;) {
      const ssize_t count = pread(piece.descriptor, to + at, piece.size - at, piece.from + at);
      if (count > 0) at += count;
      else if (count == 0 || errno != EINTR) return {int64_t(i), count == 0 ? 0 : errno};
    }
  }
  return {-1, 0};
}

void serve(Reader* reader) {
  std::unique_lock held(reader->lock);
  while (true) {
    reader->changed.wait(held, [&] { return reader->closing || !reader->jobs.empty(); });
    if (reader->closing) return;
    Failure failure;
    {
      const Job job = std::move(reader->jobs.front());
      reader->jobs.pop_front();
      held.unlock();
      failure = copy(job);
    }
    held.lock();
    if (failure.piece >= 0) reader->failures[reader->done] = failure;
    ++reader->done;
    reader->changed.notify_all();
  }
}

}  // namespace

extern "C" {

Reader* open_reader() {
  Reader* reader = new Reader;
  reader->thread = std::thread(serve, reader);
  return reader;
}

// Drops the jobs that have not begun.
void close_reader(Reader* reader) {
  {
    std::lock_guard held(reader->lock);
    reader->closing = true;
  }
  reader->changed.notify_all();
  reader->thread.join();
  delete reader;
}

int64_t submit(Reader* reader, const Piece* pieces, int64_t count) {
  std::lock_guard held(reader->lock);
  reader->jobs.push_back({{pieces, pieces + count}, {}});
  reader->changed.notify_all();
  return reader->submitted++;
}

// Returns the index of the piece that failed, or -1.
int64_t finish(Reader* reader, int64_t ticket, int64_t* number) {
  std::unique_lock held(reader->lock);
  reader->changed.wait(held, [&] { return reader->done > ticket; });
  const auto found = reader->failures.find(ticket);
  if (found == reader->failures.end()) return -1;
  *number = found->second.number;
  return found->second.piece;
}

}
