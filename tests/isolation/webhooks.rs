//! A webhook receiver that hangs.

use std::collections::BTreeSet;

use outlast::runtime::RuntimeContext;
use outlast::server::{App, AppDependencies};

use crate::fixture::*;
use crate::support::prelude::*;

struct HangingReceiver {
    recovers_at: Instant,
    inner: Arc<WebhookReceiver>,
}

#[async_trait]
impl Transport for HangingReceiver {
    async fn send(&self, request: reqwest::Request) -> Result<reqwest::Response, String> {
        if Instant::now() < self.recovers_at {
            std::future::pending::<()>().await;
        }
        self.inner.send(request).await
    }
}

#[tokio::test(start_paused = true)]
async fn hanging_receiver_delays_no_model_call_and_misses_no_event() {
    let mut cluster = create_cluster(TestAppBuilder::default().with_webhook(), |_| {
        respond_with_delay(0, build_delta_event("ok"))
    });
    cluster.settings.limits.max_concurrent_jobs = 8;
    let receiver = HangingReceiver {
        recovers_at: Instant::now() + Duration::from_secs(120),
        inner: cluster.webhook_receiver.clone(),
    };
    outlast::server::start_triggers(&App::start(AppDependencies {
        settings: cluster.settings.clone(),
        access: cluster.access,
        context: RuntimeContext::for_simulation(cluster.clock, 0),
        store: Arc::new(cluster.memory_store.clone()),
        model_transport: cluster.model_transport.clone(),
        webhook_transport: Arc::new(receiver),
    }));

    let (client, mut expected_ids) = (cluster.start_instance(), BTreeSet::new());
    for _ in 0..40 {
        let job = client.run_prompt("q").await;
        assert!(job["timing"]["queue_ms"].as_u64().unwrap() < 500, "{job}");
        expected_ids.insert(job["id"].to_string());
    }
    sleep_seconds(3600).await;
    let delivered_ids: BTreeSet<_> =
        cluster.webhook_receiver.events.lock().iter().map(|event| event["data"]["id"].to_string()).collect();
    assert_eq!(delivered_ids, expected_ids);
}

#[tokio::test(start_paused = true)]
async fn large_result_is_unchanged_after_webhook_delivery() {
    let cluster = create_cluster(TestAppBuilder::default().with_webhook(), |_| {
        respond_with_delay(0, build_delta_event(&"x".repeat(300_000)))
    });
    let instance = cluster.start_worker();
    let job = instance.submit_prompt("q").await;
    sleep_seconds(600).await;
    assert_eq!(cluster.webhook_receiver.events.lock().len(), 1);
    assert_eq!(get_result_text(&instance.poll_job(&job).await).len(), 300_000);
}
