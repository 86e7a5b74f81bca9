// The caching allocator, pinned memory, and the check that streams take turns on each byte.
#include <c10/core/CachingDeviceAllocator.h>
#include <pthread.h>

#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <set>

#include "device.h"

namespace simulated {
namespace {

constexpr size_t kRounding = 512;  // as in torch's allocator
constexpr int kPoison = 0xFF;      // NaN in every floating-point dtype, and -1 in the integer ones

// What one stream has done to a block: for each range and kind of access, the last kernel's count and name.
struct History {
  std::map<std::tuple<const char*, const char*, bool>, std::pair<int64_t, std::string>> accesses;
  int64_t latest = 0;
};

struct Block {
  size_t size;
  bool is_pinned;
  c10::StreamId stream;              // the one that it was allocated on, and that alone gets it again
  std::set<c10::StreamId> recorded;  // by `record_stream`
  std::map<c10::StreamId, History> histories;
};

struct Memory {
  std::mutex mutex;
  std::map<const char*, Block> blocks;
  std::map<std::pair<c10::StreamId, size_t>, std::vector<char*>> cached;
  std::list<std::pair<char*, Clock>> still_used;  // freed, but not before their recorded streams get there
  c10::CachingAllocator::Stat allocated;
};

Memory& memory = *new Memory;
const int fork_guard =
    pthread_atfork([] { memory.mutex.lock(); }, [] { memory.mutex.unlock(); }, [] { memory.mutex.unlock(); });

using Lock = std::unique_lock<std::mutex>;

Block* block_at(const void* address) {
  auto after = memory.blocks.upper_bound(static_cast<const char*>(address));
  if (after == memory.blocks.begin()) return nullptr;
  auto& [begin, block] = *std::prev(after);
  return address < begin + block.size ? &block : nullptr;
}

size_t rounded(size_t size) { return (size + kRounding - 1) / kRounding * kRounding; }

char* new_block(size_t size, bool is_pinned, c10::StreamId stream) {
  char* begin = static_cast<char*>(std::memset(std::aligned_alloc(kRounding, size), kPoison, size));
  memory.blocks[begin] = {size, is_pinned, stream};
  return begin;
}

// The block's stream may write to it from now on. The poison stands for that, so a stream that still uses it races.
void return_to_cache(char* begin) {
  Lock lock(memory.mutex);
  Block& block = memory.blocks.at(begin);
  for (c10::StreamId stream : std::exchange(block.recorded, {})) block.histories.erase(stream);
  lock.unlock();
  size_t size = block.size;
  enqueue(block.stream,
          {"the reuse of freed memory", {{begin, begin + size, true}}, [=] { std::memset(begin, kPoison, size); }});
  lock.lock();
  std::erase_if(block.histories, [&](auto& entry) { return entry.first != block.stream; });
  std::erase_if(block.histories[block.stream].accesses,
                [&](auto& entry) { return entry.second.first < block.histories[block.stream].latest; });
  memory.cached[{block.stream, size}].push_back(begin);
}

void free_on_device(void* address) {
  char* begin = static_cast<char*>(address);
  Lock lock(memory.mutex);
  const Block& block = memory.blocks.at(begin);
  memory.allocated.decrease(block.size);
  lock.unlock();
  if (is_capturing(block.stream)) return;  // It stays the graph's.
  if (block.recorded.empty()) return return_to_cache(begin);
  Clock last_use{};
  for (c10::StreamId stream : block.recorded) last_use = merged(last_use, now(stream));
  lock.lock();
  memory.still_used.emplace_back(begin, last_use);
}

void collect_finished_blocks() {
  Lock lock(memory.mutex);
  auto waiting = std::exchange(memory.still_used, {});
  lock.unlock();
  waiting.remove_if([](auto& entry) { return is_done(entry.second) && (return_to_cache(entry.first), true); });
  lock.lock();
  memory.still_used.splice(memory.still_used.end(), waiting);
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t requested) override {
    c10::Stream stream = current_stream();
    if (!requested) return {nullptr, stream.device()};
    collect_finished_blocks();
    size_t size = rounded(requested);
    Lock lock(memory.mutex);
    TORCH_CHECK_WITH(OutOfMemoryError, memory.allocated.current + size <= capacity,
                     "CUDA out of memory. Tried to allocate ", size, " bytes, with ", memory.allocated.current, " of ",
                     capacity, " in use.");
    memory.allocated.increase(size);
    auto& cached = memory.cached[{stream.id(), size}];
    if (cached.empty()) cached.push_back(new_block(size, false, stream.id()));
    char* begin = cached.back();
    cached.pop_back();
    return {begin, begin, free_on_device, stream.device()};
  }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "Copy-on-write is not simulated."); }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override { record_stream(data.get(), stream.id()); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}  // Cached blocks do not count against the capacity.
  void resetAccumulatedStats(c10::DeviceIndex) override { memory.allocated.reset_accumulated(); }
  void resetPeakStats(c10::DeviceIndex) override { memory.allocated.reset_peak(); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    return {capacity - memory.allocated.current, capacity};
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = memory.allocated;
    return stats;
  }
};

// A queued copy holds its pinned tensor, which has the effect of torch's rule that such memory is reused only after it.
struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t requested) override {
    Lock lock(memory.mutex);
    char* begin = new_block(rounded(requested + 1), true, 0);
    auto release = [](void* address) {
      Lock lock(memory.mutex);
      memory.blocks.erase(static_cast<char*>(address));
      std::free(address);
    };
    return {begin, begin, release, c10::kCPU};
  }
  void copy_data(void* target, const void* source, size_t size) const override { std::memcpy(target, source, size); }
};

const int registration = (c10::SetAllocator(c10::kCUDA, device_allocator()), 0);

}  // namespace

size_t capacity = size_t(80) << 30;

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* address) {
  Lock lock(memory.mutex);
  const Block* block = block_at(address);
  return block && block->is_pinned;
}

void record_stream(const void* address, c10::StreamId stream) {
  Lock lock(memory.mutex);
  if (Block* block = block_at(address); block && stream != block->stream) block->recorded.insert(stream);
}

void resize_storage(c10::StorageImpl& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr data = device_allocator()->allocate(size);
  data.unsafe_set_device(storage.device());
  if (size_t kept = std::min(size, storage.nbytes())) {
    auto *source = static_cast<char*>(storage.mutable_data()), *target = static_cast<char*>(data.get());
    std::vector<Access> accesses{{source, source + kept, false}, {target, target + kept, true}};
    launch(current_stream().id(), {"resize_", accesses, [=] { std::memcpy(target, source, kept); }});
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

// A race is two accesses to the same bytes from different streams, one of them a write, that no wait orders.
void check_for_races(const std::string& name, const std::vector<Access>& accesses, c10::StreamId stream,
                     const Clock& clock) {
  auto describe = [](const std::string& kernel, bool writes, c10::StreamId on) {
    return c10::str(kernel, writes ? " writes" : " reads", " on stream ", on);
  };
  std::string race;
  Lock lock(memory.mutex);
  for (const Access& access : accesses) {
    Block* block = access.begin < access.end ? block_at(access.begin) : nullptr;
    if (!block) continue;
    for (const auto& [other, history] : block->histories) {
      if (history.latest <= clock[other]) continue;
      for (const auto& [range, last] : history.accesses) {
        const auto& [begin, end, writes] = range;
        if (last.first > clock[other] && (writes || access.writes) && begin < access.end && access.begin < end)
          race = c10::str("race: ", describe(name, access.writes, stream), ", and does not wait while ",
                          describe(last.second, writes, other));
      }
    }
    History& own = block->histories[stream];
    own.accesses[{access.begin, access.end, access.writes}] = {own.latest = clock[stream], name};
  }
  lock.unlock();
  if (!race.empty()) report(race);
}

}  // namespace simulated
