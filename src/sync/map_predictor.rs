//! Predicts the host's next access to a buffer from its last one. A prediction saves a round trip
//! to the driver, and never changes which commands an access waits for.

use crate::opencl::MapMode;

#[derive(Default)]
pub(super) struct MapPredictor {
    /// The number of commands since the last host access. It saturates.
    command_count: u8,
    /// The number of commands that preceded the last host access, or 0.
    expected_command_count: u8,
    /// The mode in which the last series of host accesses began, and whether it only read.
    starts_with_read: bool,
    has_only_read: bool,
    /// Whether a write followed that read, so that a map for reading would have to be replaced.
    writes_after_read: bool,
    /// Buffers with different access patterns have used the range, so one buffer's pattern does not
    /// predict the next buffer's.
    has_mixed_owners: bool,
}

impl MapPredictor {
    /// Returns the mode of the host access that is expected to follow this command.
    #[inline]
    pub(super) fn record_command(&mut self) -> Option<MapMode> {
        self.command_count = self.command_count.saturating_add(1);
        let is_last =
            self.command_count == self.expected_command_count && self.command_count < u8::MAX;
        is_last.then_some(if self.starts_with_read {
            MapMode::Read
        } else {
            MapMode::ReadWrite
        })
    }

    #[inline]
    pub(super) fn record_host_access(&mut self, mode: MapMode) {
        let is_read = mode == MapMode::Read;
        if self.command_count > 0 {
            self.expected_command_count = std::mem::take(&mut self.command_count);
            self.writes_after_read &= !self.has_only_read;
            (self.starts_with_read, self.has_only_read) = (is_read, is_read);
        }
        self.writes_after_read |= self.has_only_read && !is_read;
        self.has_only_read &= is_read;
    }

    /// The buffer's range is free, so its next commands belong to another buffer.
    #[inline]
    pub(super) fn record_free(&mut self) {
        let has_commands = std::mem::take(&mut self.command_count) > 0;
        self.has_mixed_owners |= has_commands && self.expected_command_count > 0;
        if self.has_mixed_owners {
            self.expected_command_count = 0;
        }
    }

    pub(super) fn expects_write_after_read(&self) -> bool {
        self.writes_after_read
    }
}

#[cfg(test)]
mod tests {
    use super::MapMode::*;
    use super::*;

    /// Runs `command_count` commands and then the host's `modes`. Returns the predictions.
    fn run_frame(
        predictor: &mut MapPredictor,
        command_count: usize,
        modes: &[MapMode],
    ) -> Vec<Option<MapMode>> {
        let predictions = (0..command_count)
            .map(|_| predictor.record_command())
            .collect();
        modes
            .iter()
            .for_each(|&mode| predictor.record_host_access(mode));
        predictions
    }

    #[test]
    fn predicts_the_last_command_of_a_repeated_frame() {
        let mut predictor = MapPredictor::default();
        assert_eq!(run_frame(&mut predictor, 2, &[Read]), [None, None]);
        assert_eq!(
            run_frame(&mut predictor, 3, &[ReadWrite]),
            [None, Some(Read), None]
        );
        assert_eq!(
            run_frame(&mut predictor, 3, &[]),
            [None, None, Some(ReadWrite)]
        );
        predictor.record_free();
        assert!(
            run_frame(&mut predictor, 600, &[Read])
                .iter()
                .all(Option::is_none)
        );
        assert!(
            run_frame(&mut predictor, 600, &[Read])
                .iter()
                .all(Option::is_none)
        );
    }

    #[test]
    fn predicts_across_frees_until_that_fails() {
        let mut predictor = MapPredictor::default();
        for (modes, expected) in [
            (&[Read][..], None),
            (&[], Some(Read)),
            (&[Read], None),
            (&[Read], None),
        ] {
            assert_eq!(run_frame(&mut predictor, 1, modes), [expected]);
            predictor.record_free();
        }
    }

    #[test]
    fn upgrades_reads_only_while_writes_follow_them() {
        let mut predictor = MapPredictor::default();
        run_frame(&mut predictor, 1, &[Read, ReadWrite]);
        run_frame(&mut predictor, 1, &[Read]);
        assert!(predictor.expects_write_after_read());
        run_frame(&mut predictor, 1, &[Read]);
        assert!(!predictor.expects_write_after_read());
    }
}
