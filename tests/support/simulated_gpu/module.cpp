// The Python module, and the half of ProcessGroupNCCL that launches kernels. nccl.py has what those kernels do.
#include <c10/core/StreamGuard.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "device.h"

namespace py = pybind11;

namespace simulated {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

// A collective on the group's own stream. To wait for it holds the current stream, not the host.
struct Work final : c10d::Work {
  Work(const Clock& done, const Tensors& outputs, c10::Stream stream) : done(done), outputs(outputs) {
    c10::StreamGuard guard(stream);  // The future records its event there.
    future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{stream.device()});
    future->markCompleted(outputs);
  }
  void synchronize() override { wait_on_stream(current_stream().id(), done); }
  bool wait(std::chrono::milliseconds) override { return synchronize(), true; }
  bool isCompleted() override { return start(done), is_done(done); }
  Tensors result() override { return outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }

  Clock done;
  Tensors outputs;
  c10::intrusive_ptr<c10::ivalue::Future> future;
};

class Backend final : public c10d::Backend {
 public:
  // The communicator is never released, because a kernel or a destructor may run on a thread without the GIL.
  Backend(int rank, int size, py::object communicator)
      : c10d::Backend(rank, size), communicator_(communicator.release()) {}

  const std::string getBackendName() const override { return "nccl"; }
  void setSequenceNumberForGroup() override {}

  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return collective("broadcast", options.rootRank, tensors, tensors, options.asyncOp);
  }
  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return collective("all_reduce", options.reduceOp.op_, tensors, tensors, options.asyncOp);
  }
  WorkPointer allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                        const c10d::AllgatherOptions& options) override {
    return collective("all_gather", 0, inputs, outputs[0], options.asyncOp);
  }
  WorkPointer _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override {
    TORCH_CHECK(output.numel() == input.numel() * size_,
                "output tensor size must be equal to world_size times input tensor size");
    return collective("all_gather", 0, {input}, {output}, options.asyncOp);
  }
  WorkPointer reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                             const c10d::ReduceScatterOptions& options) override {
    return collective("reduce_scatter", options.reduceOp.op_, inputs[0], outputs, options.asyncOp);
  }
  WorkPointer _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                   const c10d::ReduceScatterOptions& options) override {
    TORCH_CHECK(input.numel() == output.numel() * size_,
                "input tensor must be the same size as output size times world size");
    return collective("reduce_scatter", options.reduceOp.op_, {input}, {output}, options.asyncOp);
  }
  WorkPointer alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    TORCH_CHECK(inputs.size() == size_t(size_) && outputs.size() == inputs.size(), "one tensor per rank is needed");
    return collective("all_to_all", 0, inputs, outputs, options.asyncOp);
  }
  WorkPointer alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_sizes,
                            std::vector<int64_t>& input_sizes, const c10d::AllToAllOptions& options) override {
    TORCH_CHECK(output.is_contiguous() && input.is_contiguous(), "Tensors must be contiguous");
    Tensors outputs = output.split_with_sizes(output_sizes), inputs = input.split_with_sizes(input_sizes);
    return alltoall(outputs, inputs, options);
  }
  WorkPointer barrier(const c10d::BarrierOptions& options) override {
    Tensors token{at::zeros({1}, current_stream().device())};
    WorkPointer work = collective("all_reduce", c10d::ReduceOp::SUM, token, token, true);
    synchronize(static_cast<Work&>(*work).done);
    return work;
  }

  // Both free the communicator's memory, and CUDA does that only once no kernel of any stream is left.
  void abort() override {
    is_aborted_ = true;
    close();
    if (stream_) finish(everything());
  }
  void shutdown() override {
    if (stream_ && !is_aborted_) finish(everything());
    close();
  }

  // Another rank has begun this collective. That counts as waiting for it.
  void begin(size_t number) {
    begun_ = std::max(begun_, number + 1);
    if (number < launched_.size()) start(launched_[number]);
  }

 private:
  WorkPointer collective(const std::string& kind, int64_t detail, const Tensors& inputs, const Tensors& outputs,
                         bool is_async) {
    TORCH_CHECK_WITH(DistBackendError, !is_aborted_, "NCCL communicator was aborted on rank ", rank_, ".");
    c10::Stream stream = current_stream(inputs[0].device().index());
    if (!stream_) {  // The first collective blocks the host until all ranks have come.
      py::gil_scoped_acquire gil;
      communicator_.attr("connect")(stream.device_index());
      stream_ = new_stream(stream.device_index(), false);
    }
    if (is_async) {
      wait_on_stream(stream_->id(), now(stream.id()));
      stream = *stream_;
    }
    std::vector<Access> accesses;
    auto aliases = [&](const Tensors& tensors, bool writes) {
      Tensors result;
      for (const at::Tensor& tensor : tensors) {
        TORCH_CHECK_VALUE(tensor.is_cuda() && !tensor.is_sparse(), "Tensors must be CUDA and dense");
        TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
        if (is_async) record_stream(tensor.storage().data(), stream.id());
        accesses.push_back(access_to(tensor, writes));
        result.push_back(host_alias(tensor));
      }
      return result;
    };
    // NCCL runs a communicator's kernels in the order of their launch, whichever streams they are on. It does not
    // promise that this orders other work, so the race check does not count it as a wait.
    Clock previous = launched_.empty() ? Clock{} : launched_.back();
    auto run = [communicator = communicator_, number = launched_.size(), previous, kind, detail,
                in = aliases(inputs, false), out = aliases(outputs, true)] {
      finish(previous);
      py::gil_scoped_acquire gil;
      communicator.attr("run")(number, kind, detail, in, out);
    };
    Clock done = launch(stream.id(), {"NCCL's " + kind, accesses, run});
    {
      py::gil_scoped_acquire gil;  // It guards these two against `begin`.
      launched_.push_back(done);
      if (launched_.size() <= begun_) start(done);
    }
    return is_async ? WorkPointer(c10::make_intrusive<Work>(done, outputs, stream)) : WorkPointer();
  }

  void close() {
    py::gil_scoped_acquire gil;
    communicator_.attr("close")();
  }

  py::handle communicator_;
  std::optional<c10::Stream> stream_;  // set once it is connected
  std::vector<Clock> launched_;
  size_t begun_ = 0;
  std::atomic<bool> is_aborted_ = false;
};

}  // namespace

void report(const std::string& fault) {
  py::gil_scoped_acquire gil;
  py::error_scope keeps_a_pending_exception;
  py::module_::import("simulated_gpu").attr("report")(fault);
}

void without_gil(const std::function<void()>& block) {
  std::optional<py::gil_scoped_release> release;
  if (PyGILState_Check()) release.emplace();
  block();
}

PYBIND11_MODULE(_simulated_gpu, module) {
  py::module_::import("torch");  // It defines the base class.
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init<int, int, py::object>())
      .def("begin", &Backend::begin);
  py::class_<Graph>(module, "Graph")
      .def(py::init())
      .def("capture_begin", [](Graph& graph, py::args, py::kwargs) { begin_capture(graph); })
      .def("capture_end", [](Graph&) { end_capture(); })
      .def("replay", [](Graph& graph) {
        for (const Kernel& kernel : graph.kernels) launch(current_stream().id(), kernel);
      });
  module.def("device_count", &device_count);
  module.def("default_generator", &default_generator);
  module.def("is_capturing", [] { return is_capturing(current_stream().id()); });
  module.def("set_capacity", [](size_t size) { capacity = size; });
  module.def("forbid_host_waits", [](bool forbidden) { forbids_host_waits = forbidden; });
  module.def("resize_storage",
             [](c10::Storage storage, size_t size) { resize_storage(*storage.unsafeGetStorageImpl(), size); });
  module.def("peek", [](const at::Tensor& tensor) { return at::Tensor(host_alias(tensor)).clone(); });
}

}  // namespace simulated
