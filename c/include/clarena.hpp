// RAII owners for the handles of clarena.h, which describes each call. Needs C++11.
#ifndef CLARENA_HPP
#define CLARENA_HPP

#include <clarena.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <type_traits>

namespace clarena {

// Has the message of the failed call, and its OpenCL status.
class error : public std::runtime_error {
public:
    explicit error(cl_int status) : std::runtime_error(clarena_get_last_error()), status_(status) {}
    cl_int get_status() const noexcept { return status_; }

private:
    cl_int status_;
};

namespace detail {

inline void check_status(cl_int status) {
    if (status != CL_SUCCESS)
        throw error(status);
}

struct handle_deleter {
    void operator()(cl_mem handle) const noexcept { clarena_release_buffer(handle); }
    void operator()(clarena_arena handle) const noexcept { clarena_release_arena(handle); }
};

template <class Handle>
using unique_handle = std::unique_ptr<typename std::remove_pointer<Handle>::type, handle_deleter>;

} // namespace detail

// Owns a buffer, and may outlive its arena's owner. It can be moved, but not copied.
class buffer {
public:
    buffer() = default;
    // Takes ownership of a handle from clarena_create_buffer.
    explicit buffer(cl_mem handle) noexcept : handle_(handle) {}

    cl_mem get() const noexcept { return handle_.get(); }
    // Releases ownership of the handle, which the caller then passes to clarena_release_buffer.
    cl_mem release() noexcept { return handle_.release(); }
    void record_queue(cl_command_queue queue) const { detail::check_status(clarena_record_queue(get(), queue)); }

private:
    detail::unique_handle<cl_mem> handle_;
};

// Owns an arena. It can be moved, but not copied.
class arena {
public:
    // With a capacity of 0, it starts empty and grows.
    arena(cl_context context, cl_command_queue queue, std::size_t capacity_bytes = 0) {
        cl_int status;
        handle_.reset(clarena_create_arena(context, queue, capacity_bytes, &status));
        detail::check_status(status);
    }

    clarena_arena get() const noexcept { return handle_.get(); }

    buffer create_buffer(std::size_t size_bytes, std::uint32_t flags = 0) const {
        cl_int status;
        buffer created(clarena_create_buffer(get(), flags, size_bytes, &status));
        detail::check_status(status);
        return created;
    }

    std::size_t get_available_bytes() const {
        std::size_t available_bytes;
        detail::check_status(clarena_get_available_bytes(get(), &available_bytes));
        return available_bytes;
    }

    clarena_statistics get_statistics() const {
        clarena_statistics statistics;
        detail::check_status(clarena_get_statistics(get(), &statistics));
        return statistics;
    }

    // Returns the number of bytes decommitted.
    std::size_t trim() const {
        std::size_t trimmed_bytes;
        detail::check_status(clarena_trim_arena(get(), &trimmed_bytes));
        return trimmed_bytes;
    }

private:
    detail::unique_handle<clarena_arena> handle_;
};

} // namespace clarena

#endif
