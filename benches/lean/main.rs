//! Resource usage benchmarks; see `docs/performance.md` for the method. Linux only, because of `/proc`.

mod bulk;
mod child_process;
mod client;
mod costs;
mod footprint;
mod interfaces;
mod meter;
mod products;
mod soak;
mod stored;
#[path = "../support/mod.rs"]
mod support;
mod table;
mod target;

use clap::{Parser, ValueEnum};

use self::products::Product;

/// Same allocator as the binary, because the sweep is measured in this process.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    Footprint,
    Interfaces,
    Costs,
    Soak,
}

#[derive(Parser)]
struct Args {
    /// Benchmarks to run (default: all)
    parts: Vec<Benchmark>,
    /// Products to include in `footprint` (default: all)
    #[arg(long, value_delimiter = ',')]
    only: Vec<Product>,
    /// Passed by `cargo bench`, but not by `cargo test`
    #[arg(long, hide = true)]
    bench: bool,
}

fn get_selected_or_all<T: ValueEnum>(selection: &[T]) -> &[T] {
    if selection.is_empty() { T::value_variants() } else { selection }
}

#[tokio::main]
async fn main() {
    let Args { parts, only, bench } = Args::parse();
    if !bench {
        return eprintln!("this benchmark requires a release build; run cargo bench --bench lean");
    }
    for benchmark in get_selected_or_all(&parts) {
        match benchmark {
            Benchmark::Footprint => footprint::run(get_selected_or_all(&only)).await,
            Benchmark::Interfaces => interfaces::run().await,
            Benchmark::Costs => costs::run().await,
            Benchmark::Soak => soak::run().await,
        }
    }
}
