//! Every later version must read the data that a release stored. Never edit the fixtures in `format-1`:
//! `write_fixtures.py` wrote them with the binary of commit 7796d84.

#[path = "../support/mod.rs"]
mod support;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use outlast::config::{Storage, StorageAuth};
use outlast::job::{Job, JobSummary};
use outlast::runtime::{Clock, Time};
use outlast::storage::{
    AzureStore, EmbeddedStore, Entry, MAX_PAGE_SIZE, Precondition, Queue, ReadResult, Store, keys, listing,
};
use outlast::upstream::simulator::Profile;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::in_process::{TestAppBuilder, TestInstance};
use crate::support::jobs::get_result_text;
use crate::support::serve::{ServeProcess, build_outlast_command};

const CLIENT_KEY: &str = "client-key-of-the-fixtures";
/// Two seconds after the fixture's last write.
const RESTART_TIME: Time = Time(1_799_418_508_500);
const RESPONSE_TEXT: &str = "Hello, fixture";

fn copy_fixtures() -> TempDir {
    let directory = TempDir::new().unwrap();
    for name in ["outlast.db", "requests.jsonl", "results.jsonl.journal"] {
        fs::copy(get_fixture_path(name), directory.path().join(name)).unwrap();
    }
    directory
}

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats/format-1").join(name)
}

async fn list_entries(store: &dyn Store, prefix: &str) -> Vec<Entry> {
    store.list(prefix, None, MAX_PAGE_SIZE).await.unwrap().entries
}

async fn read_json(store: &dyn Store, key: &str) -> Value {
    let ReadResult::Found(body, _) = store.get(key, None).await.unwrap() else { panic!("{key} is missing") };
    serde_json::from_slice(&body).unwrap()
}

async fn list_records(store: &dyn Store) -> Vec<Value> {
    let mut records = Vec::new();
    for entry in
        list_entries(store, keys::JOBS_PREFIX).await.iter().filter(|entry| !entry.metadata.is_empty())
    {
        records.push(read_json(store, &entry.key).await);
    }
    records
}

/// Asserts that `actual` contains every field of `expected`. Additional fields are allowed.
fn assert_superset(actual: &Value, expected: &Value, path: &str) {
    match expected {
        Value::Object(fields) => fields
            .iter()
            .for_each(|(key, value)| assert_superset(&actual[key], value, &format!("{path}.{key}"))),
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(index, item)| assert_superset(&actual[index], item, path))
        }
        _ => assert_eq!(actual, expected, "{path}"),
    }
}

fn assert_round_trip<T: serde::Serialize + serde::de::DeserializeOwned>(json: &str) {
    let value: T = serde_json::from_str(json).unwrap();
    assert_superset(&json!(value), &serde_json::from_str(json).unwrap(), "");
}

/// An instance whose storage has every blob and stream log of the fixture, on a paused clock.
async fn restore_instance() -> TestInstance {
    let directory = copy_fixtures();
    let fixture_store = EmbeddedStore::open(directory.path()).unwrap();
    let mut builder = TestAppBuilder::default().with_setting("OUTLAST__CLIENTS__SHOP__KEY", CLIENT_KEY);
    let region_names = ["healthy", "down", "denied", "full"];
    for name in region_names {
        builder =
            builder.with_setting(&format!("OUTLAST__DEPLOYMENTS__{}__DEPLOYMENT", name.to_uppercase()), name);
    }
    let mut cluster =
        builder.with_regions(region_names.map(|name| (name, Profile::instant()))).build_cluster();
    for Entry { key, metadata: listing_metadata } in list_entries(&fixture_store, "").await {
        if key.contains(".stream-") {
            cluster
                .memory_store
                .append_log(&key, 0, fixture_store.read_log(&key, 0, u32::MAX).await.unwrap())
                .await
                .unwrap();
        } else if let ReadResult::Found(body, _) = fixture_store.get(&key, None).await.unwrap() {
            cluster.memory_store.put(&key, body, &listing_metadata, Precondition::Absent).await.unwrap();
        }
    }
    tokio::time::pause();
    cluster.clock = Clock::from_epoch(RESTART_TIME);
    cluster.start_instance()
}

fn build_job_url(record: &Value, suffix: &str) -> String {
    let (id, token) = (record["id"].as_str().unwrap(), record["submission"]["token"].as_str().unwrap());
    format!("/api/status/{id}{suffix}?token={token}")
}

#[tokio::test]
async fn sqlite_records_metadata_and_messages_are_readable() {
    let directory = copy_fixtures();
    let store = EmbeddedStore::open(directory.path()).unwrap();
    let records = list_records(&store).await;
    assert_eq!(records.len(), 12);
    records.iter().for_each(|record| assert_round_trip::<Job>(&record.to_string()));
    let entries = list_entries(&store, keys::JOBS_PREFIX).await;
    entries
        .iter()
        .filter(|entry| !entry.metadata.is_empty())
        .for_each(|entry| assert_round_trip::<JobSummary>(&entry.metadata));
    assert_eq!(
        (
            store.get_queue_depth(Queue::Interactive).await.unwrap(),
            store.get_queue_depth(Queue::Bulk).await.unwrap()
        ),
        (4, 2)
    );
}

#[tokio::test]
async fn azure_listing_metadata_round_trips() {
    let xml = fs::read_to_string(get_fixture_path("blob-listing.xml")).unwrap();
    let decode_metadata =
        |xml_suffix: &str| BASE64_STANDARD.decode(xml_suffix.split_once('<').unwrap().0).unwrap();
    let expected: Vec<_> = xml
        .split("<label>")
        .skip(1)
        .map(|xml_suffix| String::from_utf8(decode_metadata(xml_suffix)).unwrap())
        .collect();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url: url::Url = format!("http://{}/account", listener.local_addr().unwrap()).parse().unwrap();
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(xml)).into_future());
    let auth = StorageAuth::Sas("sig=test".into());
    let storage = Storage { blob_endpoint: url.clone(), queue_endpoint: url, auth, base64_messages: true };

    let entries = list_entries(&AzureStore::new(&storage).unwrap(), "").await;
    let actual: Vec<_> =
        entries.into_iter().map(|entry| entry.metadata).filter(|metadata| !metadata.is_empty()).collect();
    assert_eq!((actual.len(), &actual), (9, &expected));
    actual.iter().for_each(|metadata| assert_round_trip::<JobSummary>(metadata));
}

#[tokio::test]
async fn shared_state_is_read_without_loss() {
    let instance = restore_instance().await;
    let mut expected = read_json(&instance.cluster.memory_store, keys::SHARED_STATE).await;
    let actual = json!(listing::read_shared_state(&instance.cluster.memory_store).await.unwrap().0);
    // `cap_limit` and `first_cap` describe the default output token limit of 0.1.0, which no longer exists.
    expected["quirks"]["healthy"]["value"].as_object_mut().unwrap().remove("cap_limit");
    expected["habits"]["healthy"]["value"].as_object_mut().unwrap().remove("first_cap");
    for name in ["format", "breakers", "conditions", "quirks", "addresses"] {
        assert_superset(&actual[name], &expected[name], name);
    }
    assert_superset(&actual["output_stats"], &expected["habits"], "habits");
}

#[tokio::test]
async fn stored_sweep_state_avoids_a_full_listing() {
    let instance = restore_instance().await;
    let expected = read_json(&instance.cluster.memory_store, keys::SWEEP_STATE).await;
    let storage_calls = instance.store.record_calls();
    assert!(instance.app.run_sweep().await);
    assert!(storage_calls.lock().iter().all(|call| call.key != keys::JOBS_PREFIX));
    let actual = read_json(&instance.cluster.memory_store, keys::SWEEP_STATE).await;
    assert_eq!(actual["listed_before"], expected["listed_before"]);
    assert!(expected["due"].as_object().unwrap().keys().all(|bucket| actual["due"][bucket].is_u64()));
}

#[tokio::test]
async fn idempotency_key_and_fingerprint_resolve_to_their_jobs() {
    let instance = restore_instance().await;
    // The fingerprint covers the exact bytes of the body.
    let body = r#"{"model": "healthy", "messages": [{"role": "user", "content": "keyed"}]}"#;
    let headers = [("api-key", CLIENT_KEY), ("idempotency-key", "order-17")];
    let job = instance.send_request("POST", "/api/chat", &headers, body).await.expect_status(202);
    assert_eq!(
        (job["id"].as_str(), get_result_text(&job)),
        (Some("01a2f5b3-3d5d-7c21-b23b-dc653cfb3b66"), RESPONSE_TEXT)
    );

    let job_id =
        instance.app.repository.find_by_fingerprint("b6ca276a703514c54e4a58d84a3a7053").await.unwrap();
    assert_eq!(job_id.unwrap().to_string(), "01a2f5b3-3d78-7b87-9c73-af51eef90345");
}

#[tokio::test]
async fn stream_log_is_served() {
    let instance = restore_instance().await;
    let records = list_records(&instance.cluster.memory_store).await;
    let record = records.iter().find(|record| record["streamed_bytes"].is_u64()).unwrap();
    let body = instance.get(&build_job_url(record, "/stream")).await.body;
    let body = str::from_utf8(&body).unwrap();
    // A replay of the result would have the whole text in one chunk.
    assert!(body.contains(r#""content": "Hello, "}"#) && body.contains(r#""content": "fixture"}"#), "{body}");
    assert!(body.contains("event: done"), "{body}");
}

#[tokio::test]
async fn unfinished_jobs_complete() {
    let instance = restore_instance().await.with_triggers();
    let records = list_records(&instance.cluster.memory_store).await;
    let unfinished_records: Vec<_> = records.iter().filter(|record| record["ended"].is_null()).collect();
    assert_eq!(unfinished_records.len(), 6);
    tokio::time::sleep(Duration::from_mins(10)).await;
    for record in unfinished_records {
        assert_eq!(instance.get(&build_job_url(record, "")).await.expect_status(200)["status"], "succeeded");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn submit_resumes_from_its_journal() {
    let region = outlast::upstream::simulator::Region::new("east", Profile::instant(), 1);
    let (listener, directory) = (region.listen().unwrap(), copy_fixtures());
    let settings = region.build_settings(listener.get_url(), "healthy", 1);
    let settings: Vec<_> = settings.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
    let server = ServeProcess::start(directory.path(), &[], &settings);
    let arguments = ["submit", "requests.jsonl", "--url", &server.url, "--output", "results.jsonl"];
    assert!(build_outlast_command(directory.path(), &[]).args(arguments).output().unwrap().status.success());

    let read_jsonl = |path: PathBuf| -> Vec<Value> {
        let text = fs::read_to_string(path).unwrap();
        text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    };
    let results = read_jsonl(directory.path().join("results.jsonl"));
    assert_eq!(results[1..], read_jsonl(get_fixture_path("results.jsonl.journal")));
    assert_eq!((results[0]["custom_id"].as_str(), region.get_stats().call_count), (Some("hang"), 1));
}
