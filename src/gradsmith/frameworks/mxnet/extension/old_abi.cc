// MXNet 1.9.1's wheels were built with GCC 4.8. Two of its library types differ from today's, and using
// either as it stands crashes. library.py loads the extension into no other build.

#include <nnvm/node.h>
#include <nnvm/op.h>
#include <nnvm/symbolic.h>

#include <cstring>

namespace old_abi {

// Its `std::function` hands arguments to the invoker as they are, and today's by reference.
template <typename Result, typename... Arguments>
std::function<Result(Arguments...)> function(Result (*target)(Arguments...)) {
  using Target = decltype(target);
  std::function<Result(Arguments...)> result(target);
  auto invoker = +[](const Target* stored, Arguments... arguments) { return (*stored)(arguments...); };
  static_assert(sizeof result == 4 * sizeof invoker, "two words of storage, the manager, the invoker");
  std::memcpy(reinterpret_cast<char*>(&result) + 3 * sizeof invoker, &invoker, sizeof invoker);
  return result;
}

// `Op::set_attr` itself passes a `std::function`, so this fills the table directly.
template <typename Value>
void set_attribute(const nnvm::Op& op, const char* name, const Value& value) {
  constexpr int kDefaultPriority = 10;
  auto& table = const_cast<nnvm::OpMap<Value>&>(nnvm::Op::GetAttr<Value>(name)).data_;
  if (table.size() <= op.index_) table.resize(op.index_ + 1);
  table[op.index_] = {value, kDefaultPriority};
}

// Its `std::unordered_map` is a word shorter, which moves every field that follows one.
struct Dictionary {
  struct Entry {
    const Entry* next;
    std::string key, value;
  };
  void* buckets[2];
  const Entry* first;
  void* sizing[3];

  std::string get(const char* key) const {
    for (const Entry* entry = first; entry; entry = entry->next) {
      if (entry->key == key) return entry->value;
    }
    return "";
  }
};

struct Attributes {
  const nnvm::Op* op;
  std::string name;
  Dictionary dict;
  dmlc::any parsed;
  std::vector<std::shared_ptr<nnvm::Symbol>> subgraphs;
};

struct Node {
  Attributes attrs;
  std::vector<nnvm::NodeEntry> inputs;
  std::vector<nnvm::ObjectPtr> control_deps;
};

inline Attributes& view(const nnvm::NodeAttrs& attrs) { return (Attributes&)attrs; }
inline Node& view(const nnvm::ObjectPtr& node) { return (Node&)*node; }

// A new node with a copy of another's attributes. Only MXNet's own code may build one.
inline nnvm::ObjectPtr node_like(const nnvm::ObjectPtr& other) {
  return nnvm::Symbol::CreateFunctor(other->attrs).outputs.at(0).node;
}

}  // namespace old_abi
