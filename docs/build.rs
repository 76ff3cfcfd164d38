//! The crate's build script. It copies the README and the manual into `OUT_DIR` for rustdoc, where
//! their relative links would be dead.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let output_directory = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(
        output_directory.join("README.md"),
        convert_links(Path::new("README.md"))?,
    )?;

    let mut modules = String::new();
    for entry in fs::read_dir("docs")? {
        let path = entry?.path();
        if let Some(name) = get_module_name(&path) {
            let page = format!("{name}.md");
            fs::write(output_directory.join(&page), convert_links(&path)?)?;
            modules += &format!("#[doc = include_str!({page:?})]\npub mod {name} {{}}\n");
        }
    }
    println!("cargo::rerun-if-changed=README.md");
    println!("cargo::rerun-if-changed=docs");
    fs::write(output_directory.join("manual.rs"), modules)
}

/// Returns `None` unless `path` is a Markdown page.
fn get_module_name(path: &Path) -> Option<String> {
    let stem = path.file_name()?.to_str()?.strip_suffix(".md")?;
    Some(stem.replace('-', "_"))
}

/// Reads `page`, with links to other pages as intra-doc links, and with its images as data URLs.
fn convert_links(page: &Path) -> io::Result<String> {
    let text = fs::read_to_string(page)?;
    let mut parts = text.split("](");
    let mut converted = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (target, rest) = part.split_at(part.find([')', '#']).unwrap_or(0));
        let target = if target.ends_with(".svg") {
            let bytes = fs::read(page.with_file_name(target))?.into_iter();
            let encoded: String = bytes.map(|byte| format!("%{byte:02X}")).collect();
            format!("data:image/svg+xml,{encoded}")
        } else if let Some(name) = get_module_name(Path::new(target)) {
            format!("crate::manual::{name}")
        } else {
            target.to_owned()
        };
        converted += &format!("]({target}{rest}");
    }
    Ok(converted)
}
