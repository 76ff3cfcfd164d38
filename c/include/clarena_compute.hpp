// An allocator for Boost.Compute's vector<T, Allocator>, on one arena for each context.
#ifndef CLARENA_COMPUTE_HPP
#define CLARENA_COMPUTE_HPP

#include <boost/compute/buffer.hpp>
#include <boost/compute/command_queue.hpp>
#include <boost/compute/container/vector.hpp>
#include <boost/compute/context.hpp>
#include <boost/compute/detail/device_ptr.hpp>
#include <clarena.hpp>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

namespace clarena {
namespace compute {

// A context's arena. It has no queue of the program's, since a vector also uses temporary queues
// of its own, with which a stream-ordered reuse would race.
class context_arena : public arena {
public:
    context_arena(const boost::compute::context &context, std::size_t capacity_bytes)
        : arena(context.get(), nullptr, capacity_bytes) {}

    // Declares a queue that uses the vectors. Once one is declared, all have to be.
    void record_queue(const boost::compute::command_queue &queue) {
        std::lock_guard<std::mutex> lock(mutex_);
        if (std::find(queues_.begin(), queues_.end(), queue) == queues_.end())
            queues_.push_back(queue);
    }

    cl_mem allocate(std::size_t size_bytes) {
        return create_buffer(size_bytes, copy_queues().empty() ? CLARENA_BUFFER_ANY_QUEUE : CLARENA_BUFFER_SHARED)
            .release();
    }

    void deallocate(cl_mem handle) noexcept {
        // A new buffer is idle, so its queues need declaring only now. After a failure it must not be reused.
        for (const boost::compute::command_queue &queue : copy_queues())
            if (clarena_record_queue(handle, queue.get()) != CL_SUCCESS)
                return;
        clarena_release_buffer(handle);
    }

private:
    std::vector<boost::compute::command_queue> copy_queues() {
        std::lock_guard<std::mutex> lock(mutex_);
        return queues_;
    }

    std::mutex mutex_;
    std::vector<boost::compute::command_queue> queues_;
};

namespace detail {

struct registry {
    std::mutex mutex;
    std::map<cl_context, std::shared_ptr<context_arena>> arenas;
};

// Never destroyed: the driver may shut down before a static destructor runs.
inline registry &get_registry() {
    static registry *instance = new registry;
    return *instance;
}

} // namespace detail

// Returns the arena of `context`. The first call creates it with `capacity_bytes`, or with 0 one that grows.
inline std::shared_ptr<context_arena> get_arena(const boost::compute::context &context,
                                                std::size_t capacity_bytes = 0) {
    detail::registry &registry = detail::get_registry();
    std::lock_guard<std::mutex> lock(registry.mutex);
    std::shared_ptr<context_arena> &entry = registry.arenas[context.get()];
    if (!entry)
        entry = std::make_shared<context_arena>(context, capacity_bytes);
    return entry;
}

// Declares `queue` to the arena of its context, which can then reuse a vector's `cl_mem`.
inline void record_queue(const boost::compute::command_queue &queue) {
    get_arena(queue.get_context())->record_queue(queue);
}

// Unregisters the arena of `context`. Its memory and the context are released with its last vector.
inline void release_arena(const boost::compute::context &context) {
    std::shared_ptr<context_arena> released;
    detail::registry &registry = detail::get_registry();
    std::lock_guard<std::mutex> lock(registry.mutex);
    released.swap(registry.arenas[context.get()]);
    registry.arenas.erase(context.get());
}

template <class T> class allocator {
public:
    using value_type = T;
    using pointer = boost::compute::detail::device_ptr<T>;
    using const_pointer = const pointer;
    using size_type = std::size_t;
    using difference_type = std::ptrdiff_t;

    explicit allocator(const boost::compute::context &context) : context_(context), arena_(get_arena(context)) {}
    // A move copies, so that a vector can be used after it was moved from.
    allocator(const allocator &) = default;
    allocator &operator=(const allocator &) = default;

    pointer allocate(size_type count) {
        if (count > static_cast<size_type>(-1) / sizeof(T))
            throw std::bad_array_new_length();
        // A vector that is shrunk to no elements requests 0.
        return pointer(boost::compute::buffer(arena_->allocate(std::max<size_type>(count, 1) * sizeof(T))));
    }

    void deallocate(pointer data, size_type) noexcept { arena_->deallocate(data.get_buffer().get()); }

    size_type max_size() const { return context_.get_device().max_memory_alloc_size() / sizeof(T); }
    boost::compute::context get_context() const { return context_; }

private:
    boost::compute::context context_;
    std::shared_ptr<context_arena> arena_;
};

template <class T> using vector = boost::compute::vector<T, allocator<T>>;

} // namespace compute
} // namespace clarena

#endif
