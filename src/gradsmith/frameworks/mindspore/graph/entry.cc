// The one custom operator through which a compiled MindSpore graph runs any gradsmith kernel.

#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

using Words = std::vector<int64_t>;
using Kernel = int64_t (*)(int64_t geometry, int64_t threads, void **operands);

// The first virtual functions of MindSpore's `AotExtra`, in order. Its header would pull in all the others.
class Attributes {
   public:
    virtual ~Attributes() = default;
    virtual bool has(std::string name) = 0;
    virtual bool boolean(std::string name) = 0;
    virtual int64_t integer(std::string name) = 0;
    virtual float real(std::string name) = 0;
    virtual std::string text(std::string name) = 0;
    virtual Words integers(std::string name) = 0;
};

// The first operand is a header, which custom.py writes. After these words, it describes each other operand.
enum { TOKEN, KERNEL, GEOMETRY, OPERANDS };
enum { SIZE, DTYPE_NAME, WORDS_PER_OPERAND = 3 };

extern "C" {

// Set by the process that loads this library. Addresses in a graph from another process mean nothing here.
int64_t gradsmith_token;

int gradsmith_run(int count, void **operands, int *ranks, int64_t **shapes, const char **dtypes,
                  void *, void *) {
    const auto *header = static_cast<const int64_t *>(operands[0]);
    if (header[TOKEN] != gradsmith_token) return 2;
    // A pass of MindSpore's compiler, such as mixed precision, may have changed an operand.
    for (int i = 1; i < count; i++) {
        const int64_t *expected = header + OPERANDS + WORDS_PER_OPERAND * (i - 1);
        const char *dtype = reinterpret_cast<const char *>(expected + DTYPE_NAME);
        int64_t size = 1;
        for (int axis = 0; axis < ranks[i]; axis++) size *= shapes[i][axis];
        if (size != expected[SIZE] || std::strcmp(dtypes[i], dtype) != 0) return 3;
    }
    return reinterpret_cast<Kernel>(header[KERNEL])(header[GEOMETRY], 1, operands + 1);
}

// A graph that also holds a Python value, such as a None that it returns, is inferred again as it runs.
// MindSpore 2.10 then aborts the process, unless the operator infers its outputs in C++.

std::vector<Words> gradsmith_runInferShape(int *, int64_t **, Attributes *attributes) {
    const Words sizes = attributes->integers("gradsmith_sizes");
    std::vector<Words> shapes;
    auto next = sizes.begin();
    for (int64_t rank : attributes->integers("gradsmith_ranks")) {
        shapes.emplace_back(next, next + rank);
        next += rank;
    }
    return shapes;
}

std::vector<int> gradsmith_runInferType(std::vector<int>, Attributes *attributes) {
    const Words dtypes = attributes->integers("gradsmith_dtypes");
    return std::vector<int>(dtypes.begin(), dtypes.end());
}
}
