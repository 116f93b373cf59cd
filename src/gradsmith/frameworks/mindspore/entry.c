/* The one function through which a compiled MindSpore graph runs any gradsmith kernel.
 *
 * The first operand is a header of 64-bit words, which custom.py writes: the token, the addresses of the kernel
 * and its geometry, then the size and the dtype's name of each other operand.
 */

#include <stdint.h>
#include <string.h>

enum { TOKEN, KERNEL, GEOMETRY, OPERANDS };
enum { SIZE, DTYPE, WORDS_PER_OPERAND = 3 };

typedef int64_t (*Kernel)(int64_t geometry, int64_t threads, void **operands);

/* Set by the process that loads this library. Addresses in a graph from another process mean nothing here. */
int64_t gradsmith_token;

int gradsmith_run(int count, void **operands, int *ranks, int64_t **shapes, const char **dtypes, void *stream,
                  void *extra) {
    const int64_t *header = operands[0];
    if (header[TOKEN] != gradsmith_token) return 2;
    /* A pass of MindSpore's compiler, such as mixed precision, may have changed an operand. */
    for (int i = 1; i < count; i++) {
        const int64_t *expected = header + OPERANDS + WORDS_PER_OPERAND * (i - 1);
        int64_t size = 1;
        for (int axis = 0; axis < ranks[i]; axis++) size *= shapes[i][axis];
        if (size != expected[SIZE] || strcmp(dtypes[i], (const char *)(expected + DTYPE))) return 3;
    }
    return (int)((Kernel)header[KERNEL])(header[GEOMETRY], 1, operands + 1);
}
