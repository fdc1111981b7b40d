//! Replays the corpus in `fuzz/inputs` against each target as part of `cargo test`.

mod targets;

use std::fs;
use std::path::Path;

#[test]
fn corpus_inputs_satisfy_invariants() {
    for (name, check_input) in targets::ALL_TARGETS {
        for entry in
            fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/inputs").join(name)).unwrap()
        {
            let path = entry.unwrap().path();
            println!("{}", path.display());
            check_input(&fs::read(path).unwrap());
        }
    }
}
