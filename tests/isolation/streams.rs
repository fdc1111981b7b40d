//! Endless streams, and the readers of a stream log.

use outlast::storage::{Cursor, StreamEvent, StreamReader};

use crate::fixture::*;
use crate::support::prelude::*;

async fn open_reader(instance: &TestInstance, id: &str) -> StreamReader {
    let watcher = instance.app.repository.watch_job(id.parse().unwrap()).await.unwrap().unwrap();
    StreamReader::new(watcher, Cursor::default())
}

/// Returns the text of the next range, or `None` at the end of the stream.
async fn read_range(reader: &mut StreamReader) -> Option<String> {
    let get_content = |(_, chunk): &(Cursor, String)| {
        let chunk: Value = serde_json::from_str(chunk).unwrap();
        chunk["choices"][0]["delta"]["content"].as_str().unwrap_or_default().to_owned()
    };
    match reader.read_event_until(Time::NEVER).await.unwrap() {
        StreamEvent::Chunks(chunks) => Some(chunks.iter().map(get_content).collect()),
        StreamEvent::End => None,
        StreamEvent::Restart => panic!("the stream restarted"),
    }
}

#[tokio::test(start_paused = true)]
async fn endless_deltas_end_as_runaway_output() {
    let padded_empty_delta =
        format!("data: {}\n\n", json!({"id": "c".repeat(900), "choices": [{"delta": {}}]}));
    for event in [padded_empty_delta, build_delta_event(&"a ".repeat(20))] {
        let events = event.repeat(100);
        let cluster = create_cluster(TestAppBuilder::default(), move |_| {
            let events = events.clone();
            Box::pin(async_stream::stream! {
                loop {
                    sleep(Duration::from_millis(500)).await;
                    yield events.clone();
                }
            })
        });
        let mut body = build_stream_request("q");
        body["max_tokens"] = 100.into();
        let job = cluster.start_worker().run_job(&body).await;
        assert_eq!(job["error"]["code"].as_str(), Some("runaway_output"));
        assert_outcomes(&job, &["runaway"]);
    }
}

#[tokio::test(start_paused = true)]
async fn log_is_read_in_bounded_ranges_that_fit_any_chunk() {
    let (short_text, long_text) = ("s".repeat(1000), "l".repeat(200_000));
    let events = build_delta_event(&short_text).repeat(500) + &build_delta_event(&long_text);
    let cluster = create_cluster(TestAppBuilder::default(), move |_| respond_with_delay(1, events.clone()));
    let instance = cluster.start_worker();
    let job = instance.run_job(&build_stream_request("q")).await;

    let mut reader = open_reader(&instance, job["id"].as_str().unwrap()).await;
    let mut text = read_range(&mut reader).await.unwrap();
    assert!(text.len() <= 64 << 10, "{} bytes", text.len());
    while let Some(range) = read_range(&mut reader).await {
        text += &range;
    }
    assert!(text == short_text.repeat(500) + &long_text);
}

#[tokio::test(start_paused = true)]
async fn failed_log_reads_after_success_are_retried() {
    let cluster =
        create_cluster(TestAppBuilder::default(), |_| respond_with_delay(5, build_delta_event("ok")));
    let (frontend, _worker) = (cluster.start_instance(), cluster.start_worker());
    let job = frontend.submit_job(&build_stream_request("q")).await;
    let mut reader = open_reader(&frontend, job["id"].as_str().unwrap()).await;
    assert_eq!(read_range(&mut reader).await.unwrap(), "ok");

    frontend.store.inject_fault_if(StoreFault::REJECTED, |call| call.operation == StoreOperation::ReadLog);
    let recovery = async {
        sleep_seconds(25).await;
        frontend.store.clear_faults();
    };
    assert_eq!(tokio::join!(read_range(&mut reader), recovery).0.unwrap(), "");
    assert_eq!(read_range(&mut reader).await, None);
}

#[tokio::test(start_paused = true)]
async fn request_id_is_recorded_before_the_first_chunk_of_an_sdk_stream() {
    for duration_seconds in [0, 3] {
        let builder = TestAppBuilder::default().with_client_key();
        let cluster = create_cluster(builder, move |_| {
            Box::pin(async_stream::stream! {
                sleep_seconds(1).await;
                yield build_delta_event("ok");
                if duration_seconds > 0 {
                    sleep_seconds(duration_seconds).await;
                }
                yield build_final_events();
            })
        });
        let (frontend, worker) = (cluster.start_instance(), cluster.start_worker());
        let calls = worker.store.record_calls();
        let body = build_stream_request("q").to_string();
        let response =
            frontend.start_request(build_request("POST", SDK_PATH, &[("api-key", CLIENT_KEY)], body)).await;
        assert_eq!(response.status(), 200);

        let calls = calls.lock();
        let calls_before_append = calls.iter().take_while(|call| call.operation != StoreOperation::Append);
        let record_writes = calls_before_append
            .filter(|call| call.operation == StoreOperation::Put && call.key.starts_with("jobs/"));
        let attempts: Vec<_> = record_writes
            .map(|call| serde_json::from_slice::<Value>(&call.body).unwrap()["attempts"][0].take())
            .map(|attempt| json!([attempt["outcome"], attempt["request_id"]]))
            .collect();
        assert_eq!(json!(attempts), json!([["running", null], ["running", "request-1"]]));
    }
}
