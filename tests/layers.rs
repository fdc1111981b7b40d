//! The top-level modules import only the layers below them, so there is no import cycle.

use std::fs;
use std::path::{Path, PathBuf};

/// Each module may import the modules earlier in this list, except those in `FORBIDDEN_IMPORTS`.
const LAYERS: [&str; 11] = [
    "runtime",
    "protocol",
    "config",
    "job",
    "policy",
    "observability",
    "storage",
    "upstream",
    "worker",
    "server",
    "cli",
];

const FORBIDDEN_IMPORTS: [(&str, &[&str]); 3] = [
    ("job", &["config"]),
    ("upstream", &["job", "policy", "observability", "storage"]),
    // An HTTP function never calls a model.
    ("server/api", &["upstream", "worker"]),
];

fn list_source_files(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { list_source_files(&path) } else { vec![path] }).collect()
}

#[test]
fn modules_import_only_lower_layers() {
    let source_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    assert_eq!(
        fs::read_dir(&source_directory)
            .unwrap()
            .filter(|entry| entry.as_ref().unwrap().path().is_dir())
            .count(),
        LAYERS.len()
    );
    let higher_layers = LAYERS.iter().enumerate().map(|(index, layer)| (*layer, &LAYERS[index + 1..]));
    let mut violations = Vec::new();
    for (directory, forbidden_layers) in higher_layers.chain(FORBIDDEN_IMPORTS) {
        for path in list_source_files(&source_directory.join(directory)) {
            let source_text = fs::read_to_string(&path).unwrap();
            assert!(!source_text.contains("crate::{"), "{}: use one import per layer", path.display());
            let imported_layers =
                forbidden_layers.iter().filter(|layer| source_text.contains(&format!("crate::{layer}")));
            violations.extend(imported_layers.map(|layer| format!("{} imports {layer}", path.display())));
        }
    }
    assert_eq!(violations, [""; 0]);
}
