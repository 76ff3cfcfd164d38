// compute loop|small-loop|reserve: Boost.Compute allocating in a loop, or reserving far more than it uses.
#define CL_TARGET_OPENCL_VERSION 120
#include <algorithm>
#include <boost/compute/algorithm/iota.hpp>
#include <boost/compute/algorithm/transform.hpp>
#include <boost/compute/container/vector.hpp>
#include <boost/compute/functional/operator.hpp>
#include <string>
#include <vector>

#include "bench.h"
#ifdef USE_CLARENA_ALLOCATOR
#include <clarena_compute.hpp>
#endif

namespace compute = boost::compute;
#ifdef USE_CLARENA_ALLOCATOR
using Vector = clarena::compute::vector<cl_uint>;
#else
using Vector = compute::vector<cl_uint>;
#endif

static void print_vector(const char *name, const Vector &vector, compute::command_queue &queue) {
    std::vector<cl_uint> values(vector.size());
    compute::copy(vector.begin(), vector.end(), values.begin(), queue);
    print_digest(name, values.data(), values.size() * sizeof(cl_uint));
}

// Each step makes two new vectors of `length`.
static void run_loop(compute::command_queue &queue, size_t length, int step_count) {
    Vector total(length, queue.get_context());
    compute::iota(total.begin(), total.end(), 0u, queue);
    auto step = [&] {
        Vector squares(length, queue.get_context()), sums(length, queue.get_context());
        compute::transform(total.begin(), total.end(), total.begin(), squares.begin(),
                           compute::multiplies<cl_uint>(), queue);
        compute::transform(total.begin(), total.end(), squares.begin(), sums.begin(),
                           compute::plus<cl_uint>(), queue);
        total.swap(sums);
        queue.finish();
    };
    step(); // Builds the kernels.

    double start_time = get_monotonic_seconds();
    for (int i = 0; i < step_count; i++)
        step();
    print_seconds_since(start_time);
    print_vector("loop", total, queue);
}

// Reserves 2 GiB, to which Boost.Compute adds half, and uses 1,000 ints.
static void run_reserve(compute::command_queue &queue) {
    cl_ulong bytes = std::min(cl_ulong(2) << 30, queue.get_device().max_memory_alloc_size() / 2);
    Vector vector(queue.get_context());
    vector.reserve(bytes / sizeof(cl_uint), queue);
    vector.resize(1000, queue);
    compute::iota(vector.begin(), vector.end(), 0u, queue);
    print_vector("reserve", vector, queue);
}

int main(int argc, char **argv) {
    std::string name = argc == 2 ? argv[1] : "";
    compute::command_queue queue = compute::system::default_queue();
#ifdef USE_CLARENA_ALLOCATOR
    if (!getenv("UNDECLARED_QUEUE"))
        clarena::compute::record_queue(queue);
#endif
    if (name == "loop")
        run_loop(queue, 16 << 20, 10);
    else if (name == "small-loop")
        run_loop(queue, 1024, 3000);
    else if (name == "reserve")
        run_reserve(queue);
    else
        return fputs("usage: compute loop|small-loop|reserve\n", stderr), 2;
}
