//! Oclgrind detects out-of-bounds accesses to an arena's buffers.

mod common;

use common::*;

#[test]
#[ignore = "needs Oclgrind: scripts/drivers runs it"]
fn oclgrind_reports_a_write_one_byte_past_the_end() {
    let output = get_subprocess_output(&[], || {
        let arena = create_arena(MIB);
        assert!(arena.device().name.contains("Oclgrind"));
        let set = arena
            .kernel(
                "kernel void set(global uchar *bytes, uint index) { bytes[index] = 1; }",
                "set",
            )
            .unwrap();
        for len in [100, 10_000] {
            let mut bytes = arena.sub_buffer(len).unwrap();
            // SAFETY: Oclgrind reports the out-of-bounds write and does not perform it.
            unsafe {
                arena
                    .launch(&set)
                    .arg(&mut bytes)
                    .arg(len as u32)
                    .global([1])
                    .run()
            }
            .unwrap();
            bytes.read().unwrap();
        }
    });
    if let Some(output) = output {
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(
            stderr.matches("Invalid write of size 1").count(),
            2,
            "{stderr}"
        );
    }
}
