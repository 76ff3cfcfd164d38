// Boost.Compute's algorithms on vectors from an arena.
#define CL_TARGET_OPENCL_VERSION 120
#include <boost/compute/algorithm/iota.hpp>
#include <boost/compute/algorithm/reduce.hpp>
#include <clarena_compute.hpp>
#include <iostream>

int main() {
    boost::compute::command_queue queue = boost::compute::system::default_queue();
    clarena::compute::record_queue(queue);

    clarena::compute::vector<int> numbers(7, queue.get_context());
    boost::compute::iota(numbers.begin(), numbers.end(), 3, queue);
    int sum = 0;
    boost::compute::reduce(numbers.begin(), numbers.end(), &sum, queue);
    std::cout << sum << '\n'; // 42
}
