// One MXNet operator, `gradsmith`, that runs any op. It knows nothing about graphs: Python answers its
// questions (queries.py) and hands it the calls to make (scripts.py), and it remembers each answer.
//
// It registers with NNVM as MXNet's own operators do. The interface in lib_api.h hides `grad_req` and the
// training mode, keeps every input and output alive for backward, and cannot wait for an unknown shape.
//
// MXNet parses, infers and creates states on the caller's thread, so engine threads never ask anything.

#include <locale.h>
#include <mxnet/op_attr_types.h>
#include <nnvm/node.h>
#include <nnvm/op_attr_types.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <random>

#include "old_abi.cc"

#define EXPORT extern "C" __attribute__((visibility("default")))

// libmxnet exports this class, and the wheel leaves its header out.
namespace mxnet {
namespace engine {
struct __attribute__((visibility("default"))) OpenMP {
  static OpenMP* Get();
  int GetRecommendedOMPThreadCount(bool exclude_reserved_cores) const;
};
}  // namespace engine
}  // namespace mxnet

namespace {

using mxnet::OpReqType;
using mxnet::TBlob;
using nnvm::NodeAttrs;
using nnvm::NodeEntry;
using old_abi::view;
using Word = int64_t;
using Words = std::vector<Word>;
using Answer = std::shared_ptr<const Words>;
using Memory = std::unique_ptr<char[]>;

[[noreturn]] void fail(const std::string& message) { throw dmlc::Error("GradsmithError: " + message); }

template <typename T>
T* pointer(Word address) { return reinterpret_cast<T*>(address); }
Word address(const void* pointer) { return reinterpret_cast<Word>(pointer); }

// ---- Questions for Python. These numbers are those of queries.py.

enum Topic : Word { kForm, kShapes, kTypes, kScripts };
enum Validity : int { kError, kForNow, kForGood };
using Reply = void (*)(std::string* sink, const char* bytes, Word size);
int (*python)(Word topic, const char* question, Word size, Reply reply, std::string* sink);

Answer ask(Topic topic, const std::string& question) {
  // Never destroyed, since engine threads may outlive static objects. Bounded, since shapes may never repeat.
  static auto& known = *new std::unordered_map<std::string, Answer>;
  static auto& mutex = *new std::mutex;
  constexpr size_t kMostAnswers = 4096;
  const std::string key = static_cast<char>(topic) + question;
  {
    // Released before Python is called: a thread that holds the interpreter lock may be waiting here.
    std::lock_guard<std::mutex> lock(mutex);
    auto found = known.find(key);
    if (found != known.end()) return found->second;
  }
  std::string bytes;
  Reply reply = [](std::string* sink, const char* bytes, Word size) { sink->assign(bytes, size); };
  int validity = python(topic, question.data(), question.size(), reply, &bytes);
  if (validity != kForNow && validity != kForGood) fail(bytes);
  auto words = std::make_shared<Words>(bytes.size() / sizeof(Word));
  std::memcpy(words->data(), bytes.data(), bytes.size());
  if (validity == kForGood) {
    std::lock_guard<std::mutex> lock(mutex);
    if (known.size() >= kMostAnswers) known.clear();
    known[key] = words;
  }
  return words;
}

Answer ask(Topic topic, const Words& question) {
  const char* bytes = reinterpret_cast<const char*>(question.data());
  return ask(topic, std::string(bytes, question.size() * sizeof(Word)));
}

// ---- A node's attributes, and what follows from them.

struct Form {
  Word id, tensors, results;
  bool draws;
  Words kept;     // the inputs that MXNet keeps for backward
  Words numbers;  // the bits of doubles
};

const Form& form_of(const NodeAttrs& attrs) { return dmlc::get<Form>(view(attrs).parsed); }

Words parse_numbers(const std::string& text) {
  static const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
  Words numbers;
  char* end;
  for (const char* next = text.c_str(); *next; next = end) {
    double number = strtod_l(next, &end, plain);
    if (end == next) return {};
    numbers.emplace_back();
    std::memcpy(&numbers.back(), &number, sizeof number);
  }
  return numbers;
}

void parse(NodeAttrs* attrs) {
  const old_abi::Dictionary& dict = view(*attrs).dict;
  const Answer answer = ask(kForm, dict.get("call"));
  const Words& words = *answer;
  Form form{words[0], words[1], words[4], words[2] != 0, Words(words.begin() + 5, words.end()),
            parse_numbers(dict.get("numbers"))};
  if (static_cast<Word>(form.numbers.size()) != words[3]) {
    fail("The `numbers` of a gradsmith node do not match its `call`.\nExport the model again.");
  }
  view(*attrs).parsed = std::move(form);
}

void append(Words* words, const mxnet::TShape& shape) {
  words->push_back(shape.ndim());
  for (int axis = 0; axis < shape.ndim(); ++axis) words->push_back(shape[axis]);
}

bool infer_shapes(const NodeAttrs& attrs, mxnet::ShapeVector* in, mxnet::ShapeVector* out) {
  Words question{form_of(attrs).id};
  for (const auto& shape : *in) append(&question, shape);
  append(&question, out->at(0));
  const Answer answer = ask(kShapes, question);
  const Word* next = answer->data();
  bool complete = true;
  for (auto* shapes : {in, out}) {
    const Word* first = next;
    for (auto& shape : *shapes) {
      if (shapes == out) next = first;  // all the results have one shape
      const Word rank = *next++;
      if (rank >= 0) {
        shape = mxnet::TShape(rank, -1);
        for (Word axis = 0; axis < rank; ++axis) shape[axis] = *next++;
      }
      complete = complete && mxnet::shape_is_known(shape);
    }
  }
  return complete;
}

bool infer_types(const NodeAttrs& attrs, std::vector<int>* in, std::vector<int>* out) {
  Words question{form_of(attrs).id};
  question.insert(question.end(), in->begin(), in->end());
  question.push_back(out->at(0));
  const Answer answer = ask(kTypes, question);
  in->assign(answer->begin(), answer->end() - 1);
  std::fill(out->begin(), out->end(), answer->back());
  return std::count(answer->begin(), answer->end(), -1) == 0;
}

// ---- Elements of any dtype, for what kernels cannot reach.

double load(Word type, const void* data, Word index) {
  MSHADOW_TYPE_SWITCH_WITH_BOOL(type, T, { return static_cast<double>(static_cast<const T*>(data)[index]); });
  return 0;
}

void store(Word type, void* data, Word index, double value) {
  MSHADOW_TYPE_SWITCH_WITH_BOOL(type, T, { static_cast<T*>(data)[index] = static_cast<T>(value); });
}

template <typename T>
void add(T* total, const T* term, Word size) {
  for (Word i = 0; i < size; ++i) total[i] += term[i];
}

void accumulate(const TBlob& total, const void* term) {
  MSHADOW_TYPE_SWITCH_WITH_BOOL(total.type_flag_, T, {
    add(static_cast<T*>(total.dptr_), static_cast<const T*>(term), total.Size());
  });
}

// A large, dense tensor and a small one that broadcasts to it. Each axis's length and small stride follow.
struct Broadcast {
  Word from_type, to_type, large_size, small_size, rank;

  template <typename Visit>
  void each(Visit visit) const {
    const Word* lengths = &rank + 1;
    const Word* strides = lengths + rank;
    Words index(rank);
    for (Word large = 0, small = 0; large < large_size; ++large) {
      visit(large, small);
      for (Word axis = rank - 1; axis >= 0; --axis) {
        small += strides[axis];
        if (++index[axis] < lengths[axis]) break;
        small -= strides[axis] * lengths[axis];
        index[axis] = 0;
      }
    }
  }
};

// ---- Running a script. These numbers are those of steps.py.

enum Region : Word { kInput, kOutput, kNumber, kLiteral, kScratch, kSaved, kGenerator };
using Step = Word (*)(const Word* geometry, Word threads, const Word* operands);

bool is_unwanted(OpReqType request) { return request == mxnet::kNullOp; }

// One call of the op, from its forward to its backward.
struct State {
  Answer scripts;  // starts with where each mode's scripts are: prediction's, then training's
  Words numbers;
  const Word* mode = nullptr;  // the saved bytes, then where forward and backward start
  Memory saved;
  Word saved_size = 0;

  void run_steps(Word start, const std::vector<TBlob>& in, const std::vector<void*>& out,
                 void* generator) const {
    const Word threads = mxnet::engine::OpenMP::Get()->GetRecommendedOMPThreadCount(true);
    const Word* next = scripts->data() + start;
    const Memory scratch(new char[*next++]);
    for (Word steps = *next++; steps > 0; --steps) {
      const Step step = reinterpret_cast<Step>(*next++);
      const Word* geometry = next + 1;
      next = geometry + *next;
      Words operands(*next++);
      for (Word& operand : operands) {
        const Word region = *next++, value = *next++;
        operand = region == kInput     ? address(in[value].dptr_)
                  : region == kOutput  ? address(out[value])
                  : region == kNumber  ? numbers[value]
                  : region == kLiteral ? value
                  : region == kScratch ? address(scratch.get() + value)
                  : region == kSaved   ? address(saved.get() + value)
                                      : address(generator);
      }
      if (step(geometry, threads, operands.data())) {
        fail("An op ran out of memory, or was interrupted.\nUse a smaller batch, or run it again.");
      }
    }
  }

  // A pass starts with the bytes of each output. Steps always overwrite, so an output that is to be added
  // to, or left alone, gets a stand-in.
  void run(Word start, const std::vector<TBlob>& in, const std::vector<OpReqType>& requests,
           const std::vector<TBlob>& outputs, void* generator) const {
    std::vector<Memory> stand_ins(outputs.size());
    std::vector<void*> out;
    const Word* bytes = scripts->data() + start;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (requests[i] == mxnet::kAddTo || is_unwanted(requests[i])) stand_ins[i].reset(new char[bytes[i]]);
      out.push_back(stand_ins[i] ? stand_ins[i].get() : outputs[i].dptr_);
    }
    run_steps(start + outputs.size(), in, out, generator);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (requests[i] == mxnet::kAddTo) accumulate(outputs[i], out[i]);
    }
  }
};

mxnet::OpStatePtr create_state(const NodeAttrs& attrs, mxnet::Context context,
                               const mxnet::ShapeVector& shapes, const std::vector<int>& types) {
  if (context.dev_mask() != mxnet::Context::kCPU) {
    fail("This graph was built for the CPU, and runs on another device.\n"
         "Build it again inside `with mx.gpu():`, or `with gs.config(kernels=False):`.");
  }
  const Form& form = form_of(attrs);
  Words question{form.id};
  question.insert(question.end(), types.begin(), types.end());
  for (const auto& shape : shapes) append(&question, shape);
  Answer scripts = ask(kScripts, question);
  mxnet::OpStatePtr result = mxnet::OpStatePtr::Create<State>();
  result.get_state<State>().scripts = std::move(scripts);
  result.get_state<State>().numbers = form.numbers;
  return result;
}

void forward(const mxnet::OpStatePtr& handle, const mxnet::OpContext& context,
             const std::vector<TBlob>& inputs, const std::vector<OpReqType>& requests,
             const std::vector<TBlob>& outputs) {
  State& state = handle.get_state<State>();
  state.mode = state.scripts->data() + (context.is_train ? 3 : 0);
  if (state.saved_size < state.mode[0]) {
    state.saved.reset(new char[state.mode[0]]);
    state.saved_size = state.mode[0];
  }
  void* generator = nullptr;
  for (const auto& random : context.requested) {
    generator = random.get_parallel_random<mshadow::cpu, float>()->GetStates();
  }
  state.run(state.mode[1], inputs, requests, outputs, generator);
}

void backward(const mxnet::OpStatePtr& handle, const mxnet::OpContext&, const std::vector<TBlob>& inputs,
              const std::vector<OpReqType>& requests, const std::vector<TBlob>& outputs) {
  const State& state = handle.get_state<State>();
  if (!state.mode) fail("Backward ran before forward.\nRun forward first.");
  if (std::all_of(requests.begin(), requests.end(), is_unwanted)) return;
  state.run(state.mode[2], inputs, requests, outputs, nullptr);
}

// ---- Gradients.

std::vector<NodeEntry> gradient_node(const char* op, const nnvm::ObjectPtr& of,
                                     std::vector<NodeEntry> inputs) {
  const nnvm::ObjectPtr handle = old_abi::node_like(of);
  old_abi::Node& node = view(handle);
  node.attrs.op = nnvm::Op::Get(op);
  node.attrs.name += "_backward";
  node.inputs = std::move(inputs);
  node.control_deps.push_back(of);
  std::vector<NodeEntry> gradients;
  for (uint32_t i = 0; i < view(of).inputs.size(); ++i) gradients.emplace_back(handle, i, 0);
  return gradients;
}

std::vector<NodeEntry> first_order(const nnvm::ObjectPtr& node, const std::vector<NodeEntry>& dys) {
  std::vector<NodeEntry> inputs = dys;
  for (Word kept : form_of(node->attrs).kept) inputs.push_back(view(node).inputs[kept]);
  return gradient_node("_backward_gradsmith", node, inputs);
}

// MXNet asks for this whenever it records a backward pass, so the refusal waits until the node is needed.
std::vector<NodeEntry> second_order(const nnvm::ObjectPtr& node, const std::vector<NodeEntry>& dys) {
  return gradient_node("_gradsmith_second_order", node, dys);
}

bool refuse_second_order(const NodeAttrs&, mxnet::ShapeVector*, mxnet::ShapeVector*) {
  fail("MXNet cannot differentiate the backward pass of a gradsmith op.\n"
       "For a second derivative, call `op.vjp` inside `autograd.record()` and differentiate its result.");
}

// ---- Registering.

uint32_t results(const NodeAttrs& attrs) { return form_of(attrs).results; }
uint32_t tensors(const NodeAttrs& attrs) { return form_of(attrs).tensors; }
uint32_t dy_and_kept(const NodeAttrs& attrs) { return results(attrs) + form_of(attrs).kept.size(); }

std::vector<std::string> input_names(const NodeAttrs& attrs) {
  std::vector<std::string> names;
  for (uint32_t i = 0; i < tensors(attrs); ++i) names.push_back("data" + std::to_string(i));
  return names;
}

std::vector<mxnet::ResourceRequest> resources(const NodeAttrs& attrs) {
  if (!form_of(attrs).draws) return {};
  return {mxnet::ResourceRequest::kParallelRandom};
}

using Count = uint32_t (*)(const NodeAttrs&);

const nnvm::Op& define(const char* name, Count inputs, Count outputs) {
  nnvm::Op& op = dmlc::Registry<nnvm::Op>::Get()->__REGISTER_OR_GET__(name);
  op.attr_parser = old_abi::function(parse);
  op.get_num_inputs = old_abi::function(inputs);
  op.get_num_outputs = old_abi::function(outputs);
  return op;
}

}  // namespace

EXPORT void gradsmith_register(decltype(python) answer) {
  using old_abi::function;
  using old_abi::set_attribute;
  python = answer;

  const nnvm::Op& op = define("gradsmith", tensors, results);
  set_attribute(op, "FListInputNames", function(input_names));
  set_attribute(op, "FInferShape", function(infer_shapes));
  set_attribute(op, "FInferType", function(infer_types));
  set_attribute(op, "FResourceRequest", function(resources));
  set_attribute(op, "FCreateOpState", function(create_state));
  set_attribute(op, "FStatefulCompute<cpu>", function(forward));
  set_attribute(op, "FGradient", function(first_order));

  const nnvm::Op& gradient = define("_backward_gradsmith", dy_and_kept, tensors);
  set_attribute(gradient, "TIsBackward", true);
  set_attribute(gradient, "TIsLayerOpBackward", true);
  set_attribute(gradient, "FStatefulCompute<cpu>", function(backward));
  set_attribute(gradient, "FGradient", function(second_order));

  const nnvm::Op& refusal = define("_gradsmith_second_order", tensors, dy_and_kept);
  set_attribute(refusal, "FInferShape", function(refuse_second_order));
}

// ---- Steps that are not kernels, with the signature of a kernel.

EXPORT Word gradsmith_expand(const Broadcast* shape, Word, const Word* operands) {
  shape->each([&](Word large, Word small) {
    const double value = load(shape->from_type, pointer<void>(operands[0]), small);
    store(shape->to_type, pointer<void>(operands[1]), large, value);
  });
  return 0;
}

EXPORT Word gradsmith_reduce(const Broadcast* shape, Word, const Word* operands) {
  std::vector<double> sums(shape->small_size);
  shape->each([&](Word large, Word small) {
    sums[small] += load(shape->from_type, pointer<void>(operands[0]), large);
  });
  for (Word i = 0; i < shape->small_size; ++i) store(shape->to_type, pointer<void>(operands[1]), i, sums[i]);
  return 0;
}

EXPORT Word gradsmith_copy(const Word* bytes, Word, const Word* operands) {
  std::copy_n(pointer<char>(operands[0]), *bytes, pointer<char>(operands[1]));
  return 0;
}

EXPORT Word gradsmith_clear(const Word* bytes, Word, const Word* operands) {
  std::fill_n(pointer<char>(operands[0]), *bytes, 0);
  return 0;
}

// Shares the elements among MXNet's generators as `random.uniform` does, so a seed gives both paths one draw.
EXPORT Word gradsmith_draw(const Word* size, Word, const Word* operands) {
  constexpr Word kGenerators = 1024, kFewestEach = 64;
  const Word used = std::min((*size + kFewestEach - 1) / kFewestEach, kGenerators);
  const Word each = (*size + used - 1) / used;
  float* noise = pointer<float>(operands[1]);
  for (Word start = 0; start < *size; start += each) {
    std::mt19937& generator = pointer<std::mt19937>(operands[0])[start / each];
    for (Word i = start; i < std::min(start + each, *size); ++i) {
      noise[i] = std::min(static_cast<uint32_t>(generator()) * 0x1p-32f, 1 - 0x1p-24f);
    }
  }
  return 0;
}
