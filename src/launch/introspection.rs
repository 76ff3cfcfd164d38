//! Queries what kernel argument information omits, by building variants of a program. Each query
//! costs one build, and its result is cached in the program.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Mutex;

use super::Program;
use crate::device::ParameterKind;
use crate::error::{Error, Parameter};
use crate::opencl::BuiltinType;
use crate::wait::lock;

/// The layout of a struct or a typedef, and the built-in type that it names, if any.
#[derive(Clone, Copy)]
pub(super) struct TypeInfo {
    pub(super) bytes: usize,
    pub(super) alignment: usize,
    pub(super) builtin: Option<BuiltinType>,
}

/// The condition under which a pointer parameter counts as read-only.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum ConstRule {
    /// The kernel does not store through the pointer.
    NoDirectWrite,
    /// The kernel also does not convert the pointer to one without `const`.
    NoMutableAlias,
}

impl ConstRule {
    /// Generates source that makes a violation of the rule a build error.
    fn generate_prelude(self) -> String {
        if self == Self::NoMutableAlias {
            return "#pragma clang diagnostic error \"-Wincompatible-pointer-types\"\n\
                    #pragma clang diagnostic error \"-Wcast-qual\"\n"
                .to_owned();
        }
        // These built-in functions accept a `const` pointer with only a warning.
        let stores = [2, 3, 4, 8, 16].map(|lanes| (format!("vstore{lanes}"), "a, b, p"));
        let atomics = ["add", "sub", "xchg", "min", "max", "and", "or", "xor"]
            .map(|operation| (operation, "p, a"))
            .into_iter()
            .chain([("inc", "p"), ("dec", "p"), ("cmpxchg", "p, a, b")])
            .map(|(operation, parameters)| (format!("atomic_{operation}"), parameters));
        let definitions = stores.into_iter().chain(atomics).map(|(name, parameters)| {
            format!("#undef {name}\n#define {name}({parameters}) (*(p) = *(p))\n")
        });
        definitions.collect::<String>() + "#pragma clang diagnostic ignored \"-Weverything\"\n"
    }
}

#[derive(Default)]
pub(super) struct IntrospectionCache {
    sizes: Mutex<HashMap<String, Option<usize>>>,
    types: Mutex<HashMap<String, Option<TypeInfo>>>,
    const_checks: Mutex<HashMap<(String, usize, ConstRule), Option<bool>>>,
}

fn get_or_compute<K: Hash + Eq, V: Copy>(
    cache: &Mutex<HashMap<K, V>>,
    key: K,
    compute: impl FnOnce() -> V,
) -> V {
    *lock(cache).entry(key).or_insert_with(compute)
}

impl Program {
    pub(super) fn query_type_size(&self, name: &str) -> Option<usize> {
        get_or_compute(&self.get_cache().sizes, name.to_owned(), || {
            Some(self.evaluate_constants([format!("sizeof({name})")])?[0])
        })
    }

    pub(super) fn query_type(&self, name: &str) -> Option<TypeInfo> {
        get_or_compute(&self.get_cache().types, name.to_owned(), || {
            let source = [self.get_source(), self.get_options()].concat();
            // A device may lack `half` and `double`, so they are compared only if the program names
            // them.
            let is_available = |builtin: &String| {
                let is_optional = builtin.starts_with("half") || builtin.starts_with("double");
                !is_optional || source.contains(builtin)
            };
            let builtins: Vec<_> = BuiltinType::list_names().filter(is_available).collect();
            let comparisons = builtins.iter().enumerate().map(|(index, builtin)| {
                format!(
                    "__builtin_types_compatible_p({name}, {builtin}) ? {} : ",
                    index + 2
                )
            });
            // 1 for no built-in type, and otherwise the type's index plus 2.
            let type_code = format!("{}1", comparisons.collect::<String>());
            let [size_of, align_of] =
                ["sizeof", "__alignof__"].map(|query| format!("{query}({name})"));
            let [bytes, alignment, type_code] =
                self.evaluate_constants([size_of, align_of, type_code])?;
            let builtin = type_code
                .checked_sub(2)
                .and_then(|index| builtins.get(index));
            let builtin = builtin.and_then(|builtin| BuiltinType::parse(builtin));
            Some(TypeInfo {
                bytes,
                alignment,
                builtin,
            })
        })
    }

    /// Whether `kernel` satisfies `rule` for a pointer `parameter`, that is, whether it still
    /// builds with `const` added to it. Returns `None` if a macro hides the declaration.
    pub(super) fn check_const(
        &self,
        kernel: &str,
        parameter: &Parameter,
        rule: ConstRule,
    ) -> Option<bool> {
        let key = (kernel.to_owned(), parameter.index, rule);
        get_or_compute(&self.get_cache().const_checks, key, || {
            let mut source = self.get_source().to_owned();
            source.insert_str(
                find_pointer_declarator(&source, kernel, &parameter.name)?,
                " const ",
            );
            let variant = match self.rebuild(&(rule.generate_prelude() + &source)) {
                Err(Error::Build { .. }) => return Some(false),
                variant => variant.ok()?.create_unqueried_kernel(kernel).ok()?,
            };
            let parameter_kind = variant
                .get_signature()
                .ok()?
                .parameters
                .get(parameter.index)?
                .1;
            matches!(parameter_kind, ParameterKind::Global { is_const: true, .. }).then_some(true)
        })
    }

    /// Evaluates positive constant expressions without running a kernel. Each becomes the
    /// `reqd_work_group_size` of a probe kernel, which the driver reports.
    fn evaluate_constants<const N: usize>(&self, expressions: [String; N]) -> Option<[usize; N]> {
        let mut source = format!("{}\n\n", self.get_source());
        for (index, expression) in expressions.iter().enumerate() {
            source += &format!(
                "kernel __attribute__((reqd_work_group_size({expression}, 1, 1)))
                void clarena_constant_{index}(int clarena_unused) {{}}\n"
            );
        }
        let (program, mut values) = (self.rebuild(&source).ok()?, [0; N]);
        for (index, value) in values.iter_mut().enumerate() {
            let probe = program
                .create_unqueried_kernel(&format!("clarena_constant_{index}"))
                .ok()?;
            *value = probe
                .get_limits(self.get_devices().first()?)
                .ok()?
                .required_work_group_size?[0];
        }
        Some(values)
    }
}

/// Returns the offset at which `const` would qualify the pointee of `parameter`, if `kernel` is
/// declared exactly once.
fn find_pointer_declarator(source: &str, kernel: &str, parameter: &str) -> Option<usize> {
    let source = blank_comments(source);
    let is_followed_by = |end: usize, character| source[end..].trim_start().starts_with(character);
    let mut declarations =
        find_identifier(&source, kernel).filter(|start| is_followed_by(start + kernel.len(), '('));
    let start = declarations
        .next()
        .filter(|_| declarations.next().is_none())?;
    let parameters = &source[start..start + source[start..].find('{')?];
    find_identifier(parameters, parameter).find_map(|name_start| {
        if is_followed_by(start + name_start + parameter.len(), '[') {
            return Some(start + name_start);
        }
        let is_qualifier = |character| is_identifier_part(character) || character.is_whitespace();
        let declarator = parameters[..name_start].trim_end_matches(is_qualifier);
        Some(start + declarator.strip_suffix('*')?.len())
    })
}

/// Replaces the comments of `source` with spaces, which preserves its offsets.
fn blank_comments(mut source: &str) -> String {
    let mut code = String::new();
    while let Some((before, after)) = source.split_once('/') {
        let comment_bytes = match after.as_bytes().first() {
            Some(b'/') => after.find('\n'),
            Some(b'*') => after[1..].find("*/").map(|end| end + 3),
            _ => Some(0),
        };
        let comment_bytes = comment_bytes.unwrap_or(after.len());
        code += before;
        code += &" ".repeat(1 + comment_bytes);
        source = &after[comment_bytes..];
    }
    code + source
}

fn find_identifier(text: &str, identifier: &str) -> impl Iterator<Item = usize> {
    let starts = text.match_indices(identifier).map(|(start, _)| start);
    starts.filter(move |&start| {
        !text[..start].ends_with(is_identifier_part)
            && !text[start + identifier.len()..].starts_with(is_identifier_part)
    })
}

fn is_identifier_part(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}
