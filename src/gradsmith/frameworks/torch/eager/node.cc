// The node: an autograd node for plain CPU tensors, which runs the schedules that `node.py` describes.
//
// It decides nothing. Python makes a route for each layout, and this file finds it again, calls its kernels
// and saves what it names. Whatever is unusual goes back to Python, which also words every error.

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <pthread.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

namespace {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;
using autograd::variable_list;
using Ints = std::vector<int64_t>;

// ---- Python

// `relay(function, values)` makes every call into Python.
PyObject* relay;
// A list that is empty unless some thread is inside `gs.config(kernels=False)`.
PyObject* blocks_without_kernels;
// OpenMP's threads do not survive a fork, and the child would wait for them for ever.
bool is_forked = false;

struct WithGil {
  PyGILState_STATE state = PyGILState_Ensure();
  ~WithGil() { PyGILState_Release(state); }
};

// Takes over a new reference, or throws the error for which there is none.
py::object owned(PyObject* object) {
  if (!object) {
    python_error error;
    error.persist();  // The engine may raise it on another thread.
    throw std::move(error);
  }
  return py::reinterpret_steal<py::object>(object);
}

// Of a tuple.
PyObject* item(py::handle tuple, size_t index) { return PyTuple_GET_ITEM(tuple.ptr(), index); }

int64_t int_of(py::handle number) { return PyLong_AsLongLong(number.ptr()); }

Ints ints_of(py::handle numbers) {
  Ints ints;
  for (py::handle number : numbers) ints.push_back(int_of(number));
  return ints;
}

// ---- Values and their layouts

// A tensor or a number. With neither, it is the `dy` of a result that was not used.
struct Value {
  at::Tensor tensor;
  std::optional<double> number;
};
using Values = c10::SmallVector<Value, 12>;
using Layout = c10::SmallVector<int64_t, 48>;

py::object call_python(PyObject* function, c10::ArrayRef<Value> values) {
  py::object tuple = owned(PyTuple_New(values.size()));
  for (size_t i = 0; i < values.size(); ++i) {
    const Value& value = values[i];
    PyObject* object = value.number ? PyFloat_FromDouble(*value.number) : THPVariable_Wrap(value.tensor);
    PyTuple_SET_ITEM(tuple.ptr(), i, owned(object).release().ptr());
  }
  return owned(PyObject_CallFunctionObjArgs(relay, function, tuple.ptr(), nullptr));
}

// For a function that returns tensors and None.
variable_list tensors_from_python(PyObject* function, c10::ArrayRef<Value> values) {
  WithGil gil;
  py::object results = call_python(function, values);
  variable_list tensors;
  for (py::handle one : results) {
    TORCH_CHECK_TYPE(one.is_none() || THPVariable_Check(one.ptr()), "gradsmith expected a tensor");
    tensors.push_back(one.is_none() ? at::Tensor() : THPVariable_Unpack(one.ptr()));
  }
  return tensors;
}

// As `private.is_plain_mode`.
bool is_plain_mode() {
  constexpr c10::DispatchKeySet usual({c10::DispatchKey::BackendSelect, c10::DispatchKey::ADInplaceOrView});
  return !(c10::impl::tls_local_dispatch_key_set().included_.raw_repr() & ~usual.raw_repr()) &&
         !autograd::ForwardADLevel::try_get_by_idx(0);
}

// Sparse, nested, wrapped, negated and all-zero tensors each have a dispatch key beyond these.
bool is_plain(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet usual({c10::DispatchKey::CPU, c10::DispatchKey::ADInplaceOrView,
                                       c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutocastCPU});
  return !(tensor.key_set().raw_repr() & ~usual.raw_repr()) && tensor.has_storage() && tensor.numel() &&
         tensor.storage().data();
}

// Adds all that a route depends on to `layout`. False if a tensor is not plain.
bool describe(const Values& values, Layout& layout) {
  for (const auto& [tensor, number] : values) {
    if (!tensor.defined()) {
      layout.push_back(number ? -1 : -2);
      continue;
    }
    if (!is_plain(tensor)) return false;
    layout.append({tensor.dim(), static_cast<int64_t>(tensor.scalar_type()), tensor.requires_grad()});
    for (c10::IntArrayRef part : {tensor.sizes(), tensor.strides()}) layout.append(part.begin(), part.end());
  }
  return true;
}

// ---- Schedules. They borrow their Python objects, kernels and geometries from their descriptions.

struct Allocation {
  Ints shape, strides;
  at::ScalarType dtype;
};

struct Step {
  // `run` of `kernels/cpu/loops.py`.
  using Kernel = int64_t (*)(int64_t geometry, int64_t threads, int64_t* operands);

  PyObject* runner;  // the same step in Python
  Ints inputs;
  Kernel kernel;  // null for a step that is no kernel
  int64_t geometry;
  bool is_long;  // whether to let go of the GIL
  Ints bytes;    // that the kernel may read of each input
  std::vector<Allocation> outputs;

  explicit Step(py::handle text)
      : runner(item(text, 0)),
        inputs(ints_of(item(text, 1))),
        kernel(reinterpret_cast<Kernel>(int_of(item(text, 2)))),
        geometry(int_of(item(text, 3))),
        is_long(int_of(item(text, 4))),
        bytes(ints_of(item(text, 5))) {
    for (py::handle one : py::handle(item(text, 6))) {
      auto dtype = reinterpret_cast<THPDtype*>(item(one, 2))->scalar_type;
      outputs.push_back({ints_of(item(one, 0)), ints_of(item(one, 1)), dtype});
    }
  }

  // Appends its outputs to the values.
  void run(Values& values, bool has_gil) const {
    if (kernel && run_kernel(values, has_gil)) return;
    Values given;
    for (int64_t input : inputs) given.push_back(values[input]);
    at::NoGradGuard no_grad;
    for (at::Tensor& output : tensors_from_python(runner, given)) values.push_back({std::move(output), {}});
  }

  // False, with nothing done, if an input is larger than its storage.
  bool run_kernel(Values& values, bool has_gil) const {
    c10::SmallVector<int64_t, 16> operands(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      const auto& [tensor, number] = values[inputs[i]];
      if (number) {
        std::memcpy(&operands[i], &*number, sizeof(double));
        continue;
      }
      if (!is_plain(tensor)) return false;
      if (tensor.storage().nbytes() < tensor.storage_offset() * tensor.itemsize() + bytes[i]) return false;
      operands[i] = reinterpret_cast<int64_t>(tensor.const_data_ptr());
    }
    for (const auto& [shape, strides, dtype] : outputs) {
      values.push_back({at::detail::empty_strided_cpu(shape, strides, dtype), {}});
      operands.push_back(reinterpret_cast<int64_t>(values.back().tensor.mutable_data_ptr()));
    }
    const int threads = is_forked ? 1 : at::get_num_threads();
    PyThreadState* released = has_gil && is_long ? PyEval_SaveThread() : nullptr;
    const bool failed = kernel(geometry, threads, operands.data());
    if (released) PyEval_RestoreThread(released);
    if (failed) {
      WithGil gil;
      owned(PyErr_NoMemory());
    }
    return true;
  }
};

struct Schedule {
  std::vector<Step> steps;
  Ints results;  // -1 for none

  explicit Schedule(py::handle text) : results(ints_of(item(text, 1))) {
    for (py::handle step : py::handle(item(text, 0))) steps.emplace_back(step);
  }

  variable_list run(Values& values, bool has_gil) const {
    for (const Step& step : steps) step.run(values, has_gil);
    variable_list tensors;
    tensors.reserve(results.size());
    for (int64_t result : results) tensors.push_back(result < 0 ? at::Tensor() : values[result].tensor);
    return tensors;
  }
};

// ---- Routes

// The backward for one layout of the `dy`s and the saved tensors. With no schedule, Python computes it.
struct Backward {
  Layout layout;
  std::optional<Schedule> schedule;
};

struct Route {
  Schedule forward;
  bool is_tuple, needs_node;
  Ints saved;    // forward's values that backward reads: tensors, and then numbers
  Ints watched;  // the inputs that are numbers. Python warns of one that is no larger than `lost`
  double lost;
  PyObject *schedule_backward, *gradients;
  const uint64_t serial = ++routes_made;
  inline static std::atomic<uint64_t> routes_made;

  // Backward runs without the GIL. Slots are filled once and never changed, so it needs no lock either.
  std::array<std::atomic<const Backward*>, 16> backwards{};
  std::weak_ptr<Route> in_use;

  explicit Route(py::handle text)
      : forward(item(text, 0)),
        is_tuple(int_of(item(text, 1))),
        needs_node(int_of(item(text, 2))),
        saved(ints_of(item(text, 3))),
        watched(ints_of(item(text, 4))),
        lost(PyFloat_AsDouble(item(text, 5))),
        schedule_backward(item(text, 6)),
        gradients(item(text, 7)) {}

  ~Route() {
    for (auto& slot : backwards) delete slot.load();
  }

  // Keeps `entry` alive, which owns this route. All nodes share one reference, as freeing it takes the GIL.
  std::shared_ptr<Route> shared(py::handle entry) {
    std::shared_ptr<Route> route = in_use.lock();
    if (!route) {
      in_use = route = std::shared_ptr<Route>(this, [entry = entry.inc_ref().ptr()](Route*) {
        if (!Py_IsInitialized()) return;
        WithGil gil;
        Py_DECREF(entry);
      });
    }
    return route;
  }

  // From the `dy`s and the saved values, to a gradient for each operand that is a tensor.
  variable_list backward(Values& values) {
    const bool is_usual = !at::GradMode::is_enabled() && is_plain_mode() && !Py_SIZE(blocks_without_kernels);
    const Schedule* schedule = is_usual ? schedule_for(values) : nullptr;
    if (!schedule) return tensors_from_python(gradients, values);
    auto is_unused = [](const Value& value) { return !value.tensor.defined() && !value.number; };
    values.erase(std::remove_if(values.begin(), values.end(), is_unused), values.end());
    return schedule->run(values, false);
  }

  const Schedule* schedule_for(const Values& values) {
    Layout layout;
    if (!describe(values, layout)) return nullptr;
    for (auto& slot : backwards) {
      const Backward* known = slot.load();
      if (!known) {
        auto made = std::make_unique<Backward>(Backward{layout, {}});
        {
          WithGil gil;
          py::object text = call_python(schedule_backward, values);
          if (!text.is_none()) made->schedule.emplace(text);
        }
        // If another thread was quicker, `known` becomes what that one made.
        if (slot.compare_exchange_strong(known, made.get())) known = made.release();
      }
      if (known->layout == layout) return known->schedule ? &*known->schedule : nullptr;
    }
    return nullptr;
  }
};

// ---- The node

struct GradsmithNode final : autograd::Node {
  std::shared_ptr<Route> route;
  std::vector<autograd::SavedVariable> tensors;
  c10::SmallVector<double, 4> numbers;
  bool is_released = false;
  // The numbers again, for compiled autograd, which would otherwise compile a graph for each value.
  mutable at::Tensor lifted;

  // Those of the Python Functions' nodes.
  std::string name() const override {
    return route->is_tuple ? "GradsmithSeveralBackward" : "GradsmithBackward";
  }

  void release_variables() override {
    std::lock_guard<std::mutex> lock(mutex_);
    for (auto& tensor : tensors) tensor.reset_data();
    is_released = true;
  }

  variable_list apply(variable_list&& dys) override {
    Values values;
    for (at::Tensor& dy : dys) values.push_back({std::move(dy), {}});
    {
      std::lock_guard<std::mutex> lock(mutex_);
      TORCH_CHECK(!is_released, autograd::ERR_BACKWARD_TWICE);
      for (const auto& tensor : tensors) values.push_back({tensor.unpack(), {}});
    }
    for (double number : numbers) values.push_back({{}, number});
    return route->backward(values);
  }

  void compiled_args(compiled::CompiledNodeArgs& args) const override {
    TORCH_CHECK(!is_released, autograd::ERR_BACKWARD_TWICE);
    lifted = at::detail::empty_cpu({static_cast<int64_t>(numbers.size())}, at::kDouble);
    std::copy(numbers.begin(), numbers.end(), static_cast<double*>(lifted.mutable_data_ptr()));
    args.collect(route->serial);
    args.collect(tensors, false);
    args.collect(lifted);
  }

  // To compiled autograd, the node is one call that it cannot look into.
  variable_list apply_with_saved(const variable_list& dys, compiled::SwapSavedVariables& swap) override {
    auto call = [route = route](const variable_list& dys, const std::vector<c10::IValue>& arguments) {
      Values values;
      for (const at::Tensor& dy : dys) values.push_back({dy, {}});
      for (const c10::IValue& argument : arguments) values.push_back({argument.toTensor(), {}});
      const at::Tensor numbers = values.pop_back_val().tensor;
      for (double number : c10::ArrayRef<double>(numbers.const_data_ptr<double>(), numbers.numel())) {
        values.push_back({{}, number});
      }
      return route->backward(values);
    };
    swap.before(tensors);
    swap.before(lifted);
    std::vector<c10::IValue> arguments;
    for (const auto& tensor : tensors) arguments.emplace_back(tensor.unpack());
    arguments.emplace_back(lifted);
    const std::vector<at::TypePtr> types(arguments.size(), at::TensorType::get());
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string bound = compiler->bind_function(swap.get_py_compiler(), name(), call, types,
                                                      /*is_custom_function=*/true, /*is_traceable=*/false);
    const auto layouts = compiled::get_input_metadata(next_edges());
    const auto packed = compiled::IValuePacker<std::decay_t<decltype(layouts)>>::pack(layouts);
    variable_list gradients =
        compiler->call_function(swap.get_py_compiler(), "apply_functional", bound, dys, arguments, packed);
    swap.after(tensors);
    swap.after(lifted);
    return gradients;
  }
};

// Older releases of torch hold nodes in a `shared_ptr`, whose deleter frees a deep graph without recursion.
template <typename T>
auto new_node() {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) {
    return c10::make_intrusive<T>();
  } else {
    return std::shared_ptr<T>(new T(), [](T* node) { deleteNode(node); });
  }
}

// Gives the results their history. The first `count` values are the operands.
void record(std::shared_ptr<Route> route, const Values& values, size_t count, const variable_list& results) {
  auto node = new_node<GradsmithNode>();
  node->route = std::move(route);
  for (size_t i = 0; i < count; ++i) {
    if (!values[i].number) node->add_next_edge(autograd::impl::gradient_edge(values[i].tensor));
  }
  node->tensors.reserve(node->route->saved.size());
  for (int64_t position : node->route->saved) {
    const auto& [tensor, number] = values[position];
    if (number) {
      node->numbers.push_back(*number);
    } else {
      node->tensors.emplace_back(tensor, false);
    }
  }
  for (const at::Tensor& result : results) {
    autograd::impl::set_gradient_edge(result, {node, node->add_input_metadata(result)});
  }
}

// ---- The module

// False unless each is a tensor of no subclass, a float, or an int that a float can stand for.
bool unpack(PyObject* operands, Values& values) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(operands); ++i) {
    PyObject* operand = item(operands, i);
    if (THPVariable_CheckExact(operand)) {
      values.push_back({THPVariable_Unpack(operand), {}});
    } else if (PyFloat_CheckExact(operand)) {
      values.push_back({{}, PyFloat_AS_DOUBLE(operand)});
    } else if (PyLong_CheckExact(operand)) {
      values.push_back({{}, PyLong_AsDouble(operand)});
      if (PyErr_Occurred()) return PyErr_Clear(), false;
    } else {
      return false;
    }
  }
  return true;
}

// `forward(table, operands)` gives the op's result, or None if the call is not for the node, or else the key
// under which the table lacks an entry. An entry is None, or a route and its description.
PyObject* forward(PyObject*, PyObject* const* arguments, Py_ssize_t) {
  HANDLE_TH_ERRORS
  Values values;
  Layout layout{at::GradMode::is_enabled()};
  if (!is_plain_mode() || !unpack(arguments[1], values) || !describe(values, layout)) Py_RETURN_NONE;
  const char* bytes = reinterpret_cast<const char*>(layout.data());
  py::object key = owned(PyBytes_FromStringAndSize(bytes, layout.size_in_bytes()));
  // Another thread may empty the table while a kernel runs.
  auto entry = py::reinterpret_borrow<py::object>(PyDict_GetItem(arguments[0], key.ptr()));
  if (!entry) return key.release().ptr();
  if (entry.is_none()) Py_RETURN_NONE;
  Route& route = *static_cast<Route*>(PyCapsule_GetPointer(item(entry, 0), nullptr));
  for (int64_t position : route.watched) {
    const double size = std::abs(*values[position].number);
    if (0 < size && size <= route.lost) Py_RETURN_NONE;
  }

  RECORD_FUNCTION("Gradsmith", std::vector<c10::IValue>(), at::sequence_number::peek());
  const size_t count = values.size();
  variable_list results = route.forward.run(values, true);
  if (route.needs_node) record(route.shared(entry), values, count, results);
  values.clear();
  if (!route.is_tuple) return THPVariable_Wrap(std::move(results[0]));
  py::object tuple = owned(PyTuple_New(results.size()));
  for (size_t i = 0; i < results.size(); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, owned(THPVariable_Wrap(std::move(results[i]))).release().ptr());
  }
  return tuple.release().ptr();
  END_HANDLE_TH_ERRORS
}

// `entry(description)`. The route borrows from the description, where Python's collector can see it all.
PyObject* entry(PyObject*, PyObject* description) {
  HANDLE_TH_ERRORS
  auto free = [](PyObject* capsule) { delete static_cast<Route*>(PyCapsule_GetPointer(capsule, nullptr)); };
  return PyTuple_Pack(2, owned(PyCapsule_New(new Route(description), nullptr, free)).ptr(), description);
  END_HANDLE_TH_ERRORS
}

// `connect(relay, blocks_without_kernels)`
PyObject* connect(PyObject*, PyObject* arguments) {
  relay = Py_NewRef(item(arguments, 0));
  blocks_without_kernels = Py_NewRef(item(arguments, 1));
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"forward", reinterpret_cast<PyCFunction>(forward), METH_FASTCALL, nullptr},
    {"entry", entry, METH_O, nullptr},
    {"connect", connect, METH_VARARGS, nullptr},
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "gradsmith_node", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit_gradsmith_node() {
  pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
  return PyModule_Create(&definition);
}
