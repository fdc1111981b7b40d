//! Every health status of `diagnose`, against the simulator.

use outlast::cli::diagnose::{check_storage, probe_deployments};
use outlast::observability::analysis::Diagnosis;
use outlast::observability::analysis::HealthStatus::{self, *};
use outlast::upstream::UpstreamClient;
use outlast::upstream::simulator::{self, Simulator};

use crate::support::prelude::*;

async fn run_diagnosis(cluster: &TestCluster) -> Diagnosis {
    let upstream = UpstreamClient::new(cluster.model_transport.clone(), cluster.settings.identity.clone());
    let probes =
        probe_deployments(&upstream, &cluster.settings.deployments, None, Duration::from_secs(30)).await;
    Diagnosis::new(probes, None, cluster.settings.validation_errors.clone(), TEST_EPOCH)
}

async fn list_statuses(cluster: &TestCluster) -> Vec<HealthStatus> {
    run_diagnosis(cluster).await.deployments.iter().map(|finding| finding.advice.status).collect()
}

#[tokio::test(start_paused = true)]
async fn healthy_deployments_are_probed_once_and_report_url_and_request_id() {
    let cluster = TestAppBuilder::default().with_two_regions().build_cluster();
    let diagnosis = run_diagnosis(&cluster).await;
    assert!(diagnosis.healthy && diagnosis.warnings.is_empty());
    let text = diagnosis.to_string();
    for name in ["east", "west"] {
        let [call] = &cluster.get_region(name).get_call_log()[..] else {
            panic!("expected exactly one call to {name}")
        };
        assert!(text.contains(&call.request_id));
        assert!(text.contains(&format!("http://{name}.simulated/openai/v1/chat/completions")));
        assert!(!text.contains(&format!("key-{name}")));
    }
}

#[tokio::test(start_paused = true)]
async fn each_condition_is_classified_with_one_or_both_regions_affected() {
    for (condition, expected_if_one, expected_if_both) in [
        (Condition::Slow(20.0), Slow, Slow),
        (Condition::Slow(8.0), Slow, Healthy),
        (Condition::Slow(2.0), Healthy, Healthy),
        (Condition::InvalidApiKey, Misconfigured, Misconfigured),
        (Condition::NoCapacity, Capacity, Capacity),
        (Condition::DOWN, RegionalOutage, Outage),
        (Condition::Hung, RegionalOutage, Outage),
        (Condition::Truncating(1.0), RegionalOutage, Outage),
    ] {
        let cluster = TestAppBuilder::default().with_two_regions().build_cluster();
        cluster.get_region("east").set_condition(condition);
        assert_eq!(list_statuses(&cluster).await, [expected_if_one, Healthy], "{condition:?}");
        assert_eq!(run_diagnosis(&cluster).await.healthy, expected_if_one == Healthy);
        cluster.get_region("west").set_condition(condition);
        assert_eq!(list_statuses(&cluster).await, [expected_if_both, expected_if_both], "{condition:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn exhausted_quota_is_distinguished_from_a_lowered_limit() {
    let cases = [(30, Healthy, HealthStatus::Quota), (1000, RateLimitLowered, RateLimitLowered)];
    for (configured_tpm, first_status, second_status) in cases {
        let cluster = TestAppBuilder::default().with_east_setting("TPM", configured_tpm).build_cluster();
        let quota = simulator::Quota::sliding(30, 1000, Duration::from_secs(60));
        cluster.get_region("east").set_quota(Some(quota));
        assert_eq!(list_statuses(&cluster).await, [first_status]);
        assert_eq!(list_statuses(&cluster).await, [second_status]);
        assert_eq!(cluster.get_stats().throttled_count, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn unknown_deployment_name_is_reported() {
    let profile = Profile { deployments: Some(vec!["another".into()]), ..Profile::default() };
    let diagnosis = run_diagnosis(&TestAppBuilder::default().with_profile(profile).build_cluster()).await;
    assert_eq!(diagnosis.deployments[0].advice.status, Misconfigured);
    assert!(diagnosis.to_string().contains("has no deployment `gpt-test`"));
}

#[tokio::test(start_paused = true)]
async fn failure_is_not_regional_if_the_same_region_succeeds() {
    let cluster = TestAppBuilder::default().with_two_regions().build_cluster();
    cluster
        .get_region("east")
        .set_hook(|_| Some(MockResponse::from_status(503).with_header("x-ms-region", "WEST")));
    assert_eq!(list_statuses(&cluster).await, [Outage, Healthy]);
}

#[tokio::test(start_paused = true)]
async fn dns_failure_is_a_misconfiguration_unless_all_hosts_fail() {
    struct DnsFailureTransport(Simulator);

    #[async_trait]
    impl Transport for DnsFailureTransport {
        async fn send(&self, request: reqwest::Request) -> Result<reqwest::Response, String> {
            self.0.send(request).await.map_err(|_| "client error (Connect): dns error: no such name".into())
        }
    }

    let mut cluster = TestAppBuilder::default().with_two_regions().build_cluster();
    cluster.model_transport =
        Arc::new(DnsFailureTransport(Simulator::new([cluster.get_region("west").clone()])));
    assert_eq!(list_statuses(&cluster).await, [Misconfigured, Healthy]);
    cluster.model_transport = Arc::new(DnsFailureTransport(Simulator::new([])));
    assert_eq!(list_statuses(&cluster).await, [Outage, Outage]);
}

#[tokio::test(start_paused = true)]
async fn transient_failure_and_reasoning_model_errors_are_healthy() {
    let cluster = TestAppBuilder::default().with_two_regions().build_cluster();
    let (east, west) = (cluster.get_region("east"), cluster.get_region("west"));
    east.enqueue_responses([MockResponse::from_status(503)]);
    west.set_profile(Profile { rejects_max_tokens: true, ..west.get_profile() });
    enqueue_error(west, 400, "invalid_request_error", "Could not finish the message.");
    let diagnosis = run_diagnosis(&cluster).await;
    assert!(diagnosis.healthy, "{diagnosis}");
    assert!(
        matches!(&diagnosis.warnings[..], [warning] if warning.starts_with("east succeeded only on retry"))
    );
}

#[tokio::test(start_paused = true)]
async fn version_mismatch_warns_only_for_deployments_of_the_same_model() {
    let newer_profile = Profile { model: "simulated-2028".into(), ..Profile::default() };
    let create_builder = || {
        TestAppBuilder::default()
            .with_regions([("east", Profile::default()), ("west", newer_profile.clone())])
    };
    let warnings = run_diagnosis(&create_builder().build_cluster()).await.warnings;
    assert!(warnings[0].ends_with("east runs simulated-2027-01-01, west runs simulated-2028"));
    let two_model_cluster =
        create_builder().with_setting("OUTLAST__DEPLOYMENTS__WEST__MODEL", "other").build_cluster();
    assert!(run_diagnosis(&two_model_cluster).await.warnings.is_empty());
}

#[tokio::test(start_paused = true)]
async fn unnamed_deployment_is_not_probed() {
    let cluster = TestAppBuilder::default().with_east_setting("DEPLOYMENT", "").build_cluster();
    assert_eq!(list_statuses(&cluster).await, [Unknown]);
    assert!(run_diagnosis(&cluster).await.to_string().contains("--model"));
    assert_eq!(cluster.get_stats().call_count, 0);
}

#[tokio::test(start_paused = true)]
async fn storage_check_cleans_up_and_its_failure_is_unhealthy() {
    let cluster = TestAppBuilder::default().build_cluster();
    let store = FaultInjectingStore::new(cluster.memory_store.clone());
    assert_eq!(check_storage(&store, "memory".into()).await.error, None);
    assert_eq!(cluster.list_keys("").await, [""; 0]);
    store.set_fault_rule(|_| StoreFault::REJECTED);
    let storage_check = check_storage(&store, "memory".into()).await;
    assert!(!Diagnosis::new(Vec::new(), Some(storage_check), Vec::new(), TEST_EPOCH).healthy);
}
