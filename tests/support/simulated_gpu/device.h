// What the parts of the simulated GPU share. `__init__.py` says what is simulated.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/TensorBase.h>
#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include <array>
#include <functional>
#include <string>
#include <vector>

namespace simulated {

// streams.cpp

// The default stream, then a pool of normal and a pool of high priority. As in torch, a pool hands out its streams in
// turn.
constexpr int kPoolSize = 16, kStreams = 1 + 2 * kPoolSize;

// A vector clock: for each stream, how many of its kernels come before some point.
using Clock = std::array<int64_t, kStreams>;

struct Access {
  const char* begin;
  const char* end;
  bool writes;
};

struct Kernel {
  std::string name;
  std::vector<Access> accesses;
  std::function<void()> run;
};

// The kernels that a CUDA graph has captured.
struct Graph {
  std::vector<Kernel> kernels;
  c10::StreamId stream = 0;
  bool is_invalid = false;
};

extern bool forbids_host_waits;  // torch.cuda.set_sync_debug_mode("error")

c10::DeviceIndex device_count();
c10::Stream current_stream(c10::DeviceIndex device = -1);
c10::Stream new_stream(c10::DeviceIndex device, bool is_high_priority);
Clock merged(Clock one, const Clock& other);
Clock now(c10::StreamId stream);  // all that the stream has been given
Clock everything();               // all that any stream has been given
void wait_on_stream(c10::StreamId stream, const Clock& clock);
Clock enqueue(c10::StreamId stream, Kernel kernel);  // never blocks
Clock launch(c10::StreamId stream, Kernel kernel);   // blocks while the stream's queue is full
bool is_done(const Clock& clock);
void start(const Clock& clock);        // makes the device run up to there, and returns at once
void finish(const Clock& clock);       // also blocks until it has, but orders no later kernel
void synchronize(const Clock& clock);  // what the program sees as a wait for the device
void begin_capture(Graph& graph);
void end_capture();
bool is_capturing(c10::StreamId stream);

// memory.cpp

extern size_t capacity;

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);
void record_stream(const void* address, c10::StreamId stream);
void resize_storage(c10::StorageImpl& storage, size_t size);
void check_for_races(const std::string& name, const std::vector<Access>& accesses, c10::StreamId stream,
                     const Clock& clock);

// operators.cpp

Access access_to(const at::TensorBase& tensor, bool writes);
at::TensorBase host_alias(
    const at::TensorBase& tensor);  // the same bytes as a CPU tensor, which does not keep them allocated
const at::Generator& default_generator(c10::DeviceIndex device);

// module.cpp

void report(const std::string& fault);
void without_gil(const std::function<void()>& block);

}  // namespace simulated
