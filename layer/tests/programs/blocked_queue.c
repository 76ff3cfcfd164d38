/* Prints the MiB that stay resident when buffers are used and released while another queue waits for
   a user event. */
#include "common.h"

int main(void) {
    Fixture fixture = create_fixture();
    cl_command_queue blocked_queue = clCreateCommandQueue(fixture.context, fixture.device, 0, NULL);
    cl_event blocking_event = clCreateUserEvent(fixture.context, NULL);
    REQUIRE(clEnqueueBarrierWithWaitList(blocked_queue, 1, &blocking_event, NULL) == CL_SUCCESS);
    clReleaseMemObject(create_filled_buffer(fixture, POOLED_BYTES));
    size_t baseline_bytes = get_resident_bytes();
    for (int round = 0; round < 32; round++)
        clReleaseMemObject(create_filled_buffer(fixture, POOLED_BYTES));
    printf("%zu\n", get_resident_bytes() > baseline_bytes ? (get_resident_bytes() - baseline_bytes) / MIB : 0);
    REQUIRE(clSetUserEventStatus(blocking_event, CL_COMPLETE) == CL_SUCCESS && clFinish(blocked_queue) == CL_SUCCESS);
}
