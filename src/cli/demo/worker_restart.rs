//! The walkthrough's background call that outlives its worker. It has its own store and app instances, so
//! that the demo's server keeps running.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use axum::body::{Body, to_bytes};
use http::Request;
use serde_json::{Value, json};
use tokio::time::sleep;
use tower::ServiceExt;

use super::walkthrough::{get_str_or_empty, print_line};
use super::{CLIENT_KEY, MODEL, create_simulator, start_app};
use crate::runtime::Clock;
use crate::server::App;
use crate::storage::MemoryStore;
use crate::upstream::simulator::{Marker, Region, Stats};

const FIRST_TOKEN_DELAY: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(super) async fn run_background_call() -> anyhow::Result<()> {
    let (simulator, store, start_time) =
        (create_simulator(), Arc::new(MemoryStore::new(Clock::System)), Instant::now());
    let sum_stats = || simulator.list_regions().iter().map(Region::get_stats).sum::<Stats>();
    let print_step = |text: &str| print_line!("   {:>4.1} s  {text}", start_time.elapsed().as_secs_f64());

    let first_app = start_app(&simulator, store.clone());
    let input = format!("Prove it. {} {}", Marker::FirstTokenDelay(FIRST_TOKEN_DELAY), Marker::Tokens(20));
    let body = json!({"model": MODEL, "input": input, "background": true});
    let mut response = send_request(&first_app, "POST", "", body.to_string()).await?;
    print_step(&format!("POST /responses with background: true  {}", get_str_or_empty(&response["status"])));
    while sum_stats().poll_count == 0 {
        sleep(POLL_INTERVAL).await;
    }
    first_app.context.get_shutdown().drain(std::future::ready(())).await;
    first_app.context.stop();
    print_step(&format!(
        "The worker shuts down. Calls still running at the service: {}",
        sum_stats().open_count
    ));

    let (second_app, path) =
        (start_app(&simulator, store), format!("/{}", get_str_or_empty(&response["id"])));
    while matches!(get_str_or_empty(&response["status"]), "queued" | "in_progress") {
        sleep(POLL_INTERVAL).await;
        response = send_request(&second_app, "GET", &path, String::new()).await?;
    }
    second_app.context.stop();
    let (status, call_count) = (get_str_or_empty(&response["status"]), sum_stats().call_count);
    print_step(&format!("A new worker has the response: {status}. Model calls: {call_count}"));
    Ok(())
}

async fn send_request(app: &App, method: &str, path: &str, body: String) -> anyhow::Result<Value> {
    let uri = format!("http://localhost/api/openai/v1/responses{path}");
    let request =
        Request::builder().method(method).uri(&uri).header("host", "localhost").header("api-key", CLIENT_KEY);
    let response = app.router.clone().oneshot(request.body(Body::from(body))?).await?;
    let status = response.status();
    let body: Value = serde_json::from_slice(&to_bytes(response.into_body(), usize::MAX).await?)?;
    ensure!(status.is_success(), "{method} {uri} returned {status}: {body}");
    Ok(body)
}
