// Streams and events. A stream is a queue of kernels and a thread, which runs them only as far as someone waits for.
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <set>
#include <thread>

#include "device.h"

namespace simulated {
namespace {

// A real launch blocks when about a thousand kernels are queued. Here every free of memory takes a place too.
constexpr size_t kQueueLength = 2048;

struct Queue {
  std::deque<std::pair<Clock, std::function<void()>>> kernels;
  Clock clock{};
  int64_t done = 0;
  std::set<int64_t> awaited;  // counts of kernels that someone waits for
  bool has_thread = false;
  std::condition_variable has_work;
};

struct Device {
  std::mutex mutex;
  std::condition_variable progress;
  Queue queues[kStreams];
  Clock host{};       // what the host has waited for, and so comes before all that it launches from now on
  std::string error;  // of a kernel that failed, until a wait raises it
  Graph* capture = nullptr;
  int created[2] = {};
};

Device& gpu = *new Device;  // Never destroyed, because its threads outlive main().
const int fork_guard = pthread_atfork([] { gpu.mutex.lock(); }, [] { gpu.mutex.unlock(); }, [] { gpu.mutex.unlock(); });
thread_local c10::DeviceIndex current_device = 0;
thread_local c10::StreamId current_stream_id = 0;

using Lock = std::unique_lock<std::mutex>;

void work(int stream);

bool has_reached(const Clock& clock) {
  for (int stream = 0; stream < kStreams; stream++)
    if (gpu.queues[stream].done < clock[stream]) return false;
  return true;
}

void request(const Clock& clock) {
  for (int stream = 0; stream < kStreams; stream++) {
    Queue& queue = gpu.queues[stream];
    if (queue.done >= clock[stream]) continue;
    queue.awaited.insert(clock[stream]);
    if (!std::exchange(queue.has_thread, true)) std::thread(work, stream).detach();
    queue.has_work.notify_one();
  }
}

void await(Lock& lock, const Clock& clock) {
  request(clock);
  gpu.progress.wait(lock, [&] { return has_reached(clock); });
}

void work(int stream) {
  Queue& queue = gpu.queues[stream];
  Lock lock(gpu.mutex);
  while (true) {
    queue.has_work.wait(lock, [&] { return !queue.awaited.empty(); });
    auto [after, run] = std::move(queue.kernels.front());
    queue.kernels.pop_front();
    await(lock, after);
    lock.unlock();
    std::string error;
    try {
      run();
    } catch (const std::exception& exception) {
      error = exception.what();
    }
    run = nullptr;
    lock.lock();
    if (gpu.error.empty()) gpu.error = error;
    if (queue.awaited.erase(++queue.done)) gpu.progress.notify_all();
  }
}

// In CUDA's default capture mode, a query or a wait on any thread fails, and spoils the capture.
void refuse_during_capture() {
  Lock lock(gpu.mutex);
  if (!gpu.capture) return;
  gpu.capture->is_invalid = true;
  TORCH_CHECK(false, "CUDA error: operation not permitted when stream is capturing");
}

bool query(const Clock& clock) {
  refuse_during_capture();
  Lock lock(gpu.mutex);
  request(clock);  // A loop of queries must end.
  if (!has_reached(clock)) return false;
  // What a watchdog happens to see must not hide a race.
  if (gettid() == getpid()) gpu.host = merged(gpu.host, clock);
  return true;
}

struct Event {
  Clock clock;
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return {c10::kCUDA, current_device}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device.index()); }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, getStream(device).device());
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return new_stream(device.index(), priority < 0);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool is_high) const override {
    return new_stream(device.index(), is_high);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::Stream previous = getStream(stream.device());
    current_stream_id = stream.id();
    return previous;
  }
  bool isStreamCapturing(const c10::Stream& stream) const override { return is_capturing(stream.id()); }
  bool queryStream(const c10::Stream& stream) const override { return query(now(stream.id())); }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(now(stream.id())); }
  void synchronizeDevice(c10::DeviceIndex) const override { synchronize(everything()); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    record_stream(data.get(), stream.id());
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag flag) const override {
    if (!*event) *event = new Event;
    Event& recorded = *static_cast<Event*>(*event);
    if (flag == c10::EventFlag::BACKEND_DEFAULT) {  // enable_timing
      auto time = recorded.time = std::make_shared<std::chrono::steady_clock::time_point>();
      enqueue(stream.id(), {"timestamp", {}, [time] { *time = std::chrono::steady_clock::now(); }});
    }
    recorded.clock = now(stream.id());
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) wait_on_stream(stream.id(), static_cast<Event*>(event)->clock);
  }
  bool queryEvent(void* event) const override { return !event || query(static_cast<Event*>(event)->clock); }
  void synchronizeEvent(void* event) const override {
    if (event) synchronize(static_cast<Event*>(event)->clock);
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    const Event &start = *static_cast<Event*>(first), &end = *static_cast<Event*>(second);
    TORCH_CHECK(is_done(merged(start.clock, end.clock)),
                "Both events must be completed before calculating elapsed time.");
    return std::chrono::duration<double, std::milli>(*end.time - *start.time).count();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

}  // namespace

bool forbids_host_waits = false;

c10::DeviceIndex device_count() {
  static const char* count = std::getenv("SIMULATED_GPUS");
  return count ? std::atoi(count) : 4;
}

c10::Stream current_stream(c10::DeviceIndex device) {
  return c10::Stream(c10::Stream::UNSAFE, {c10::kCUDA, device < 0 ? current_device : device}, current_stream_id);
}

c10::Stream new_stream(c10::DeviceIndex device, bool is_high_priority) {
  Lock lock(gpu.mutex);
  int id = 1 + is_high_priority * kPoolSize + gpu.created[is_high_priority]++ % kPoolSize;
  return c10::Stream(c10::Stream::UNSAFE, current_stream(device).device(), id);
}

Clock merged(Clock one, const Clock& other) {
  for (int stream = 0; stream < kStreams; stream++) one[stream] = std::max(one[stream], other[stream]);
  return one;
}

Clock now(c10::StreamId stream) {
  Lock lock(gpu.mutex);
  return merged(gpu.queues[stream].clock, gpu.host);
}

Clock everything() {
  Lock lock(gpu.mutex);
  Clock clock;
  for (int stream = 0; stream < kStreams; stream++) clock[stream] = gpu.queues[stream].clock[stream];
  return clock;
}

void wait_on_stream(c10::StreamId stream, const Clock& clock) {
  Lock lock(gpu.mutex);
  gpu.queues[stream].clock = merged(gpu.queues[stream].clock, clock);
}

Clock enqueue(c10::StreamId stream, Kernel kernel) {
  Lock lock(gpu.mutex);
  Queue& queue = gpu.queues[stream];
  queue.clock = merged(queue.clock, gpu.host);
  queue.kernels.emplace_back(queue.clock, std::move(kernel.run));
  queue.clock[stream]++;
  Clock clock = queue.clock;
  lock.unlock();
  check_for_races(kernel.name, kernel.accesses, stream, clock);
  return clock;
}

Clock launch(c10::StreamId stream, Kernel kernel) {
  if (is_capturing(stream)) {
    gpu.capture->kernels.push_back(std::move(kernel));
    return {};
  }
  Clock clock = enqueue(stream, std::move(kernel)), earlier{};
  earlier[stream] = clock[stream] - kQueueLength;
  if (!is_done(earlier)) {
    earlier[stream] += kQueueLength / 4;
    finish(earlier);
  }
  return clock;
}

bool is_done(const Clock& clock) {
  Lock lock(gpu.mutex);
  return has_reached(clock);
}

void start(const Clock& clock) {
  Lock lock(gpu.mutex);
  request(clock);
}

void finish(const Clock& clock) {
  without_gil([&] {
    Lock lock(gpu.mutex);
    await(lock, clock);
  });
}

void synchronize(const Clock& clock) {
  TORCH_CHECK(!forbids_host_waits, "called a synchronizing CUDA operation");
  refuse_during_capture();
  finish(clock);
  Lock lock(gpu.mutex);
  gpu.host = merged(gpu.host, clock);
  std::string error = std::exchange(gpu.error, "");
  TORCH_CHECK(error.empty(), "CUDA error: an earlier kernel failed: ", error);
}

void begin_capture(Graph& graph) {
  Lock lock(gpu.mutex);
  graph.stream = current_stream_id;
  gpu.capture = &graph;
}

void end_capture() {
  Lock lock(gpu.mutex);
  TORCH_CHECK(!std::exchange(gpu.capture, nullptr)->is_invalid,
              "CUDA error: operation failed due to a previous error during capture");
}

bool is_capturing(c10::StreamId stream) {
  Lock lock(gpu.mutex);
  return gpu.capture && gpu.capture->stream == stream;
}

}  // namespace simulated
