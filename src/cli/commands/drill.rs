//! `outlast drill`

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use clap::builder::{PossibleValue, PossibleValuesParser};
use comfy_table::{Table, presets};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::cli::drill::{InProcessApp, SCENARIOS, Scenario, Score, Threshold, run_scenario};
use crate::runtime::Clock;
use crate::server::listener;
use crate::storage::MemoryStore;

/// Run outage scenarios against simulated regions, in real time and without an Azure account
#[derive(clap::Args)]
pub struct Args {
    /// The scenarios to run [default: all, concurrently, which takes under three minutes]
    #[arg(ignore_case = true, value_parser = build_scenario_parser())]
    scenario: Vec<String>,
    /// The number of worker instances, which share only the store
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=100))]
    workers: u64,
}

fn build_scenario_parser() -> PossibleValuesParser {
    PossibleValuesParser::new(
        SCENARIOS.iter().map(|scenario| PossibleValue::new(scenario.name).help(scenario.description)),
    )
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let selected_scenarios: Vec<&Scenario> =
        args.scenario.iter().filter_map(|name| Scenario::find_by_name(name)).collect();
    let scenarios =
        if selected_scenarios.is_empty() { SCENARIOS.iter().collect() } else { selected_scenarios };
    let mut stdout = io::stdout();
    for scenario in &scenarios {
        writeln!(stdout, "{:>15}: {}", scenario.name, scenario.description)?;
    }

    let progress_bars = MultiProgress::new();
    let style = ProgressStyle::with_template("{prefix:>15}  {bar:40} {pos:>3}/{len} jobs  {elapsed}")?;
    let drills = scenarios.iter().map(|scenario| {
        let bar =
            ProgressBar::new(scenario.count_jobs()).with_style(style.clone()).with_prefix(scenario.name);
        run_drill(scenario, args.workers, progress_bars.add(bar))
    });
    let scores = listener::build_runtime()?.block_on(futures::future::join_all(drills));
    progress_bars.clear()?;

    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["Scenario", "Complete responses", "Target", ""]);
    let mut has_passed_all = true;
    for (scenario, score) in scenarios.iter().zip(&scores) {
        let thresholds = scenario.get_thresholds(args.workers);
        let meets_thresholds = score.meets_thresholds(&thresholds);
        has_passed_all &= meets_thresholds;
        let result_label = if meets_thresholds { "met" } else { "MISSED" };
        let (score_text, threshold_text) = (score.describe(&thresholds), Threshold::describe(&thresholds));
        table.add_row([scenario.name, &score_text, &threshold_text, result_label]);
    }
    writeln!(stdout, "\n{}", table.trim_fmt())?;
    Ok(if has_passed_all { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn run_drill(scenario: &Scenario, worker_count: u64, bar: ProgressBar) -> Score {
    let (regions, store) = (scenario.create_regions(1), Arc::new(MemoryStore::new(Clock::System)));
    let settings = InProcessApp::build_settings(scenario, &regions);
    let app = InProcessApp::start(&settings, &regions, worker_count, store, Clock::System);
    bar.enable_steady_tick(std::time::Duration::from_millis(500));
    let score = run_scenario(scenario, &regions, &app.create_client(), || bar.inc(1)).await;
    bar.finish();
    score
}
