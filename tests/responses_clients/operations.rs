//! Every Responses operation of the official SDKs.
//!
//! Each script reads a list of calls (`base_url`, `key`, `model`, `options.azure`, `prompt`, `expected_text`,
//! `webhook_url`, `webhook_secret`), asserts on each operation, and prints the names of the checks that ran.

use axum::extract::Path;
use axum::http::HeaderMap;
use axum::routing::{get, post};

use crate::fixture::{headers_to_json, run_script};
use crate::scenario::build_reasoning_profile;
use crate::support::prelude::*;

const WEBHOOK_SECRET: &str = "whsec_MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=";
const PROMPT: &str = "Grüße 🌊 [[tokens:20]]";
const CHECK_NAMES: [&str; 9] =
    ["create", "stream_helper", "resume", "replay", "cancel", "delete", "input_items", "compact", "webhook"];

/// Returns the receiver's URL. `GET URL/{id}` waits for the delivery about the response `id`.
async fn start_webhook_receiver() -> String {
    let deliveries = Arc::new(Mutex::new(Vec::new()));
    let recorded_deliveries = deliveries.clone();
    let record_delivery = async move |headers: HeaderMap, body: String| {
        recorded_deliveries.lock().push(json!({"headers": headers_to_json(&headers), "body": body}));
    };
    let get_delivery = async move |Path(id): Path<String>| {
        let has_id = |delivery: &&Value| get_string_field(delivery, "body").contains(&id);
        loop {
            if let Some(delivery) = deliveries.lock().iter().find(has_id) {
                return Json(delivery.clone());
            }
            sleep(Duration::from_millis(25)).await;
        }
    };
    let router = Router::new().route("/hook", post(record_delivery)).route("/hook/{id}", get(get_delivery));
    start_mock_server(router).await + "/hook"
}

#[tokio::test]
async fn official_sdks_support_every_operation() {
    let webhook_url = start_webhook_receiver().await;
    let app = HostedAppBuilder::default()
        .with_setting("OUTLAST__CLIENTS__SHOP__KEY", CLIENT_KEY)
        .with_setting("OUTLAST__WEBHOOK__URL", &webhook_url)
        .with_setting("OUTLAST__WEBHOOK__SECRET", WEBHOOK_SECRET)
        .with_regions([("east", build_reasoning_profile(Profile::instant()))])
        .start()
        .await;
    let calls = [false, true].map(|is_azure| {
        json!({
            "base_url": app.get_url("/api"), "key": CLIENT_KEY, "model": MODEL, "options": {"azure": is_azure},
            "prompt": PROMPT, "expected_text": app.get_east_region().generate_text(PROMPT),
            "webhook_url": webhook_url, "webhook_secret": WEBHOOK_SECRET,
        })
    });
    let scripts = ["responses_operations.py", "responses-operations.cjs"];
    for outcomes in join_all(scripts.map(|script| run_script(script, calls.as_slice().into()))).await {
        assert_eq!(outcomes, [json!(CHECK_NAMES), json!(CHECK_NAMES)]);
    }
    app.assert_no_violations();
}
