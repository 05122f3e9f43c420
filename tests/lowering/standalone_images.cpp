// Runs programs on images without Python, like standalone.cpp. Each is a count of buffers and then each one's size and bytes:
// the program's numbers first, and its one output last. That is written back.
#include <cstdio>
#include <vector>

int main() {
  const auto read = [](void* to, int64_t bytes) { return std::fread(to, 1, bytes, stdin) == size_t(bytes); };
  for (int64_t count, size; read(&count, 8);) {
    std::vector<std::vector<char>> buffers;
    std::vector<void*> pointers;
    for (; count-- && read(&size, 8); read(pointers.back(), size)) pointers.push_back(buffers.emplace_back(size).data());
    MULTIPLIERS
    if (!qp::images::run((const int64_t*)pointers[0], &pointers[1], multipliers, 2)) return 1;
    std::fwrite(pointers.back(), 1, size, stdout);
  }
  std::fputs(QP_ISA, stderr);
}
