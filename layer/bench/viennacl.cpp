// viennacl cg|vectors: ViennaCL's conjugate gradient, or its vector expressions.
#define CL_TARGET_OPENCL_VERSION 120
#define VIENNACL_WITH_OPENCL
#include <map>
#include <string>
#include <vector>
#include <viennacl/compressed_matrix.hpp>
#include <viennacl/linalg/cg.hpp>
#include <viennacl/vector.hpp>

#include "bench.h"

using Vector = viennacl::vector<double>;

static Vector create_sawtooth(size_t length, size_t period) {
    std::vector<double> values(length);
    for (size_t i = 0; i < length; i++)
        values[i] = 1 + double(i % period) / period;
    Vector vector(length);
    viennacl::fast_copy(values, vector);
    return vector;
}

static void print_vector(const char *name, const Vector &vector) {
    std::vector<double> values(vector.size());
    viennacl::fast_copy(vector, values);
    print_digest(name, values.data(), values.size() * sizeof(double));
}

// Poisson's equation on a square grid. One kernel strides over four vectors of equal length.
static void run_conjugate_gradient() {
    const unsigned side = 400, length = side * side;
    std::vector<std::map<unsigned, double>> rows(length);
    for (unsigned i = 0; i < length; i++) {
        rows[i][i] = 4;
        if (i % side > 0)
            rows[i][i - 1] = rows[i - 1][i] = -1;
        if (i >= side)
            rows[i][i - side] = rows[i - side][i] = -1;
    }
    viennacl::compressed_matrix<double> matrix;
    viennacl::copy(rows, matrix);
    Vector load = create_sawtooth(length, 97);
    auto solve = [&](unsigned iteration_count) {
        return viennacl::linalg::solve(matrix, load, viennacl::linalg::cg_tag(1e-30, iteration_count));
    };
    solve(2); // Builds the kernels.

    double start_time = get_monotonic_seconds();
    Vector solution = solve(100);
    viennacl::backend::finish();
    print_seconds_since(start_time);
    print_vector("cg", solution);
}

// Vectors of 64 MB. Each nested expression allocates a temporary.
static void run_expressions() {
    const size_t length = 8'000'000;
    Vector a = create_sawtooth(length, 97), b = create_sawtooth(length, 89), result(length);
    auto step = [&] {
        result = viennacl::linalg::element_prod(a + b, a - result) * 0.125 + b;
        viennacl::backend::finish();
    };
    step(); // Builds the kernels.

    double start_time = get_monotonic_seconds();
    for (int i = 0; i < 2; i++)
        step();
    print_seconds_since(start_time);
    print_vector("vectors", result);
}

int main(int argc, char **argv) {
    std::string name = argc == 2 ? argv[1] : "";
    if (name == "cg")
        run_conjugate_gradient();
    else if (name == "vectors")
        run_expressions();
    else
        return fputs("usage: viennacl cg|vectors\n", stderr), 2;
}
