//! Runs the outage drills against Outlast (on the host emulator) and its peers.
//! Usage: `cargo bench --bench drills [SCENARIO...]`.

mod chart;
mod peer;
#[path = "../support/mod.rs"]
mod support;

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use outlast::cli::drill::{
    BenchmarkTarget, OutlastClient, SCENARIOS, Scenario, Score, Threshold, run_scenario,
};
use outlast::runtime::NetworkTransport;
use outlast::upstream::simulator::{Region, RegionServer};

use self::peer::Peer;
use self::support::app::HostedAppBuilder;
use self::support::azurite::Azurite;
use self::support::host::{Host, HostOptions, Instance, Role};

const SEED: u64 = 1;
const PEER_KINDS: [&str; 4] = ["sdk", "retrying-sdk", "litellm-balanced", "litellm-fallback"];

pub struct ScenarioScores {
    scenario: &'static Scenario,
    /// Scores with 1 worker and with 4 workers.
    outlast: [Score; 2],
    sdk: Score,
    retrying_sdk: Score,
    litellm: Score,
}

/// Each benchmark target gets its own regions.
struct RegionCluster {
    regions: Vec<Region>,
    servers: Vec<RegionServer>,
}

impl RegionCluster {
    fn new(scenario: &Scenario) -> RegionCluster {
        let regions = scenario.create_regions(SEED);
        RegionCluster { servers: regions.iter().map(|region| region.listen().unwrap()).collect(), regions }
    }

    fn list_urls(&self) -> Vec<String> {
        self.servers.iter().map(RegionServer::get_url).collect()
    }

    async fn run_scenario(&self, scenario: &Scenario, benchmark_target: &dyn BenchmarkTarget) -> Score {
        run_scenario(scenario, &self.regions, benchmark_target, || ()).await
    }
}

async fn run_outlast(scenario: &Scenario, worker_count: usize) -> Score {
    let (cluster, azurite) =
        (RegionCluster::new(scenario), tokio::task::spawn_blocking(Azurite::start).await.unwrap());
    let mut options = HostOptions { should_echo_output: false, ..HostedAppBuilder::default().options };
    options.settings.extend(scenario.build_settings(&cluster.regions, cluster.list_urls()));
    let host =
        Host::start(options.with_setting("AzureWebJobsStorage", azurite.get_connection_string())).unwrap();
    let roles = (0..worker_count).map(|_| Role::from_functions(&["worker", "bulk"])).chain([Role::Http]);
    let instances: Vec<Instance> =
        join_all(roles.map(async |role| host.start_instance(role).await.unwrap())).await;

    let transport = Arc::new(NetworkTransport::new(Duration::from_secs(10)));
    let client =
        OutlastClient { transport, base_url: host.get_url() + "/api", key: host.get_host_key().to_owned() };
    let score = cluster.run_scenario(scenario, &client).await;
    assert_eq!(host.get_log().list_violations(), []);
    join_all(instances.iter().map(Instance::kill_instance)).await;
    score
}

/// The peers are I/O-bound, so they can run concurrently.
async fn run_peers(scenario: &Scenario) -> [Score; 4] {
    let start_peer = async |kind| {
        let cluster = RegionCluster::new(scenario);
        (Peer::start(kind, scenario, cluster.list_urls()).await, cluster)
    };
    let running_peers = join_all(PEER_KINDS.map(start_peer)).await;
    let scores =
        join_all(running_peers.iter().map(|(peer, cluster)| cluster.run_scenario(scenario, peer))).await;
    scores.try_into().unwrap()
}

/// Compares by `complete_count`, then by the metric of the first of `thresholds`.
fn select_best_score(left: Score, right: Score, thresholds: &[Threshold]) -> Score {
    let get_sort_key = |score: &Score| match thresholds.first() {
        Some(Threshold::AtMost(metric, _)) => score.get_metric(*metric),
        Some(Threshold::AtLeast(metric, _)) => -score.get_metric(*metric),
        None => 0.0,
    };
    let ordering = right
        .complete_count
        .cmp(&left.complete_count)
        .then(get_sort_key(&left).total_cmp(&get_sort_key(&right)));
    if ordering.is_le() { left } else { right }
}

#[tokio::main]
async fn main() {
    let scenario_names: Vec<String> =
        std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    let selected_scenarios = scenario_names
        .iter()
        .map(|name| Scenario::find_by_name(name).unwrap_or_else(|| panic!("unknown scenario: {name}")));
    let scenarios: Vec<_> =
        if scenario_names.is_empty() { SCENARIOS.iter().collect() } else { selected_scenarios.collect() };

    println!(
        "| Scenario | Target | Outlast | Outlast, 4 workers | SDK | Retrying SDK | LiteLLM |\n|{}",
        "---|".repeat(7)
    );
    let mut rows = Vec::new();
    for scenario in scenarios {
        // Start Outlast after the peers' peak CPU load. Run 1 worker and 4 workers sequentially.
        let outlast_runs = async {
            tokio::time::sleep(Duration::from_secs(20)).await;
            [run_outlast(scenario, 1).await, run_outlast(scenario, 4).await]
        };
        let ([sdk, retrying_sdk, balanced_score, fallback_score], outlast) =
            tokio::join!(run_peers(scenario), outlast_runs);
        let thresholds = scenario.get_thresholds(1);
        let row = ScenarioScores {
            scenario,
            outlast,
            sdk,
            retrying_sdk,
            litellm: select_best_score(balanced_score, fallback_score, &thresholds),
        };

        let outlast_cells = row.outlast.iter().zip([1, 4]).map(|(score, worker_count)| {
            let suffix =
                if score.meets_thresholds(&scenario.get_thresholds(worker_count)) { "" } else { " (missed)" };
            score.describe(&thresholds) + suffix
        });
        let peer_cells = [&row.sdk, &row.retrying_sdk, &row.litellm].map(|score| score.describe(&thresholds));
        let cells: Vec<String> = outlast_cells.chain(peer_cells).collect();
        println!("| {} | {} | {} |", scenario.name, Threshold::describe(&thresholds), cells.join(" | "));
        rows.push(row);
    }
    if let Some(svg) = chart::render_chart(&rows) {
        std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/drills.svg"), svg).unwrap();
        eprintln!("wrote docs/drills.svg");
    }
}
