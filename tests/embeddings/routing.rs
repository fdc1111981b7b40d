//! Embeddings requests that need one call: pass-through, failover and separation from chat completions.

use std::sync::Arc;
use std::time::Duration;

use outlast::cli::diagnose::probe_deployments;
use outlast::config::Identity;
use outlast::storage::{ReadResult, Store, keys};
use outlast::upstream::UpstreamClient;
use outlast::upstream::simulator::{Condition, MockResponse, Profile};
use serde_json::{Value, json};

use crate::support::jobs::{build_chat_request, list_outcomes};
use crate::support::serve::{ServeProcess, build_outlast_command};
use crate::{
    ADMIN_KEY, MODEL, assert_vectors, build_request, configure_app, post_request, run_job, submit_job,
};

#[tokio::test(start_paused = true)]
async fn each_form_of_input_is_served_on_both_routes() {
    let instance = configure_app([("east", Profile::default())]).start();
    for path in
        ["openai/v1/embeddings".to_owned(), format!("openai/deployments/{MODEL}/embeddings?api-version=1")]
    {
        for (input, is_list) in [
            (json!("a"), false),
            (json!(["a", "b"]), true),
            (json!([1, 2]), false),
            (json!([[1], [2]]), true),
        ] {
            let response =
                post_request(&instance, &path, &build_request(input.clone())).await.expect_status(200);
            assert_vectors(
                &response,
                if is_list { input.as_array().unwrap() } else { std::slice::from_ref(&input) },
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn request_and_response_pass_through_unchanged() {
    let instance = configure_app([("east", Profile::default())])
        .with_setting("OUTLAST__DEPLOYMENTS__EAST__DEFAULT_CAP", 100)
        .start();
    // The layout of a recorded Azure response, with numbers that parsing would rewrite.
    let response_body = "{\n  \"id\": \"31d5\", \"data\": [{\"index\": 0, \"embedding\": [-0.020370480, 1e-07]}],\n  \"usage\": {\"prompt_tokens\": 9}\n}";
    instance
        .get_region("east")
        .enqueue_responses([MockResponse::from_status(200).with_chunk(Duration::ZERO, response_body)]);
    let request = json!({"model": MODEL, "input": "a", "encoding_format": "float", "input_type": "query"});
    assert_eq!(post_request(&instance, "openai/v1/embeddings", &request).await.body, response_body);
    assert_eq!(instance.get_region("east").get_call_log()[0].request.body, request.to_string());
}

#[tokio::test(start_paused = true)]
async fn outage_fails_over_to_the_same_model_and_never_to_a_fallback() {
    let instance = configure_app(["east", "west", "north"].map(|name| (name, Profile::default())))
        .with_setting("OUTLAST__DEPLOYMENTS__NORTH__DEPLOYMENT", "text-embedding-ada-002")
        .with_setting("OUTLAST__DEPLOYMENTS__NORTH__FALLBACK_FOR", MODEL)
        .start();
    let [east, west, north] = ["east", "west", "north"].map(|name| instance.get_region(name));
    east.set_condition(Condition::DOWN);
    let job = run_job(&instance, &build_request("a")).await;
    assert_vectors(&job["result"], &[json!("a")]);
    assert_eq!(list_outcomes(&job), ["outage", "succeeded"]);

    west.set_condition(Condition::DOWN);
    let job = submit_job(&instance, &build_request("b")).await;
    tokio::time::sleep(Duration::from_mins(10)).await;
    let health =
        instance.send_request("GET", "/api/ops/health", &[("api-key", ADMIN_KEY)], ()).await.parse_json();
    let states = health["deployments"].as_array().unwrap().iter().map(|deployment| &deployment["state"]);
    assert_eq!(states.collect::<Vec<_>>(), ["breaker_open", "breaker_open", "available"]);
    east.set_condition(Condition::Healthy);
    assert_vectors(&instance.wait_for_completion(&job).await["result"], &[json!("b")]);
    assert_eq!(north.get_stats().call_count, 0);
    let probes = east
        .get_call_log()
        .into_iter()
        .filter(|call| call.request.body.windows(2).any(|bytes| bytes == b"OK"));
    let probe_paths: Vec<_> = probes.map(|call| call.request.uri.path().to_owned()).collect();
    assert!(
        probe_paths.len() > 10 && probe_paths.iter().all(|path| path.ends_with("/embeddings")),
        "{probe_paths:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn request_for_the_wrong_api_fails_without_disabling_the_deployment() {
    let instance = configure_app([("east", Profile::default())]).start();
    let chat_job = post_request(&instance, "chat", &build_chat_request("hello")).await.expect_status(202);
    let error = &instance.wait_for_completion(&chat_job).await["error"];
    assert!(error["message"].as_str().unwrap().contains("does not support chat/completions"), "{error}");

    let job = run_job(&instance, &build_request("a")).await;
    assert_eq!(list_outcomes(&job), ["succeeded"]);
    assert_eq!(job["timing"]["backoff_ms"], 0);
    tokio::time::sleep(Duration::from_secs(2)).await;
    let health = instance.send_request("GET", "/api/ops/health", &[("api-key", ADMIN_KEY)], ()).await;
    assert_eq!(health.parse_json()["status"], "ok");
}

#[tokio::test(start_paused = true)]
async fn only_non_chat_jobs_use_format_2_and_a_distinct_fingerprint() {
    let instance = configure_app([("east", Profile::default())]).build_cluster().start_instance();
    let body = json!({"input": "a", "messages": [{"role": "user", "content": "a"}]});
    let mut records = Vec::new();
    for path in ["chat", "chat?api=Embeddings"] {
        let job = post_request(&instance, path, &body).await.expect_status(202);
        let key = keys::build_job_key(job["id"].as_str().unwrap().parse().unwrap());
        let Ok(ReadResult::Found(record, _)) = instance.cluster.memory_store.get(&key, None).await else {
            panic!("job record {key} is missing")
        };
        records.push(serde_json::from_slice::<Value>(&record).unwrap());
    }
    let versions = records.iter().map(|record| json!([record["format"], record["submission"]["api"]]));
    assert_eq!(versions.collect::<Value>(), json!([[1, null], [2, "embeddings"]]));
    assert_ne!(records[0]["submission"]["fingerprint"], records[1]["submission"]["fingerprint"]);

    let message =
        post_request(&instance, "chat?api=images", &body).await.expect_error(400, "invalid_request");
    assert!(message.contains("chat_completions, embeddings"), "{message}");
    let message =
        post_request(&instance, "chat", &build_request("a")).await.expect_error(400, "invalid_request");
    assert!(message.contains("?api=embeddings"), "{message}");
}

#[tokio::test(start_paused = true)]
async fn diagnose_probes_the_api_that_the_deployment_serves() {
    let cluster = configure_app([("east", Profile::default())]).build_cluster();
    let upstream = UpstreamClient::new(Arc::new(cluster.simulator.clone()), Identity::DeveloperTools);
    let probes =
        probe_deployments(&upstream, &cluster.settings.deployments, None, Duration::from_secs(20)).await;
    assert_eq!(probes[0].error_kind, None);
    assert!(probes[0].url.as_ref().unwrap().ends_with("/embeddings"));
}

#[tokio::test(flavor = "multi_thread")]
async fn submit_runs_batch_lines_and_plain_lines() {
    let region = outlast::upstream::simulator::Region::new("east", Profile::instant(), 1);
    let (listener, directory) = (region.listen().unwrap(), tempfile::tempdir().unwrap());
    let settings = region.build_settings(listener.get_url(), MODEL, 1);
    let settings: Vec<_> = settings.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
    let server = ServeProcess::start(directory.path(), &[], &settings);
    let batch_line =
        json!({"custom_id": "1", "method": "POST", "url": "/v1/embeddings", "body": build_request("a")});
    std::fs::write(
        directory.path().join("in"),
        format!("\u{feff}{batch_line}\r\n\r\n{}\r\n", build_request("b")),
    )
    .unwrap();

    let run_submit = |output_file: &str, extra_arguments: &[&str]| -> Vec<Value> {
        let arguments = ["submit", "in", "--url", &server.url, "--max-tokens", "5", "--output", output_file];
        build_outlast_command(directory.path(), &[]).args(arguments).args(extra_arguments).output().unwrap();
        let text = std::fs::read_to_string(directory.path().join(output_file)).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    let results = run_submit("default", &[]);
    assert_vectors(&results[0]["response"]["body"], &[json!("a")]);
    assert!(results[1]["error"]["message"].as_str().unwrap().contains("--api embeddings"));
    assert_vectors(&run_submit("explicit", &["--api", "embeddings"])[1]["response"]["body"], &[json!("b")]);
}
