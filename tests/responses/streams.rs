//! Event streams: sequence numbers, resumption and heartbeats.

use super::*;

async fn resume_stream(instance: &TestInstance, response: &Value, query: &str) -> Vec<Value> {
    let path = format!("/{}?stream=true{query}", get_string_field(response, "id"));
    read_events(start_request(instance, "GET", &path, &Value::Null).await).await
}

#[tokio::test(start_paused = true)]
async fn stream_has_consecutive_numbers_and_one_response_id_in_every_mode() {
    for (is_background, setting) in
        [(false, "STREAMING"), (true, "STREAMING"), (false, "BACKGROUND"), (true, "BACKGROUND")]
    {
        for value in [false, true] {
            let instance = build_app(ResponsesProfile::default()).with_east_setting(setting, value).start();
            let events =
                create_stream(&instance, json!({"input": "hello", "background": is_background})).await;
            let (first, last) = (&events[0], events.last().unwrap());
            assert_eq!(
                (&first["type"], &last["type"]),
                (&json!("response.created"), &json!("response.completed"))
            );
            for (index, event) in events.iter().enumerate() {
                assert_eq!(event["sequence_number"], index, "{setting}={value}: {event}");
                assert!(event["response"].is_null() || event["response"]["id"] == first["response"]["id"]);
            }
            assert_eq!(concat_deltas(&events), instance.get_east_region().generate_text("hello"));
            assert_eq!(resume_stream(&instance, &last["response"], "").await, events);
            assert_eq!(instance.get_call_count(), 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn background_stream_resumes_on_another_instance_after_a_disconnect() {
    let (frontend, worker) = build_app(ResponsesProfile::default()).start_frontend_and_worker();
    let body = json!({"input": "[[tokens:6000]]", "background": true, "stream": true});
    let (mut stream, mut events) = (start_request(&worker, "POST", "", &body).await, Vec::new());
    while events.len() < 20 {
        events.push(stream.read_event().await.unwrap().parse_data());
    }
    drop(stream);
    sleep_seconds(30).await;
    let query = format!("&starting_after={}", events[19]["sequence_number"]);
    events.extend(resume_stream(&frontend, &events[0]["response"].clone(), &query).await);
    assert_eq!(concat_deltas(&events), get_output_text(&events.last().unwrap()["response"]));
    assert_eq!(frontend.get_call_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn long_reasoning_and_hosted_tools_get_heartbeats_and_no_second_call() {
    let instance = start_app();
    for index in 0..30 {
        create_response(&instance, json!({"input": format!("warm-up {index}")})).await;
    }
    let body = json!({"input": "[[think:150]] [[hosted:200]]", "tools": [{"type": "web_search"}]});
    let events = start_request(&instance, "POST", "", &with_field(body.clone(), "stream", true))
        .await
        .read_events()
        .await;
    let events: Vec<_> = events.iter().filter(|event| event.get_field("data").is_some()).collect();
    let longest_gap = events.array_windows().map(|[a, b]| b.received_at - a.received_at).max().unwrap();
    assert_in_range(longest_gap.as_secs(), 14..=16);
    assert_eq!(events.last().unwrap().get_field("event"), Some("response.completed"));
    create_response(&instance, body).await;
    assert_eq!((instance.get_call_count(), instance.get_region("west").get_stats().call_count), (32, 0));
}

#[tokio::test(start_paused = true)]
async fn background_stream_continues_without_a_gap_after_its_worker_is_killed() {
    let (frontend, worker) = build_app(ResponsesProfile::default()).start_frontend_and_worker();
    let kill_worker = async {
        sleep_seconds(30).await;
        worker.kill();
        frontend.cluster.start_worker()
    };
    let body = json!({"input": "[[tokens:100000]]", "background": true});
    let (mut events, _worker) = tokio::join!(create_stream(&frontend, body), kill_worker);
    // The call takes 1,000 s, so the first stream ends at the platform's time limit.
    let (response, error) = (events[0]["response"].clone(), events.pop().unwrap());
    assert_eq!(error["code"], "stream_interrupted");
    events.extend(
        resume_stream(&frontend, &response, &format!("&starting_after={}", error["sequence_number"])).await,
    );
    assert_eq!(concat_deltas(&events), get_output_text(&events.last().unwrap()["response"]));
    events.dedup_by_key(|event| event["sequence_number"].clone());
    assert_eq!(events.iter().filter(|event| event["type"] == "response.output_item.added").count(), 2);
    assert_eq!(resume_stream(&frontend, &response, "").await, events);
    assert_eq!(frontend.get_call_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn resumed_stream_ends_with_an_error_if_its_events_are_unavailable() {
    let instance = start_app();
    let events = create_stream(&instance, json!({"input": "[[tokens:1000]]", "background": true})).await;
    let response = &events[0]["response"];
    let last_number = events.len() - 1;
    assert_eq!(
        resume_stream(&instance, response, &format!("&starting_after={last_number}")).await,
        [] as [Value; 0]
    );
    assert_eq!(
        resume_stream(&instance, response, "&starting_after=5000").await[0]["code"],
        "invalid_request"
    );
    instance.store.set_fault_rule(|call| match call.operation {
        StoreOperation::ReadLog => StoreFault::Rejected(Duration::ZERO),
        _ => StoreFault::NONE,
    });
    assert_eq!(
        resume_stream(&instance, response, "&starting_after=5").await[0]["code"],
        "stream_interrupted"
    );
}
