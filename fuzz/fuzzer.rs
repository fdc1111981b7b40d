//! libFuzzer's entry point. `fuzz/run` builds and starts it.
#![no_main]

mod targets;

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    targets::ALL_TARGETS.iter().find(|(target_name, _)| *target_name == name).expect("unknown FUZZ_TARGET").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
