// The C++ owners, and Boost.Compute's algorithms on the allocator, against those of the standard library.
#include "common.h"

#include <boost/compute/algorithm/copy_if.hpp>
#include <boost/compute/algorithm/fill.hpp>
#include <boost/compute/algorithm/inclusive_scan.hpp>
#include <boost/compute/algorithm/reduce.hpp>
#include <boost/compute/algorithm/sort.hpp>
#include <boost/compute/algorithm/transform.hpp>
#include <boost/compute/lambda.hpp>
#include <boost/compute/user_event.hpp>
#include <clarena_compute.hpp>
#include <numeric>
#include <random>

namespace compute = boost::compute;
using Vector = clarena::compute::vector<cl_uint>;
using HostVector = std::vector<cl_uint>;

// A new context for each test, and so a new arena.
struct Fixture {
    compute::context context{compute::system::default_device()};
    compute::command_queue queue{context, context.get_device()};

    ~Fixture() { clarena::compute::release_arena(context); }

    clarena_statistics get_statistics() { return clarena::compute::get_arena(context)->get_statistics(); }

    HostVector download(const Vector &vector) {
        HostVector values(vector.size());
        compute::copy(vector.begin(), vector.end(), values.begin(), queue);
        return values;
    }
};

template <class Call> static cl_int catch_status(Call call, const char *expected_text) {
    try {
        call();
    } catch (const clarena::error &error) {
        CHECK(std::string(error.what()).find(expected_text) != std::string::npos);
        return error.get_status();
    }
    return CL_SUCCESS;
}

static void owners_release_once_and_throw() {
    Fixture fixture;
    clarena::arena first(fixture.context.get(), fixture.queue.get(), MIB);
    clarena::arena arena = std::move(first);
    clarena::buffer buffer = arena.create_buffer(MIB / 2);
    buffer = arena.create_buffer(MIB / 4);
    buffer.record_queue(fixture.queue.get());
    CHECK(arena.get_statistics().live_bytes == MIB / 4 && arena.get_available_bytes() == 3 * MIB / 4);
    CHECK(catch_status([&] { arena.create_buffer(MIB); }, "786432 bytes") == CL_MEM_OBJECT_ALLOCATION_FAILURE);
    CHECK(catch_status([&] { first.trim(); }, "clarena_create_arena") == CL_INVALID_VALUE);
    buffer = {};
    CHECK(arena.trim() == MIB);
}

static void algorithms_match_standard_library() {
    using compute::lambda::_1;
    Fixture fixture;
    compute::command_queue &queue = fixture.queue;
    clarena::compute::record_queue(queue);
    std::mt19937 random(1);
    // Boost.Compute's scan is wrong on lavapipe for 100,003 elements, with its own allocator too.
    for (size_t length : {5, 50003, 1000, 50003}) {
        HostVector expected(length);
        std::generate(expected.begin(), expected.end(), [&] { return random() % 1000; });
        Vector values(expected.begin(), expected.end(), queue);
        compute::sort(values.begin(), values.end(), queue);
        std::sort(expected.begin(), expected.end());
        CHECK(fixture.download(values) == expected);
        {
            Vector sums(length, fixture.context);
            compute::inclusive_scan(values.begin(), values.end(), sums.begin(), queue);
            compute::transform(sums.begin(), sums.end(), values.begin(), _1 + 1, queue);
        }
        std::partial_sum(expected.begin(), expected.end(), expected.begin());
        std::for_each(expected.begin(), expected.end(), [](cl_uint &value) { value++; });
        Vector odd(length, fixture.context);
        odd.resize(compute::copy_if(values.begin(), values.end(), odd.begin(), _1 % 2 == 1, queue) - odd.begin(), queue);
        expected.erase(std::remove_if(expected.begin(), expected.end(), [](cl_uint value) { return value % 2 == 0; }),
                       expected.end());
        CHECK(fixture.download(odd) == expected);
        cl_uint sum = 0;
        compute::reduce(odd.begin(), odd.end(), &sum, queue);
        CHECK(sum == std::accumulate(expected.begin(), expected.end(), 0u));
    }
    CHECK(fixture.get_statistics().live_buffer_count == 0 && fixture.get_statistics().hit_count > 0);
}

static void vectors_grow_copy_and_move() {
    Fixture fixture;
    clarena::compute::record_queue(fixture.queue);
    HostVector expected;
    Vector values(fixture.context);
    for (cl_uint i = 0; i < 300; i++) {
        values.push_back(i, fixture.queue);
        expected.push_back(i);
    }
    Vector copy(values, fixture.queue), moved(fixture.context);
    moved = std::move(copy);
    CHECK(fixture.download(moved) == expected && fixture.get_statistics().live_buffer_count == 2);
    copy.resize(10, fixture.queue);
    CHECK(copy.capacity() >= 10);
    compute::buffer part = compute::buffer(moved.get_buffer()).create_subbuffer(0, 0, 16);
    CHECK(part.size() == 16);
}

static void fixed_arena_throws_when_full() {
    Fixture fixture;
    clarena::compute::get_arena(fixture.context, MIB)->record_queue(fixture.queue);
    Vector all(MIB / sizeof(cl_uint), fixture.context);
    CHECK(catch_status([&] { Vector more(1, fixture.context); }, "1048576 bytes") == CL_MEM_OBJECT_ALLOCATION_FAILURE);
}

static void check_busy_vector_is_kept(Fixture &fixture) {
    compute::command_queue other(fixture.context, fixture.context.get_device());
    compute::user_event blocking_event(fixture.context);
    const cl_uint stale = 1;
    {
        Vector busy(1000, fixture.context);
        fixture.queue.enqueue_fill_buffer(busy.get_buffer(), &stale, sizeof stale, 0, 4000, blocking_event);
    }
    Vector next(1000, 2u, other);
    other.finish();
    blocking_event.set_status(CL_COMPLETE);
    fixture.queue.finish();
    CHECK(fixture.download(next) == HostVector(1000, 2));
}

static void keeps_busy_vector_on_recorded_queue() {
    Fixture fixture;
    clarena::compute::record_queue(fixture.queue);
    check_busy_vector_is_kept(fixture);
}

static void keeps_busy_vector_on_unknown_queue() {
    Fixture fixture;
    if (fixture.context.get_device().platform().name() == "rusticl")
        CHECK(catch_status([&] { Vector vector(1, fixture.context); }, "queue") == CL_INVALID_OPERATION);
    else
        check_busy_vector_is_kept(fixture);
}

static void copied_buffer_outlives_vector() {
    Fixture fixture;
    clarena::compute::record_queue(fixture.queue);
    compute::buffer kept = Vector(1000, 1u, fixture.queue).get_buffer();
    fixture.queue.finish();
    Vector next(1000, 2u, fixture.queue);
    cl_uint value = 0;
    fixture.queue.enqueue_read_buffer(kept, 0, sizeof value, &value);
    CHECK(value == 1);
}

int main() {
    printf("device: %s\n", compute::system::default_device().name().c_str());
    RUN(owners_release_once_and_throw);
    RUN(algorithms_match_standard_library);
    RUN(vectors_grow_copy_and_move);
    RUN(fixed_arena_throws_when_full);
    RUN(keeps_busy_vector_on_recorded_queue);
    RUN(keeps_busy_vector_on_unknown_queue);
    RUN(copied_buffer_outlives_vector);
}
