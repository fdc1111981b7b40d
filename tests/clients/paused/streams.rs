//! Server-sent events at a job's `stream_url`.

use super::*;
use crate::fixture::{INTERRUPTED_PROMPT, PARTIAL_OUTPUT, interrupt_first_call};

async fn open_stream(app: &ProxiedApp, job: &Value, last_event_id: Option<&str>) -> StreamingResponse {
    let request = Request::get(get_job_url(job, "stream_url"))
        .header("last-event-id", last_event_id.unwrap_or_default());
    app.send(request, &Value::Null).await
}

async fn read_stream(app: &ProxiedApp, job: &Value, last_event_id: Option<&str>) -> Vec<Event> {
    open_stream(app, job, last_event_id).await.read_events().await
}

fn get_last_event_id(events: &[Event]) -> Option<&str> {
    events.iter().rev().find_map(|event| event.get_field("id"))
}

fn list_event_names(events: &[Event]) -> Vec<&str> {
    events.iter().filter_map(|event| event.get_field("event")).collect()
}

async fn read_until_text(response: &mut StreamingResponse) -> Event {
    loop {
        let event = response.read_event().await.unwrap();
        if !event.get_text().is_empty() {
            return event;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn first_token_overhead_is_at_most_300_ms_for_any_model_delay() {
    let app = ProxiedApp::start(&[]);
    for model_delay in (0..40).map(|step| Duration::from_millis(step * step * 37)) {
        let start_time = Instant::now();
        let request = build_stream_request(&format!("[[think:{}]]", model_delay.as_secs_f64()));
        let job = app.frontend.submit_job(&request).await;
        let first_event = read_until_text(&mut open_stream(&app, &job, None).await).await;
        assert_in_range(first_event.received_at - start_time, ..=model_delay + Duration::from_millis(300));
    }
}

#[tokio::test(start_paused = true)]
async fn stream_makes_at_most_5_writes_and_15_reads_per_second() {
    let (app, prompt) = (ProxiedApp::start(&[]), "a minute of text [[tokens:6000]]");
    let (frontend_calls, worker_calls) = (app.frontend.store.record_calls(), app.worker.store.record_calls());
    let job = app.frontend.submit_job(&build_stream_request(prompt)).await;
    let events = read_stream(&app, &job, None).await;
    assert_eq!(concat_event_text(&events), app.east.generate_text(prompt));
    assert_eq!(app.east.get_stats().call_count, 1, "streamed output must not be regenerated");
    let read_count = frontend_calls.lock().len();
    let count_writes = |operation| count_operations(&worker_calls.lock(), operation);
    let write_count = count_writes(StoreOperation::Put) + count_writes(StoreOperation::Append);
    assert!(read_count <= 15 * 60 && write_count <= 5 * 60, "{read_count} reads and {write_count} writes");
}

#[tokio::test(start_paused = true)]
async fn slow_reader_of_a_completed_job_times_out_and_resumes_without_loss() {
    let (app, prompt) = (ProxiedApp::start(&[]), "[[tokens:100]]");
    let job = app.frontend.run_job(&build_stream_request(prompt)).await;
    let mut response = open_stream(&app, &job, None).await;
    let mut events = vec![read_until_text(&mut response).await];
    sleep_seconds(201).await;
    assert!(response.read_event().await.is_none());
    events.extend(read_stream(&app, &job, get_last_event_id(&events)).await);
    assert_eq!(concat_event_text(&events), app.east.generate_text(prompt));
}

#[tokio::test(start_paused = true)]
async fn long_stream_sends_keep_alives_times_out_and_resumes_from_last_event_id() {
    let (app, prompt) = (ProxiedApp::start(&[]), "[[think:300]] [[tokens:15000]]");
    let job = app.frontend.submit_job(&build_stream_request(prompt)).await;
    let (mut events, mut connection_count) = (Vec::new(), 0);
    loop {
        let (start_time, response) =
            (Instant::now(), open_stream(&app, &job, get_last_event_id(&events)).await);
        if response.status == 204 {
            break;
        }
        events.extend(response.read_events().await);
        connection_count += 1;
        assert!(start_time.elapsed() < Duration::from_secs(201));
    }
    assert_eq!((connection_count, list_event_names(&events)), (3, vec!["done"]));
    assert!(
        events.windows(2).all(|pair| pair[1].received_at - pair[0].received_at <= Duration::from_secs(16))
    );
    assert_eq!(concat_event_text(&events), app.east.generate_text(prompt));
}

#[tokio::test(start_paused = true)]
async fn stream_of_a_completed_job_resumes_from_any_event_id() {
    let app = ProxiedApp::start(&[]);
    for request in [build_stream_request("hello"), build_chat_request("hello")] {
        let job = app.frontend.submit_job(&request).await;
        let events = read_stream(&app, &job, None).await;
        for read_count in 1..events.len() {
            let remaining_events = read_stream(&app, &job, get_last_event_id(&events[..read_count])).await;
            let expected = app.east.generate_text("hello");
            assert_eq!(
                concat_event_text(&events[..read_count]) + &concat_event_text(&remaining_events),
                expected
            );
            assert_eq!(list_event_names(&remaining_events), ["done"]);
        }
        assert_eq!(open_stream(&app, &job, Some("no id")).await.status, 400);
    }
}

#[tokio::test(start_paused = true)]
async fn reader_that_reconnects_after_a_failed_attempt_gets_a_restart_event() {
    let app = ProxiedApp::start(&[]);
    interrupt_first_call(&app.east, Duration::from_secs(5));
    let job = app.frontend.submit_job(&build_stream_request(INTERRUPTED_PROMPT)).await;
    let first_event = read_until_text(&mut open_stream(&app, &job, None).await).await;
    assert_eq!(first_event.get_text(), PARTIAL_OUTPUT);
    sleep_seconds(60).await;

    let remaining_events = read_stream(&app, &job, first_event.get_field("id")).await;
    let restart_index =
        remaining_events.iter().position(|event| event.get_field("event") == Some("restart")).unwrap();
    assert_eq!(concat_event_text(&remaining_events[..restart_index]), String::new());
    assert_eq!(concat_event_text(&remaining_events), app.east.generate_text(INTERRUPTED_PROMPT));
    assert_eq!(list_event_names(&read_stream(&app, &job, None).await), ["done"]);
}

#[tokio::test(start_paused = true)]
async fn usage_is_streamed_only_with_include_usage() {
    let app = ProxiedApp::start(&[]);
    for include_usage in [false, true] {
        let mut request = build_stream_request("hello");
        request["stream_options"] = json!({"include_usage": include_usage});
        let events = read_stream(&app, &app.frontend.submit_job(&request).await, None).await;
        assert_eq!(events.iter().any(|event| event.parse_data()["usage"].is_object()), include_usage);
    }
}

#[tokio::test(start_paused = true)]
async fn stream_is_complete_despite_storage_outages_of_frontend_and_worker() {
    let (app, prompt) = (ProxiedApp::start(&[]), "[[tokens:3000]]");
    let job = app.frontend.submit_job(&build_stream_request(prompt)).await;
    app.frontend.store.set_fault_rule(|_| StoreFault::REJECTED);
    let outage_events = read_stream(&app, &job, None).await;
    assert_eq!(outage_events[0].get_field("retry"), Some("3000"));
    set_normal_latency(&app.frontend.store);

    let inject_outages = async {
        for store in [&app.frontend.store, &app.worker.store] {
            sleep_seconds(5).await;
            store.set_fault_rule(|_| StoreFault::REJECTED);
            sleep_seconds(8).await;
            set_normal_latency(store);
        }
    };
    let (events, ()) = tokio::join!(open_stream(&app, &job, None).await.read_events(), inject_outages);
    assert_eq!(concat_event_text(&events), app.east.generate_text(prompt));
    assert_eq!(list_event_names(&events), vec!["done"]);
}

#[tokio::test(start_paused = true)]
async fn slow_or_failed_final_append_causes_no_restart_event() {
    for fault in [StoreFault::Latency(Duration::from_secs(3)), StoreFault::REJECTED] {
        let (app, prompt) = (ProxiedApp::start(&[]), "[[tokens:100]]");
        let job = app.frontend.submit_job(&build_stream_request(prompt)).await;
        let mut response = open_stream(&app, &job, None).await;
        let mut events = vec![read_until_text(&mut response).await];
        app.worker.store.inject_fault_if(fault, move |call| call.operation == StoreOperation::Append);
        sleep_seconds(4).await;
        set_normal_latency(&app.worker.store);
        events.extend(response.read_events().await);
        assert_eq!(concat_event_text(&events), app.east.generate_text(prompt));
        assert_eq!(list_event_names(&events), vec!["done"]);
    }
}

#[tokio::test(start_paused = true)]
async fn stream_ends_with_a_done_event_on_cancel_and_without_one_on_delete() {
    let app = ProxiedApp::start(&[]);
    let cases = [("POST", "/cancel?", vec!["canceled"], 200), ("DELETE", "?", vec![], 404)];
    for (method, url_suffix, expected_statuses, expected_reopen_status) in cases {
        let job = app.frontend.submit_job(&build_stream_request("[[tokens:3000]]")).await;
        let mut response = open_stream(&app, &job, None).await;
        read_until_text(&mut response).await;
        let request = Request::builder().method(method).uri(get_status_url(&job).replace('?', url_suffix));
        app.send(request, &Value::Null).await;
        let events = response.read_events().await;
        let done_events = events.iter().filter(|event| event.get_field("event") == Some("done"));
        assert_eq!(
            done_events.map(|event| event.parse_data()["status"].clone()).collect::<Vec<_>>(),
            expected_statuses
        );
        assert_eq!(open_stream(&app, &job, None).await.status, expected_reopen_status);
    }
}

#[tokio::test(start_paused = true)]
async fn reader_without_a_slot_gets_buffered_events_and_a_retry_field() {
    let (app, prompt) = (ProxiedApp::start(&[("OUTLAST__MAX_WAITING_REQUESTS", "1")]), "[[tokens:3000]]");
    let job = app.frontend.submit_job(&build_stream_request(prompt)).await;
    let first_stream = open_stream(&app, &job, None).await;
    sleep_seconds(5).await;

    let (start_time, buffered_events) = (Instant::now(), read_stream(&app, &job, None).await);
    assert!(start_time.elapsed() < Duration::from_secs(1) && !concat_event_text(&buffered_events).is_empty());
    assert_eq!(buffered_events[0].get_field("retry"), Some("3000"));
    drop(first_stream);
    let remaining_events = read_stream(&app, &job, get_last_event_id(&buffered_events)).await;
    let expected = app.east.generate_text(prompt);
    assert_eq!(concat_event_text(&buffered_events) + &concat_event_text(&remaining_events), expected);
}
