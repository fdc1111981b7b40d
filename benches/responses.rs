//! What a Responses conversation costs in latency and storage, and what prompt cache affinity saves.

#[allow(dead_code)]
#[path = "lean/meter.rs"]
mod meter;
#[path = "../tests/support/mod.rs"]
mod support;
#[allow(dead_code)]
#[path = "lean/table.rs"]
mod table;

use outlast::upstream::simulator::Stats;

use self::meter::compute_median;
use self::support::prelude::*;
use self::table::{format_count, format_millis, print_header, print_row};

const TURN_COUNTS: [usize; 2] = [20, 200];
/// The last turn is repeated this often, as branches of the same parent.
const SAMPLE_COUNT: usize = 21;
const STORAGE_LATENCY_MS: u64 = 5;
const CACHED_PRICE_RATIO: f64 = 0.1;

/// About 500 tokens.
fn build_turn(turn: usize, previous: &Value) -> Value {
    json!({"model": MODEL, "input": format!("{turn:04} ").repeat(400), "previous_response_id": previous["id"]})
}

/// The median duration of turn `turn_count`.
async fn measure_last_turn(turn_count: usize, send_turn: impl AsyncFn(Value) -> Value) -> Duration {
    let (mut previous, mut durations) = (Value::Null, Vec::new());
    for turn in 1..turn_count + SAMPLE_COUNT {
        let start_time = Instant::now();
        let response = send_turn(build_turn(turn, &previous)).await;
        assert_eq!(response["status"], "completed", "{response}");
        match turn < turn_count {
            true => previous = response,
            false => durations.push(start_time.elapsed()),
        }
    }
    compute_median(durations)
}

/// Directly, and through `outlast serve`, in real time.
#[tokio::main]
async fn measure_latencies(turn_count: usize) -> [Duration; 2] {
    let model_server = Region::new("east", Profile::instant(), 1).listen().unwrap();
    let model_url = model_server.get_url();
    let ((_directory, server), client) = (ServeProcess::start_on_disk(&model_url, MODEL), create_client());
    let measure_url = async |base_url: &str| {
        let url = format!("{base_url}/openai/v1/responses");
        measure_last_turn(turn_count, async |body| {
            fetch_json(client.post(&url).bearer_auth(CLIENT_KEY).json(&body)).await
        })
        .await
    };
    [measure_url(&model_url).await, measure_url(&server.url).await]
}

async fn post_json(instance: &TestInstance, path: &str, body: Value) -> Value {
    let url = format!("/api/openai/v1/{path}");
    instance.send_request("POST", &url, &[("api-key", CLIENT_KEY)], body.to_string()).await.expect_status(200)
}

/// The size of all blobs after `turn_count` turns, and the last turn's duration with slow storage.
#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn measure_storage(turn_count: usize) -> (usize, Duration) {
    let instance = TestAppBuilder::default().with_profile(Profile::instant()).with_client_key().start();
    instance.store.set_latency_ms(STORAGE_LATENCY_MS);
    let (mut previous, mut byte_count) = (Value::Null, 0);
    for turn in 1..=turn_count {
        previous = post_json(&instance, "responses", build_turn(turn, &previous)).await;
    }
    for key in instance.cluster.list_keys("").await {
        let blob = instance.cluster.memory_store.get(&key, None).await.unwrap().try_as_found();
        byte_count += blob.map_or(0, |(body, _)| body.len());
    }
    (
        byte_count,
        measure_last_turn(turn_count, async |body| post_json(&instance, "responses", body).await).await,
    )
}

/// 100 agents make 10 chat calls each, 20 s apart, on four deployments. Returns the share of calls that stayed on
/// their agent's previous deployment, and the input cost relative to uncached prompts.
#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn measure_affinity(has_affinity: bool) -> [f64; 2] {
    const REGIONS: [&str; 4] = ["east", "west", "north", "south"];
    let profile = Profile { caches_prompts: true, ..Profile::default() };
    let mut builder = TestAppBuilder::default().with_regions(REGIONS.map(|name| (name, profile.clone())));
    for name in REGIONS {
        builder =
            builder.with_setting(&format!("OUTLAST__DEPLOYMENTS__{}__PRIORITY", name.to_uppercase()), 1);
    }
    let instance = builder.start();
    let run_agent = async |agent: u64| {
        sleep_seconds(agent).await;
        let mut messages = vec![json!({"role": "system", "content": "Use the tools. ".repeat(400)})];
        let mut deployments = Vec::new();
        for turn in 0..10 {
            messages.push(json!({"role": "user", "content": format!("{agent:03} {turn:03} ").repeat(500)}));
            // The simulated cache ignores the key, so a new one for each call only makes the routing random.
            let cache_key = (!has_affinity).then(|| format!("{agent}-{turn}"));
            let job = instance.run_job(&json!({"messages": messages, "prompt_cache_key": cache_key})).await;
            messages.push(job["result"]["choices"][0]["message"].clone());
            deployments.push(job["attempts"][0]["deployment"].clone());
            sleep_seconds(20).await;
        }
        deployments.array_windows().map(|[previous, next]| previous == next).collect::<Vec<_>>()
    };
    let transitions = join_all((0..100).map(run_agent)).await.concat();
    let stats: Stats = REGIONS.iter().map(|name| instance.get_region(name).get_stats()).sum();
    [
        transitions.iter().filter(|&&has_stayed| has_stayed).count() as f64 / transitions.len() as f64,
        1.0 - stats.cached_tokens as f64 * (1.0 - CACHED_PRICE_RATIO) / stats.prompt_tokens as f64,
    ]
}

fn main() {
    // Passed by `cargo bench`, but not by `cargo test`.
    if !std::env::args().any(|argument| argument == "--bench") {
        return eprintln!("this benchmark requires a release build; run cargo bench --bench responses");
    }
    print_header(&["Turn", "Direct", "Through `serve`", "With 5 ms per storage call", "Stored"]);
    for turn_count in TURN_COUNTS {
        let ([direct, proxied], (byte_count, duration)) =
            (measure_latencies(turn_count), measure_storage(turn_count));
        print_row(&[
            turn_count.to_string(),
            format_millis(direct),
            format_millis(proxied),
            format_millis(duration),
            format!("{} KiB", format_count(byte_count >> 10)),
        ]);
    }
    print_header(&["Routing", "Calls on the previous deployment", "Input cost, relative to no cache"]);
    for (name, has_affinity) in [("Random", false), ("Affinity", true)] {
        let [stay_share, cost] = measure_affinity(has_affinity).map(|share| format!("{:.1}%", share * 100.0));
        print_row(&[name, &stay_share, &cost]);
    }
}
