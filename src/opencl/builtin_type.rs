//! OpenCL C's scalar and vector types, by name.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScalarKind {
    Signed,
    Unsigned,
    Float,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scalar {
    pub(crate) kind: ScalarKind,
    pub(crate) bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BuiltinType {
    pub(crate) scalar: Scalar,
    pub(crate) lane_count: usize,
}

const SCALARS: [(&str, ScalarKind, usize); 11] = [
    ("char", ScalarKind::Signed, 1),
    ("uchar", ScalarKind::Unsigned, 1),
    ("short", ScalarKind::Signed, 2),
    ("ushort", ScalarKind::Unsigned, 2),
    ("int", ScalarKind::Signed, 4),
    ("uint", ScalarKind::Unsigned, 4),
    ("long", ScalarKind::Signed, 8),
    ("ulong", ScalarKind::Unsigned, 8),
    ("half", ScalarKind::Float, 2),
    ("float", ScalarKind::Float, 4),
    ("double", ScalarKind::Float, 8),
];

const LANE_SUFFIXES: [(&str, usize); 6] =
    [("", 1), ("2", 2), ("3", 3), ("4", 4), ("8", 8), ("16", 16)];

impl Scalar {
    pub(crate) fn is_half(self) -> bool {
        (self.kind, self.bytes) == (ScalarKind::Float, 2)
    }
}

impl BuiltinType {
    pub(crate) fn parse(name: &str) -> Option<Self> {
        let scalar_name = name.trim_end_matches(|character: char| character.is_ascii_digit());
        let suffix = &name[scalar_name.len()..];
        let (_, kind, bytes) = SCALARS.into_iter().find(|row| row.0 == scalar_name)?;
        let (_, lane_count) = LANE_SUFFIXES.into_iter().find(|row| row.0 == suffix)?;
        let scalar = Scalar { kind, bytes };
        Some(Self { scalar, lane_count })
    }

    pub(crate) fn list_names() -> impl Iterator<Item = String> {
        (SCALARS.into_iter())
            .flat_map(|(scalar, ..)| LANE_SUFFIXES.map(|(suffix, _)| format!("{scalar}{suffix}")))
    }

    /// Returns the size, which is also the alignment. A vector of 3 lanes has the size of one of 4.
    pub(crate) fn get_bytes(self) -> usize {
        self.scalar.bytes * self.lane_count.next_power_of_two()
    }
}
