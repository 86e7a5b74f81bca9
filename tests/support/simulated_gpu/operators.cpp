// Operators on the device. Each is queued as the CPU's kernel, which later runs on the same bytes.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "device.h"

namespace simulated {
namespace {

using at::Tensor;
using c10::IValue;
using std::optional;

// While it lasts, an operator goes straight to the CPU's kernel: past autograd, autocast and dispatch modes.
struct OnHost : c10::impl::ForceDispatchKeyGuard {
  OnHost()
      : ForceDispatchKeyGuard(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                              c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset) {}
};

// Memory and metadata, which the host handles at once

Tensor empty(at::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device> device,
             optional<bool>, optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, device_allocator(), c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, optional<at::ScalarType> dtype,
                     optional<at::Layout> = {}, optional<at::Device> device = {}, optional<bool> = {}) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, device_allocator(),
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA), c10::dtype_or_default(dtype));
}

// Forward-mode autograd's zeros, which have no memory.
Tensor zero_tensor(at::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>,
                   optional<at::Device> device, optional<bool>) {
  at::native::ZeroTensorAllocator allocator(current_stream(device->index()).device());
  c10::DispatchKeySet keys({c10::DispatchKey::CUDA, c10::DispatchKey::ZeroTensor});
  return at::detail::empty_generic(size, &allocator, keys, c10::dtype_or_default(dtype), {});
}

void grow_storage(const Tensor& self) {
  size_t needed =
      at::detail::computeStorageNbytes(self.sizes(), self.strides(), self.itemsize(), self.storage_offset());
  if (needed > self.storage().nbytes()) resize_storage(*self.storage().unsafeGetStorageImpl(), needed);
}

const Tensor& resize_(const Tensor& self, at::IntArrayRef size, optional<at::MemoryFormat> format) {
  if (self.sizes() != size) self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow_storage(self);
  return self;
}

Tensor& set_storage_(Tensor& self, at::Storage storage, int64_t offset, at::IntArrayRef size, at::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == self.device(), "Attempted to set the storage of a tensor on device ", self.device(),
              " to a storage on different device ", storage.device());
  c10::TensorImpl& tensor = *self.unsafeGetTensorImpl();
  tensor.set_storage_keep_dtype(std::move(storage));
  tensor.set_storage_offset(offset);
  stride.empty() ? tensor.set_sizes_contiguous(size) : tensor.set_sizes_and_strides(size, stride);
  grow_storage(self);
  return self;
}

Tensor& set_empty_(Tensor& self) {
  return set_storage_(self, empty({0}, {}, {}, self.device(), {}, {}).storage(), 0, {0}, {});
}

// Copies

// Only a `non_blocking` copy of pinned memory is left to the device. Pageable memory is read at once, and written
// before the call returns.
Tensor& copy_(Tensor& self, const Tensor& source, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  OnHost on_host;
  if (self.is_meta() || !source.expand(self.sizes()).numel()) return self;
  const Tensor& on_cpu = self.is_cpu() ? self : source;
  bool is_pageable = on_cpu.is_cpu() && !is_pinned(on_cpu.const_data_ptr());
  Tensor target = self.is_cuda() ? host_alias(self) : self.alias();
  Tensor values = source.is_cuda() ? host_alias(source) : is_pageable ? source.clone() : source.alias();
  Clock done = launch(current_stream().id(), {"copy_", {access_to(source, false), access_to(self, true)}, [=] {
                                                OnHost on_host;
                                                target.copy_(values);
                                              }});
  if (on_cpu.is_cpu() && (!non_blocking || (is_pageable && self.is_cpu()))) synchronize(done);
  return self;
}

// Random numbers

struct DeviceGenerator final : at::CPUGeneratorImpl {
  explicit DeviceGenerator(c10::DeviceIndex device) { device_ = current_stream(device).device(); }
  DeviceGenerator* clone_impl() const override {
    auto* clone = new DeviceGenerator(device_.index());
    clone->set_state(*get_state());
    return clone;
  }
};

// As on CUDA, the generator moves on at the launch, and the kernel's numbers are settled then.
uint64_t draw_seed(const IValue& given, c10::DeviceIndex device) {
  at::Generator generator = given.isNone() ? default_generator(device) : given.toGenerator();
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  return generator.get<DeviceGenerator>()->random64();
}

// The CPU's kernel takes no generator.
std::tuple<Tensor, Tensor> native_dropout(const Tensor& input, double p, optional<bool> train) {
  double keep = train.value_or(true) ? 1 - p : 1;
  Tensor mask = input.new_empty(input.sizes(), at::kBool).bernoulli_(keep);
  return {input.mul(mask).mul_(keep ? 1 / keep : 0), mask};
}

// All other operators

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, function));
  return list;
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> tensors;
  for (const IValue& value : values)
    map_tensors(value, [&](const Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

Tensor like(const Tensor& tensor) {
  return at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

// One call of an operator on the device.
class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack arguments)
      : op_(op), schema_(op.schema()), arguments_(std::move(arguments)) {
    for (size_t i = 0; i < arguments_.size(); i++) {
      const c10::Argument& formal = schema_.arguments()[i];
      for (const Tensor& tensor : tensors_in(arguments_[i])) {
        bool may_be_on_cpu = (tensor.dim() == 0 && !is_written(formal)) || arguments_[i].isOptionalTensorList();
        if (tensor.is_cpu() && may_be_on_cpu) continue;
        if (!device_) device_ = tensor.device();
        TORCH_CHECK(tensor.device() == device_,
                    "Expected all tensors to be on the same device, but found at least two devices, ", *device_,
                    " and ", tensor.device(), "! (in ", schema_.name(), ")");
        has_unsized_output_ |= formal.is_out() && !tensor.numel();
      }
    }
    TORCH_CHECK_NOT_IMPLEMENTED(device_ && op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU), schema_.name(),
                                " is not simulated.");
    for (size_t i = 0; i < arguments_.size(); i++)
      if (*schema_.arguments()[i].type() == *c10::OptionalType::create(c10::GeneratorType::get()))
        generator_ = {i, draw_seed(arguments_[i], device_->index())};
  }

  torch::jit::Stack launch() {
    OnHost on_host;
    torch::jit::Stack results(schema_.returns().size());
    bool allocates =
        has_unsized_output_ || !std::all_of(schema_.returns().begin(), schema_.returns().end(), is_written);
    if (allocates) results = allocate_outputs();
    std::vector<Access> accesses;
    for (size_t i = 0; i < arguments_.size(); i++)
      for (const Tensor& tensor : tensors_in(arguments_[i]))
        accesses.push_back(access_to(tensor, is_written(schema_.arguments()[i])));
    torch::jit::Stack aliases;
    for (size_t i = 0; i < results.size(); i++) {
      for (const Tensor& tensor : tensors_in(results[i])) accesses.push_back(access_to(tensor, true));
      aliases.push_back(map_tensors(results[i], host_alias));
      if (is_written(schema_.returns()[i])) results[i] = argument_returned_as(schema_.returns()[i]);
    }
    auto run = [op = op_, aliases, stack = host_arguments([](const Tensor& tensor) { return host_alias(tensor); })] {
      OnHost on_host;
      torch::jit::Stack results = stack;
      op.callBoxed(results);
      for (size_t i = 0; i < aliases.size(); i++) {
        std::vector<Tensor> targets = tensors_in(aliases[i]), values = tensors_in(results[i]);
        for (size_t j = 0; j < targets.size(); j++) targets[j].copy_(values[j]);
      }
    };
    simulated::launch(current_stream().id(), {schema_.name(), accesses, run});
    return results;
  }

 private:
  // A dry run on zeros shows the outputs' sizes. Where they depend on values, the host waits for the device, as on
  // CUDA, and makes the dry run on a copy of the values. So it does if zeros fail, which also raises for bad arguments.
  torch::jit::Stack allocate_outputs() {
    bool needs_values = op_.hasTag(at::Tag::data_dependent_output) ||
                        (op_.hasTag(at::Tag::dynamic_output_shape) && schema_.name() != "aten::index");
    if (!needs_values) {
      try {
        return dry_run([](const Tensor& tensor) { return like(tensor).zero_(); });
      } catch (const std::exception&) {
      }
    }
    synchronize(now(current_stream().id()));
    return dry_run([](const Tensor& tensor) { return Tensor(host_alias(tensor)).clone(); });
  }

  torch::jit::Stack dry_run(const std::function<Tensor(const Tensor&)>& stand_in) {
    torch::jit::Stack stand_ins = host_arguments(stand_in), results = stand_ins;
    op_.callBoxed(results);
    for (size_t i = 0; i < arguments_.size(); i++)
      if (schema_.arguments()[i].is_out() && arguments_[i].isTensor())
        resize_(arguments_[i].toTensor(), stand_ins[i].toTensor().sizes(), {});
    for (size_t i = 0; i < results.size(); i++)
      results[i] = is_written(schema_.returns()[i]) ? IValue() : map_tensors(results[i], [&](const Tensor& tensor) {
        return empty_strided(tensor.sizes(), tensor.strides(), tensor.scalar_type(), {}, device_);
      });
    return results;
  }

  // Scalars and indices on the CPU are read at the launch.
  torch::jit::Stack host_arguments(const std::function<Tensor(const Tensor&)>& replace) const {
    torch::jit::Stack stack;
    for (const IValue& argument : arguments_)
      stack.push_back(map_tensors(argument, [&](const Tensor& tensor) {
        return tensor.is_cuda()                                    ? replace(tensor)
               : tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor
                                                                   : tensor.clone();
      }));
    if (generator_) stack[generator_->first] = at::detail::createCPUGenerator(generator_->second);
    return stack;
  }

  const IValue& argument_returned_as(const c10::Argument& result) const {
    auto is_it = [&](const c10::Argument& formal) {
      return is_written(formal) && *formal.alias_info() == *result.alias_info();
    };
    return arguments_.at(std::find_if(schema_.arguments().begin(), schema_.arguments().end(), is_it) -
                         schema_.arguments().begin());
  }

  c10::OperatorHandle op_;
  const c10::FunctionSchema& schema_;
  torch::jit::Stack arguments_;
  optional<at::Device> device_;
  optional<std::pair<size_t, uint64_t>> generator_;  // its place among the arguments, and the kernel's seed
  bool has_unsized_output_ = false;
};

// cuBLAS keeps a workspace for each thread and stream, which it takes from the caching allocator at their first
// product.
void reserve_workspace() {
  thread_local auto& workspaces = *new std::map<c10::StreamId, c10::DataPtr>;
  c10::DataPtr& workspace = workspaces[current_stream().id()];
  if (!workspace) workspace = device_allocator()->allocate(128 << 10);
}

void any_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (op.schema().name().ends_with("mm")) reserve_workspace();
  Call call(op, torch::jit::pop(*stack, op.schema().arguments().size()));
  for (IValue& result : call.launch()) stack->push_back(std::move(result));
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&any_operator>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("_efficientzerotensor", &zero_tensor);
  library.impl("resize_", &resize_);
  library.impl("set_", &set_empty_);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(&at::native::set_));
  library.impl("set_.source_Storage_storage_offset", &set_storage_);
  library.impl("set_.source_Tensor", &at::native::set_tensor_);
  library.impl("is_set_to", &at::native::is_set_to);
  library.impl("as_strided", &at::native::as_strided_tensorimpl);
  library.impl("view", &at::native::view);
  library.impl("view_as_complex", &at::native::view_as_complex);
  library.impl("view_as_real", &at::native::view_as_real);
  library.impl("unfold", &at::native::unfold);
  library.impl("_reshape_alias", &at::native::_reshape_alias);
  library.impl("record_stream",
               [](Tensor& self, c10::Stream stream) { record_stream(self.storage().data(), stream.id()); });
  library.impl("copy_", &copy_);
  library.impl("native_dropout", &native_dropout);
  // These have kernels of their own on a GPU. A build without CUDA would take them apart, or look for cuDNN.
  for (const char* name :
       {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "silu_backward"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&any_operator>());
}

}  // namespace

Access access_to(const at::TensorBase& tensor, bool writes) {
  if (!tensor.numel()) return {nullptr, nullptr, writes};
  auto* begin = static_cast<const char*>(tensor.const_data_ptr());
  return {begin, begin + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize()), writes};
}

at::TensorBase host_alias(const at::TensorBase& tensor) {
  const c10::Storage& storage = tensor.storage();
  size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(needed <= storage.nbytes(), "CUDA error: an illegal memory access was encountered");
  c10::Storage bytes(c10::Storage::use_byte_size_t(), storage.nbytes(),
                     c10::DataPtr(storage.mutable_data(), c10::kCPU));
  auto alias = at::detail::make_tensor_base<c10::TensorImpl>(
      std::move(bytes), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     optional<int64_t>(tensor.storage_offset()));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

const at::Generator& default_generator(c10::DeviceIndex device) {
  static auto& generators = *new std::map<c10::DeviceIndex, at::Generator>;
  at::Generator& generator = generators[current_stream(device).device_index()];
  if (!generator.defined()) generator = at::make_generator<DeviceGenerator>(device);
  return generator;
}

}  // namespace simulated

namespace at {

// How the rest of torch learns that there is a CUDA. It looks once, so this must be loaded before torch is imported.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return simulated::device_count(); }
  DeviceIndex getCurrentDevice() const override { return simulated::current_stream().device_index(); }
  bool isPinnedPtr(const void* address) const override { return simulated::is_pinned(address); }
  Allocator* getPinnedMemoryAllocator() const override { return simulated::pinned_allocator(); }
  Allocator* getCUDADeviceAllocator() const override { return simulated::device_allocator(); }
  const Generator& getDefaultGenerator(DeviceIndex device) const override {
    return simulated::default_generator(device);
  }
  Generator getNewGenerator(DeviceIndex device) const override {
    return make_generator<simulated::DeviceGenerator>(device);
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
