//! Webhook deliveries, checked by the Standard Webhooks verifier.

use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;

use crate::fixture::{headers_to_json, run_script};
use crate::support::prelude::*;

const WEBHOOK_SECRET: &str = "whsec_MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=";

type Deliveries = Arc<Mutex<Vec<Value>>>;

/// Returns 500 for the first delivery, hangs on the second, and returns 204 for the others.
async fn start_failing_receiver() -> (String, Deliveries) {
    let deliveries = Deliveries::default();
    let shared_deliveries = deliveries.clone();
    let handle_delivery = async move |headers: HeaderMap, body: String| {
        shared_deliveries.lock().push(json!({"headers": headers_to_json(&headers), "body": body}));
        let delivery_count = shared_deliveries.lock().len();
        match delivery_count {
            1 => StatusCode::INTERNAL_SERVER_ERROR,
            2 => std::future::pending().await,
            _ => StatusCode::NO_CONTENT,
        }
    };
    (start_mock_server(Router::new().route("/hook", post(handle_delivery))).await + "/hook", deliveries)
}

#[tokio::test]
async fn signed_webhook_is_retried_after_a_receiver_error_and_a_crash() {
    let (webhook_url, deliveries) = start_failing_receiver().await;
    let app = HostedAppBuilder::default()
        .with_setting("OUTLAST__WEBHOOK__URL", webhook_url)
        .with_setting("OUTLAST__WEBHOOK__SECRET", WEBHOOK_SECRET)
        .with_host_json("extensions.queues.visibilityTimeout", "00:00:01")
        .start()
        .await;
    let job = app.submit_prompt("hello").await;
    wait_until("the second delivery is in progress", async || deliveries.lock().len() == 2).await;
    app.workers[0].kill_handler().await.unwrap();
    wait_until("the third delivery is received", async || deliveries.lock().len() >= 3).await;

    let mut deliveries = deliveries.lock()[..3].to_vec();
    let webhook_ids: Vec<_> =
        deliveries.iter().map(|delivery| delivery["headers"]["webhook-id"].clone()).collect();
    assert_eq!(webhook_ids, vec![webhook_ids[0].clone(); 3]);
    let tampered_body = get_string_field(&deliveries[0], "body").replace("succeeded", "failed");
    deliveries.push(json!({"headers": deliveries[0]["headers"], "body": tampered_body}));

    let mut events =
        run_script("verify_webhooks.py", json!({"secret": WEBHOOK_SECRET, "deliveries": deliveries})).await;
    assert_eq!(events.pop(), Some(Value::Null));
    for event in &events {
        assert_eq!(event["type"], "job.succeeded");
        assert_eq!((&event["data"]["id"], &event["data"]["result_url"]), (&job["id"], &job["result_url"]));
    }
    assert_eq!(app.get_stats().call_count, 1);
    app.assert_no_violations();
}
