//! `ops/report`, on jobs run against the simulator.

use outlast::observability::analysis::Window;

use crate::support::prelude::*;

async fn get_report(instance: &TestInstance, query: &str) -> Value {
    instance.get(&format!("/api/ops/report?{query}")).await.expect_status(200)
}

fn get_seconds_since_start(timestamp: &Value) -> i64 {
    timestamp.as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second() - (TEST_EPOCH.0 / 1000) as i64
}

#[tokio::test(start_paused = true)]
async fn incident_spans_from_the_first_failure_to_the_next_success() {
    let instance = TestAppBuilder::default().with_two_regions().start();
    let east = instance.get_east_region();
    for offset_seconds in (0..1800).step_by(20) {
        east.set_condition(if (300..1200).contains(&offset_seconds) {
            Condition::DOWN
        } else {
            Condition::Healthy
        });
        instance.submit_prompt(format!("question {offset_seconds}")).await;
        sleep_seconds(20).await;
    }

    let full_report = get_report(&instance, "since=1h").await;
    let [incident] = &full_report["incidents"].as_array().unwrap()[..] else {
        panic!("expected 1 incident: {full_report}")
    };
    assert_eq!([&incident["deployment"], &incident["region"]], ["east", "east"]);
    assert_eq!(incident["verdict"], "regional_outage");
    assert_eq!((get_seconds_since_start(&incident["start"]), &incident["answered_calls"]), (300, &json!(0)));
    assert!((1200..1280).contains(&get_seconds_since_start(&incident["end"])), "{incident}");
    assert_eq!(incident["codes"], json!({"503 ServiceUnavailable": incident["failed_calls"]}));
    let first_failed_call = east.get_call_log().into_iter().find(|call| call.status == Some(503)).unwrap();
    assert_eq!(incident["samples"][0]["request_id"], first_failed_call.request_id);
    assert_eq!(full_report["jobs"]["total"], 90);
    assert_eq!(full_report["jobs"]["succeeded"], 90);
    assert_eq!(full_report["jobs"]["lost"], 0);
    assert!(incident["jobs_hit"].as_u64() > Some(0));
    assert!(full_report["jobs"]["delayed"].as_u64() >= incident["jobs_hit"].as_u64());

    let markdown = instance.get("/api/ops/report?format=markdown").await.body;
    assert!(String::from_utf8_lossy(&markdown).contains("(15m"), "{markdown:?}");
    assert_eq!(get_report(&instance, "since=5m").await["incidents"], json!([]));
    let early_report = get_report(&instance, "since=2027-01-15&until=2027-01-15T08:09:50").await;
    assert_eq!(early_report["jobs"]["total"], 30);
    assert_eq!(early_report["incidents"][0]["end"], Value::Null);
}

#[tokio::test(start_paused = true)]
async fn always_failing_prompt_is_not_classified_as_an_outage() {
    let instance = TestAppBuilder::default().start();
    assert_eq!(instance.run_prompt("[[fail]]").await["error"]["code"], "attempts_exhausted");
    assert_eq!(get_report(&instance, "").await["incidents"][0]["verdict"], "unknown");
}

#[tokio::test(start_paused = true)]
async fn nearby_failures_merge_into_one_incident_with_a_success_count() {
    let instance = TestAppBuilder::default().start();
    for index in 0..10 {
        instance
            .get_east_region()
            .enqueue_responses([0, 9].contains(&index).then(|| MockResponse::from_status(503)));
        instance.run_prompt(format!("question {index}")).await;
        sleep_seconds(10).await;
    }
    let incidents = get_report(&instance, "").await["incidents"].take();
    assert_eq!(incidents.as_array().unwrap().len(), 1);
    assert_eq!([&incidents[0]["failed_calls"], &incidents[0]["answered_calls"]], [2, 9]);
}

#[tokio::test(start_paused = true)]
async fn job_lost_to_an_outage_is_counted_if_created_before_the_window() {
    let instance = TestAppBuilder::default().start();
    instance.run_prompt("[[filter]]").await;
    instance.get_east_region().set_condition(Condition::DOWN);
    instance.run_prompt_with("expires", &[("outlast-deadline", "1800")]).await;

    let recent_report = get_report(&instance, "since=5m").await;
    assert_eq!([&recent_report["jobs"]["total"], &recent_report["jobs"]["lost"]], [1, 1]);
    let full_report = get_report(&instance, "since=1h").await;
    assert_eq!(full_report["jobs"]["rejected"], 1);
    assert_eq!(full_report["jobs"]["lost"], 1);
    assert_eq!(full_report["jobs"]["delayed"], 0);
    assert_eq!(full_report["jobs"]["errors"], json!({"content_filter": 1, "deadline_exceeded": 1}));
    let incident = &full_report["incidents"][0];
    assert_eq!(incident["verdict"], "outage");
    assert_eq!([&incident["jobs_hit"], &incident["jobs_lost"]], [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn tokens_are_summed_per_client_with_discarded_and_overreserved_counts() {
    let instance = TestAppBuilder::default()
        .with_access(Access::Host)
        .with_setting("OUTLAST__CLIENTS__ALICE__KEY", "client-key-of-alice")
        .start();
    let limited_request = json!({"max_tokens": 1000, "messages": build_chat_request("capped")["messages"]});
    let job = instance.run_job_with(&limited_request, &[("api-key", "client-key-of-alice")]).await;
    let chunk = json!({"choices": [{"index": 0, "delta": {"content": "word".repeat(4096)}}]});
    instance
        .get_east_region()
        .enqueue_responses([MockResponse::new_stream().with_event(Duration::ZERO, chunk)]);
    let retried_job = instance.run_prompt("[[tokens:5000]]").await;

    let report = get_report(&instance, "").await;
    let alice_usage = &report["clients"]["alice"];
    assert_eq!(alice_usage["prompt"], job["result"]["usage"]["prompt_tokens"]);
    assert_eq!([&alice_usage["completion"], &alice_usage["discarded"]], [100, 0]);
    assert!((890..=910).contains(&alice_usage["wasted_by_caps"].as_u64().unwrap()), "{alice_usage}");
    let discarded_tokens = retried_job["discarded_usage"]["prompt_tokens"].as_u64().unwrap() + 4096;
    assert_eq!(report["clients"]["(no client key)"]["discarded"], discarded_tokens);
    assert_eq!(report["tokens"]["completion"], 100 + 4096 + 5000);
    let expected = json!({"total": 3, "per_job": 1.5, "jobs_by_calls": [0, 1, 1, 0, 0], "unlisted": 0});
    assert_eq!(report["calls"], expected);
    let [incident] = &report["incidents"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!(incident["codes"], json!({"200 (cut)": 1}));
}

#[tokio::test(start_paused = true)]
async fn upstream_text_cannot_escape_its_markdown_code_span() {
    let instance = TestAppBuilder::default().start();
    instance.get_east_region().enqueue_responses([crate::build_injection_error()]);
    instance.run_prompt("hello").await;
    let response = instance.get("/api/ops/report?format=Markdown").await;
    let markdown = std::str::from_utf8(&response.body).unwrap();
    assert!(markdown.contains("<img"));
    for cell in markdown.split(['\n', '|']) {
        assert!(cell.split('`').step_by(2).all(|plain_text| !plain_text.contains(['<', '['])), "{cell}");
    }
}

#[test]
fn window_parses_durations_and_timestamps() {
    let parse_since = |text| Window::parse(text, None, TEST_EPOCH).map(|window| window.since.0);
    for text in
        ["2h", " 2 Hours ", "120m", "2027-01-15T06:00Z", "2027-01-15 06:00", "2027-01-15T07:00:00+01:00"]
    {
        assert_eq!(parse_since(text), Ok(TEST_EPOCH - Duration::from_hours(2)), "{text}");
    }
    assert_eq!(parse_since("1900-01-01"), Ok(Time(0)));
    for text in ["", "yesterday", "06:00:00", "-2h", "0", "2030-01-01"] {
        assert!(parse_since(text).unwrap_err().starts_with("since "), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn incident_that_overlaps_the_window_is_reported_with_its_original_start() {
    let instance = TestAppBuilder::default().with_two_regions().start();
    let run_and_list_incidents = async |minutes| {
        for _ in 0..minutes * 6 {
            instance.run_prompt("hello").await;
            sleep_seconds(10).await;
        }
        get_report(&instance, "since=5m").await["incidents"].take()
    };
    instance.get_east_region().set_condition(Condition::DOWN);
    let incident_start = run_and_list_incidents(1).await[0]["start"].take();
    let ongoing_incidents = run_and_list_incidents(15).await;
    assert_eq!(ongoing_incidents[0]["verdict"], "regional_outage");
    assert_eq!(ongoing_incidents[0]["start"], incident_start);
    instance.get_east_region().set_condition(Condition::Healthy);
    let resolved_incidents = run_and_list_incidents(2).await;
    assert!(resolved_incidents[0]["start"] == incident_start, "{resolved_incidents}");
    assert!(resolved_incidents[0]["end"].is_string(), "{resolved_incidents}");
    assert_eq!(run_and_list_incidents(10).await, json!([]));
}
